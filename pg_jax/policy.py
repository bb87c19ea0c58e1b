"""Any policy that a user brings, as one checked function from parameters and an observation."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from pg_jax._util.checks import InputError
from pg_jax.distributions import Categorical, Distribution, Gaussian
from pg_jax.networks import Network, by_value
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
        if type(out).sample is not Distribution.sample:
            raise InputError(
                f"{type(out).__name__} overrides `sample`, which rollouts never call: they draw all their "
                "noise ahead. Override `noise` and `from_noise` instead."
            )
        if isinstance(out, Gaussian):
            return out.replace(log_std=out.log_std + jnp.zeros_like(out.mean))
        mask = action_mask(obs)
        if mask is not None and isinstance(out, Categorical):
            return out.replace(logits=jnp.where(mask, out.logits, -jnp.inf))
        return out
