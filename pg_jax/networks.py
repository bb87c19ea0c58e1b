"""Built-in policies and networks. Each takes one observation; callers vmap."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from pg_jax.checks import InputError
from pg_jax.distributions import Categorical, Distribution, Gaussian
from pg_jax.linear import Linear

Policy = Callable[[Any, Any], Distribution]

ACTION_MASK = "action_mask"
ACTIVATIONS = {"tanh": jnp.tanh, "relu": jax.nn.relu, "swish": jax.nn.swish}


@dataclasses.dataclass(frozen=True)
class Network:
    """A policy or critic written as plain functions, for training without flax.

    Attributes:
        apply: `apply(params, obs)` for one observation: a distribution or logits [A], or V [] or Q [A].
        init: `init(key, obs) -> params`.
    """

    apply: Callable[[Any, Any], Any]
    init: Callable[[Array, Any], Any]


class MLP(nn.Module):
    """Maps one observation, any pytree, to `outputs` numbers.

    Attributes:
        hidden: Layer widths. With none, the network is linear: a table, on one-hot observations.
        activation: "tanh", "relu" or "swish".
        channels: If positive, a 3x3 convolution with this many channels first reads each [H, W, C] leaf.
        scale: Of the last layer's first weights.
    """

    outputs: int
    hidden: tuple[int, ...] = (64, 64)
    activation: str = "tanh"
    channels: int = 0
    scale: float = 1.0

    @nn.compact
    def __call__(self, obs: Any) -> Array:
        activate = ACTIVATIONS[self.activation]
        leaves = jax.tree.leaves(obs)
        if self.channels:
            if not any(jnp.ndim(leaf) == 3 for leaf in leaves):
                raise InputError(f"channels={self.channels} needs [H, W, C] observations; these have none.")
            leaves = [activate(Linear(self.channels)(_patches(x))) if x.ndim == 3 else x for x in leaves]
        x = jnp.concatenate([jnp.ravel(leaf) for leaf in leaves])
        for width in self.hidden:
            x = activate(Linear(width)(x))
        return Linear(self.outputs, self.scale)(x)


class SoftmaxPolicy(nn.Module):
    """A `Categorical` with logits [num_actions] from an `MLP`. It starts nearly uniform."""

    num_actions: int
    hidden: tuple[int, ...] = (64, 64)
    activation: str = "tanh"
    channels: int = 0

    @nn.compact
    def __call__(self, obs: Any) -> Categorical:
        return Categorical(MLP(self.num_actions, self.hidden, self.activation, self.channels, 0.01)(obs))


class GaussianPolicy(nn.Module):
    """A `Gaussian` over [action_size] from an `MLP`.

    Its log spread starts at `log_std`, and is a free parameter or, with `state_dependent_std`, an output.
    """

    action_size: int
    hidden: tuple[int, ...] = (64, 64)
    activation: str = "tanh"
    channels: int = 0
    state_dependent_std: bool = False
    log_std: float = 0.0

    @nn.compact
    def __call__(self, obs: Any) -> Gaussian:
        size = self.action_size
        outputs = 2 * size if self.state_dependent_std else size
        out = MLP(outputs, self.hidden, self.activation, self.channels, 0.01)(obs)
        offset = (
            out[size:] if self.state_dependent_std else self.param("log_std", nn.zeros, (size,), "float32")
        )
        return Gaussian(out[:size], self.log_std + offset)


def table_policy(params: Array, obs: Array) -> Categorical:
    """Softmax of the row of `params` [S, A] that a one-hot `obs` [S] picks; linear on other observations."""
    if jnp.ndim(params) != 2 or len(params) != jnp.size(obs):
        raise InputError(
            f"table_policy needs a table [S, A] with a row for each observed number. Observations have shape "
            f"{jnp.shape(obs)}, but the table has {jnp.shape(params)}."
        )
    return Categorical(jnp.ravel(obs) @ params)


class TablePolicy(nn.Module):
    """`table_policy` as a module that can be trained. Its table [S, A] starts at zero."""

    num_actions: int

    @nn.compact
    def __call__(self, obs: Array) -> Categorical:
        return table_policy(self.param("table", nn.zeros, (obs.size, self.num_actions), "float32"), obs)


def as_function(policy: Any) -> Policy:
    """`policy(params, obs) -> Distribution` from such a function, a linen module or a `Network`.

    A bare array is taken as logits, and an observation's "action_mask" entry is applied to them. The same
    policy gives an equal function, so it can be a static argument of `jax.jit`.
    """
    if isinstance(policy, _CheckedPolicy):
        return policy
    if not isinstance(policy, nn.Module | Network) and not callable(policy):
        raise InputError(f"A policy is a function policy(params, obs) or a linen module, not {policy!r}.")
    return _CheckedPolicy(by_value(policy))


def by_value(network: Any) -> Any:
    """`network` as a hashable: a linen module with list fields gets tuples."""
    if not isinstance(network, nn.Module):
        return network
    lists: dict[str, Any] = {
        name: tuple(value) for name, value in vars(network).items() if isinstance(value, list)
    }
    return network.clone(**lists) if lists else network


def action_mask(obs: Any) -> Array | None:
    """Which actions [A] the observation allows, if it says."""
    return obs[ACTION_MASK] > 0 if isinstance(obs, Mapping) and ACTION_MASK in obs else None


@dataclasses.dataclass(frozen=True)
class _CheckedPolicy:
    policy: Any

    def __call__(self, params: Any, obs: Any) -> Distribution:
        has_apply = isinstance(self.policy, nn.Module | Network)
        try:
            out = self.policy.apply(params, obs) if has_apply else self.policy(params, obs)
        except TypeError as error:
            error.add_note(
                f"The policy is traced, so it must use jnp, not NumPy. It got one observation of shape "
                f"{jax.tree.map(jnp.shape, obs)}; states and Discrete observations are one-hot by default."
            )
            raise
        if isinstance(out, Array) and out.ndim == 1:
            out = Categorical(out)
        if not isinstance(out, Distribution):
            found = jax.tree.map(jnp.shape, out)
            raise InputError(
                "A policy must return pg.Categorical(logits), pg.Gaussian(mean, log_std) or logits [A] "
                f"for one observation, but returned {type(out).__name__} of shape {found}."
            )
        if isinstance(out, Gaussian):
            return out.replace(log_std=out.log_std + jnp.zeros_like(out.mean))
        mask = action_mask(obs)
        if mask is not None and isinstance(out, Categorical):
            return Categorical(jnp.where(mask, out.logits, -jnp.inf))
        return out


def _patches(image: Array) -> Array:
    """Every 3x3 window, [H - 2, W - 2, 9 C]. A convolution vmapped over seeds is a slow grouped one."""
    height, width = image.shape[0] - 2, image.shape[1] - 2
    return jnp.concatenate([image[i : i + height, j : j + width] for i in range(3) for j in range(3)], -1)
