"""Any policy that a user brings, as one checked function from parameters and an observation."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from pg_jax._util.checks import InputError
from pg_jax.distributions import Categorical, Distribution, Gaussian
from pg_jax.networks import Network, by_value, map_constants
from pg_jax.types import Policy

ACTION_MASK = "action_mask"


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


def action_mask(obs: Any) -> Any:
    """The observation's "action_mask" entry or field, at any depth; None if it has none, or several."""
    own = obs.get(ACTION_MASK) if isinstance(obs, Mapping) else getattr(obs, ACTION_MASK, None)
    if own is not None:
        return own
    parts = jax.tree.leaves(obs, is_leaf=lambda part: part is not obs)
    found = [mask for part in parts if part is not obs and (mask := action_mask(part)) is not None]
    return found[0] if len(found) == 1 else None


@dataclasses.dataclass(frozen=True)
class _CheckedPolicy:
    policy: Any

    def __call__(self, params: Any, obs: Any) -> Distribution:
        has_apply = isinstance(self.policy, nn.Module | Network)
        params = map_constants(self.policy, jax.lax.stop_gradient, params)
        try:
            out = self.policy.apply(params, obs) if has_apply else self.policy(params, obs)
        except (flax.errors.ModifyScopeVariableError, flax.errors.InvalidRngError) as error:
            raise InputError(
                f"A policy must be a pure function of its variables and the observation, so it can neither "
                f"update batch statistics nor drop units out. Flax says: {error}"
            ) from error
        except TypeError as error:
            error.add_note(
                f"The policy is traced, so it must use jnp, not NumPy. It got one observation of shape "
                f"{jax.tree.map(jnp.shape, obs)}; states and Discrete observations are one-hot by default."
            )
            raise
        if isinstance(out, Array) and out.ndim == 1:
            out = Categorical(out)
        if not isinstance(out, Distribution):
            library = type(out).__module__.partition(".")[0]
            found = f"{library}'s {type(out).__name__}"
            if isinstance(out, Array | tuple | list | dict):
                found = f"shape {jax.tree.map(lambda x: getattr(x, 'shape', ()), out)}"
            raise InputError(
                "A policy must return pg.Categorical(logits), pg.Gaussian(mean, log_std) or logits [A] "
                f"for one observation, but returned {found}."
            )
        if type(out).sample is not Distribution.sample:
            raise InputError(
                f"{type(out).__name__} overrides `sample`, which rollouts never call: they draw all their "
                "noise ahead. Override `noise` and `from_noise` instead."
            )
        if isinstance(out, Gaussian):
            return out.replace(log_std=out.log_std + jnp.zeros_like(out.mean))
        mask = action_mask(obs)
        return out if mask is None else out.masked(mask)
