"""From steps to a `Batch`, whether they were drawn or listed. Time limits are dealt with here, once."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pg_jax._util.trees import over_steps, where
from pg_jax.batch import Batch
from pg_jax.collect.packing import along
from pg_jax.collect.rollout import Steps, Trajectory
from pg_jax.critics import prediction
from pg_jax.distributions import Distribution
from pg_jax.networks.memory import Carry, has_memory, step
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
    carry: Carry = None,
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
        carry=carry,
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


def at_steps(act: Any, steps: Steps | Batch, carry: Carry, pack: bool) -> tuple[Carry, Any]:
    """The carries and outputs of a policy or critic at `steps`. With `pack`, padding is not paid for."""
    return along(act, steps.obs, steps.time, carry, steps.valid if pack else None)


def to_batch(trajectory: Trajectory, act: Actor, critic: CriticFunction | None, **settings: Any) -> Batch:
    """Runs the critic, and the policy `act` unless it is the one that acted, then calls `assemble`.

    Both have their parameters bound. `settings` are the keywords of `batch_and_carry` and `assemble`.
    """
    return batch_and_carry(trajectory, act, critic, **settings)[0]


def batch_and_carry(
    trajectory: Trajectory,
    act: Actor,
    critic: CriticFunction | None,
    *,
    on_policy: bool = True,
    critic_carry: Carry = None,
    **settings: Any,
) -> tuple[Batch, Carry]:
    """`to_batch`, and the critic's carries [T, B, ...] after each row, from `critic_carry` [1, B, ...]."""
    steps, pack = trajectory.steps, trajectory.pack
    settings |= {"carry": trajectory.carry}
    carries, distribution = None, steps.distribution
    # On-policy, only a Q critic's next value reads these carries. Otherwise the compiler drops them.
    if not on_policy or (critic is not None and has_memory(act)):
        carries, current = at_steps(act, steps, trajectory.carry, pack)
        distribution = distribution if on_policy else current
    if critic is None:
        zero = jnp.zeros_like(steps.reward)
        return assemble(steps, distribution, {"value": zero}, zero, **settings), None
    critic_carries, outputs = steps.valued or at_steps(critic, steps, critic_carry, pack)
    predicted = over_steps(lambda step: prediction(*step), (outputs, distribution))

    def value_after(inputs: tuple[Any, tuple[Carry, Carry]]) -> Array:
        obs, (own, of_policy) = inputs
        return prediction(step(critic, own, obs)[1], step(act, of_policy, obs)[1])["value"]

    before = trajectory.before_last_obs((critic_carries, carries))
    next_value = trajectory.following(
        predicted["value"], over_steps(value_after, (trajectory.last_obs, before))
    )
    return assemble(steps, distribution, predicted, next_value, **settings), critic_carries
