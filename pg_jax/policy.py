"""Any policy that a user brings, as one checked function, and `unroll`, which runs it along a batch."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pg_jax._util.checks import InputError
from pg_jax.batch import Batch
from pg_jax.distributions import Categorical, Distribution, Gaussian
from pg_jax.networks import applied, is_network
from pg_jax.networks.memory import Adapted, adapted, first_step, replay
from pg_jax.types import Observation, Params, Policy

ACTION_MASK = "action_mask"


def as_function(policy: Any) -> Policy:
    """`policy(params, obs) -> Distribution` from such a function or any network; or that with memory.

    A bare array is taken as logits, and an observation's "action_mask" entry is applied to them. A value
    beside the distribution is left out. The same policy gives an equal function, so it can be a static
    argument of `jax.jit`.
    """
    if isinstance(policy, Adapted) and policy.after is _distribution:
        return policy
    return adapted(_applied(policy), after=_distribution)


def with_value(policy: Any) -> Any:
    """Like `as_function`, for the pair (distribution, value). The value is None if the policy gives none."""
    if isinstance(policy, Adapted) and policy.after is _distribution:
        return adapted(policy.inner, after=_pair)
    return adapted(_applied(policy), after=_pair)


def gives_value(policy: Any, params: Params, obs: Observation) -> bool:
    """Whether the policy returns (distribution, value), and so shares its parameters with a critic."""
    function = with_value(policy)
    shapes = jax.eval_shape(
        lambda params, obs: first_step(functools.partial(function, params), obs), params, obs
    )
    return shapes[1][1] is not None


def unroll(policy: Any, params: Params, batch: Batch) -> Distribution:
    """The policy at every step of `batch`, with leaves [T, B, ...]. It is differentiable in `params`.

    A policy with memory starts from `batch.carry`, and from its initial carry wherever an episode begins.
    """
    function = policy if isinstance(policy, Adapted) else as_function(policy)
    return replay(functools.partial(function, params), batch.obs, batch.time, batch.carry)[1]


def action_mask(obs: Any) -> Any:
    """The observation's "action_mask" entry or field, at any depth; None if it has none, or several."""
    own = obs.get(ACTION_MASK) if isinstance(obs, Mapping) else getattr(obs, ACTION_MASK, None)
    if own is not None:
        return own
    parts = jax.tree.leaves(obs, is_leaf=lambda part: part is not obs)
    found = [mask for part in parts if part is not obs and (mask := action_mask(part)) is not None]
    return found[0] if len(found) == 1 else None


def _applied(policy: Any) -> Any:
    if not is_network(policy) and not callable(policy):
        raise InputError(f"A policy is a function policy(params, obs) or a linen module, not {policy!r}.")
    return applied(policy)


def _pair(output: Any, obs: Observation) -> tuple[Distribution, Any]:
    return _distribution(output, obs), output[1] if _is_pair(output) else None


def _is_pair(output: Any) -> bool:
    """Two arrays are logits and a value only if the second is one number; (mean, log_std) is no such pair."""
    if not isinstance(output, tuple) or len(output) != 2:
        return False
    first, value = output
    return not isinstance(first, Array) or (isinstance(value, Array) and value.size == 1 < first.size)


def _distribution(output: Any, obs: Observation) -> Distribution:
    out = output[0] if _is_pair(output) else output
    if isinstance(out, Array) and out.ndim == 1:
        out = Categorical(out)
    if not isinstance(out, Distribution):
        library = type(out).__module__.partition(".")[0]
        found = f"{library}'s {type(out).__name__}"
        if isinstance(out, Array | tuple | list | dict):
            found = f"shape {jax.tree.map(lambda x: getattr(x, 'shape', ()), output)}"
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
