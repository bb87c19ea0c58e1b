"""From steps to a `Batch`, whether they were drawn or listed. Time limits are dealt with here, once."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pg_jax._util.trees import over_steps, where
from pg_jax.batch import Batch
from pg_jax.collect.packing import map_steps
from pg_jax.collect.rollout import Steps, Trajectory
from pg_jax.critics import prediction
from pg_jax.distributions import Distribution
from pg_jax.types import Actor, CriticFunction

TIME_LIMITS = ("terminal", "bootstrap")


def has_no_future(steps: Steps, bootstrap: Array | bool) -> Array:
    """[T, B]: no reward follows this row. A time limit counts, unless it is to `bootstrap`."""
    return steps.terminated | (steps.truncated & jnp.logical_not(bootstrap))


def assemble(
    steps: Steps,
    distribution: Distribution,
    predicted: dict[str, Any],
    next_value: Array,
    *,
    gamma: Array | float,
    key: Array,
    discount_steps: bool,
    bootstrap: Array | bool,
    group_size: int | None = None,
) -> Batch:
    """The batch for `steps`, from the current policy and the critic's `prediction` at each, all [T, B, ...].

    `next_value` is the critic at the true next states. The batch takes the precision of `steps.reward`.
    """
    dtype = steps.reward.dtype
    gamma = jnp.asarray(gamma, dtype)
    predicted = where(steps.valid, predicted, jax.tree.map(jnp.zeros_like, predicted))
    batch = Batch(
        obs=steps.obs,
        action=steps.action,
        reward=steps.reward,
        terminated=steps.terminated,
        truncated=steps.truncated,
        valid=steps.valid,
        time=steps.time,
        log_prob=distribution.log_prob(steps.action),
        behaviour_log_prob=steps.distribution.log_prob(steps.action),
        value=predicted.pop("value").astype(dtype),
        next_value=jnp.where(steps.valid & ~has_no_future(steps, bootstrap), next_value, 0).astype(dtype),
        step_weight=gamma ** steps.time.astype(dtype) if discount_steps else jnp.ones_like(steps.reward),
        gamma=gamma,
        key=key,
        distribution=distribution,
        critic=predicted,
        grouped_by=group_size,
    )
    return jax.lax.stop_gradient(batch)


def with_reference(batch: Batch, reference: Distribution) -> Batch:
    """`batch` with the reference policy at its steps, [T, B, ...]."""
    reference = jax.lax.stop_gradient(reference)
    return batch.replace(reference=reference, reference_log_prob=reference.log_prob(batch.action))


def with_policy(batch: Batch, current: Distribution) -> Batch:
    """`batch` as it looks after the policy has moved to `current` [T, B, ...]."""
    current = jax.lax.stop_gradient(current)
    return batch.replace(distribution=current, log_prob=current.log_prob(batch.action))


def at_steps(trajectory: Trajectory, function: Callable[[Any], Any], inputs: Any) -> Any:
    """`function` of one step on `inputs` [T, B, ...], at the cost of the trajectory's real steps."""
    return map_steps(function, inputs, trajectory.steps.valid if trajectory.pack else None)


def to_batch(
    trajectory: Trajectory,
    act: Actor,
    critic: CriticFunction | None,
    *,
    on_policy: bool = True,
    **settings: Any,
) -> Batch:
    """Runs the critic, and the policy `act` unless it is the one that acted, then calls `assemble`.

    Both take one observation. `settings` are the keywords of `assemble`.
    """
    steps = trajectory.steps
    distribution = steps.distribution if on_policy else at_steps(trajectory, act, steps.obs)
    if critic is None:
        zero = jnp.zeros_like(steps.reward)
        return assemble(steps, distribution, {"value": zero}, zero, **settings)
    predicted = at_steps(
        trajectory, lambda step: prediction(critic(step[0]), step[1]), (steps.obs, distribution)
    )
    at_last = over_steps(lambda obs: prediction(critic(obs), act(obs))["value"], trajectory.last_obs)
    return assemble(
        steps, distribution, predicted, trajectory.following(predicted["value"], at_last), **settings
    )
