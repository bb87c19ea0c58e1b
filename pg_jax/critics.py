"""Critics: learned baselines and control variates, each with its own parameters and loss."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax._util.configured import configure
from pg_jax.batch import returns
from pg_jax.distributions import Categorical, Distribution, of_action
from pg_jax.networks import Network, by_value


def named_outputs(output: Any) -> dict[str, Any]:
    """A critic's output for one observation by name: a number is "value", a vector [A] is "q_values"."""
    if isinstance(output, Mapping):
        named = dict(output)
    elif isinstance(output, Array):
        named = {"value" if output.size == 1 else "q_values": output}
    else:
        raise InputError(
            f"A critic returns a number, a vector [A] or a dictionary, not {type(output).__name__}."
        )
    if "value" in named:
        if jnp.size(named["value"]) != 1:
            raise InputError(f"A critic's value is one number, but has shape {jnp.shape(named['value'])}.")
        named["value"] = jnp.reshape(named["value"], ())
    return named


def prediction(output: Any, distribution: Distribution) -> dict[str, Any]:
    """`named_outputs` with a "value" in any case: the policy's mean of "q_values", or else 0."""
    named = named_outputs(output)
    if "q_values" not in named:
        return {"value": jnp.zeros(()), **named}
    q_values = named["q_values"]
    if not isinstance(distribution, Categorical):
        raise InputError("A Q critic has one output for each action, so it needs discrete actions.")
    if q_values.shape != distribution.logits.shape:
        raise InputError(
            f"The critic returned shape {q_values.shape}, but must return one number or one for each "
            f"action, {distribution.logits.shape}."
        )
    return {"value": jnp.sum(distribution.probs * q_values), **named}


def squared_error(output: Any, action: Array, target: Array) -> Array:
    """Half the squared error of V(s), or of Q(s, action), at one step."""
    named = named_outputs(output)
    guesses = [named["value"]] if "value" in named else []
    guesses += [of_action(named["q_values"], action)] if "q_values" in named else []
    if not guesses:
        raise InputError("This critic returns neither 'value' nor 'q_values', so it needs a loss of its own.")
    return 0.5 * jnp.sum((jnp.stack(guesses) - target) ** 2)


class Critic(struct.PyTreeNode):
    """A learned baseline or control variate. It is always applied to a batch before it is fitted to it.

    Attributes:
        network: "value", "q", "auto" (whichever the estimator reads, or none), a module, a `Network` or a
            `Recurrent`. For one observation it returns V (a number), Q ([A]), or a dictionary, whose "value"
            and "q_values" are those and whose other entries reach the estimator as `batch.critic[name]`.
        target: `target(batch, **settings)`, a pytree of [T, B, ...] to fit, unless the estimator gives a
            `Credit.value_target`.
        loss: `loss(output, action, target, **settings)`, a number, for one step. Its mean is minimised.
        optimizer: Any optax optimiser or its factory; the policy's by default.
        learning_rate: The policy's by default.
    """

    network: Any = struct.field(pytree_node=False, default="auto")
    target: Any = returns
    loss: Any = squared_error
    optimizer: Any = struct.field(pytree_node=False, default=None)
    learning_rate: Any = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "network", by_value(self.network))
        object.__setattr__(self, "target", configure(self.target))
        object.__setattr__(self, "loss", configure(self.loss))


def running_mean(rate: float = 0.1) -> Critic:
    """A constant baseline that moves `rate` of the way to each batch's mean return, after it is used."""
    return Critic(_CONSTANT, optimizer=optax.sgd, learning_rate=checks.number("rate", rate, 0, 1))


def _constant(params: Array, obs: Any) -> Array:
    return params


def _zero(key: Array, obs: Any) -> Array:
    return jnp.zeros((), jnp.float32)


_CONSTANT = Network(_constant, _zero)
