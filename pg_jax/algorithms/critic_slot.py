"""An algorithm's `critic` setting: reading it, its settings and parts, and what "auto" comes to."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pg_jax._util import checks
from pg_jax._util.checks import InputError, is_none
from pg_jax._util.configured import configure
from pg_jax.algorithms.optimizers import is_built
from pg_jax.batch import Batch
from pg_jax.critics import Critic, running_mean
from pg_jax.networks.own import read_network


def read_critic(value: Any, current: Critic | None) -> Critic | None:
    """A `Critic` or None. A bare network or a name keeps the target of the `current` one."""
    if is_none(value):
        return None
    critic = value if isinstance(value, Critic) else (current or Critic()).replace(network=value)
    if not isinstance(critic.network, str):
        return critic.replace(network=read_network("critic", critic.network))
    name = checks.choice("critic", critic.network, ["auto", "value", "q", "mean"])
    return running_mean() if name == "mean" else critic.replace(network=name)


def critic_settings(critic: Critic) -> dict[str, Any]:
    """The critic's learning rate, and the keyword settings of its target and loss."""
    return {"learning_rate": critic.learning_rate, **critic.target.settings, **critic.loss.settings}


def with_critic_setting(critic: Critic, name: str, value: Any) -> Critic:
    if name == "learning_rate":
        return critic.replace(learning_rate=None if is_none(value) else checks.number(name, value, 0))
    parts = {part: getattr(critic, part) for part in ("target", "loss")}
    return critic.replace(
        **{k: configure(f, **{name: value}) for k, f in parts.items() if name in f.settings}
    )


def check_critic(critic: Critic, optimizer: Any, has_rate: bool) -> None:
    """Refuses a learning rate that would be ignored, or the lack of one. `optimizer` is the policy's."""
    is_set = critic.learning_rate is not None
    if isinstance(critic.learning_rate, numbers.Real):
        checks.number("The critic's learning_rate", critic.learning_rate, 0)
    if is_set and is_built(critic.optimizer or optimizer):
        raise InputError(
            "The critic's learning_rate has no effect on an optimizer that already has one. Give the critic "
            "a factory of its own, as in pg.Critic(optimizer=optax.adam, learning_rate=1e-3)."
        )
    if not (is_set or has_rate or is_built(critic.optimizer or optimizer)):
        raise InputError("The critic's optimizer needs a learning_rate.")


def needed_critic(read: frozenset[str], bootstraps: bool) -> str | None:
    """The least critic, "q", "value" or None, for an estimator that has `read` these fields of a batch."""
    if "critic" in read:
        return "q"
    return "value" if "value" in read or (bootstraps and "next_value" in read) else None


def checked_target(critic: Critic, batch: Batch) -> Any:
    """What the critic is fitted to: a pytree of [T, B, ...]."""
    target = critic.target(batch)
    if any(jnp.shape(leaf)[:2] != batch.reward.shape for leaf in jax.tree.leaves(target)):
        raise InputError(
            f"The critic's target {critic.target.name} returned {jax.tree.map(jnp.shape, target)}, "
            f"but every part must begin with [T, B] = {batch.reward.shape}."
        )
    return jax.lax.stop_gradient(target)


def checked_loss(critic: Critic, output: Any, action: Array, target: Any) -> Array:
    """The critic's loss at one step."""
    loss = critic.loss(output, action, target)
    if jnp.size(loss) != 1:
        raise InputError(f"The critic's loss is one number for one step, but has shape {jnp.shape(loss)}.")
    return jnp.reshape(loss, ())
