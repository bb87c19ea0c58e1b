"""Running statistics of observations and returns. They move only between updates."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pg_jax._util.trees import where
from pg_jax.batch import forward_sum
from pg_jax.collect.rollout import Steps
from pg_jax.policy import action_mask

_LEAST_VARIANCE = 1e-8
# An input that has hardly varied so far would otherwise be huge when it first does.
_LIMIT = 10.0


class RunningMoments(NamedTuple):
    """The mean and variance, each shaped like one sample, of so many `samples`."""

    mean: Any
    variance: Any
    samples: Array


class ReturnScale(NamedTuple):
    """The moments of the discounted sum of past rewards, and that sum [B] in the running episodes."""

    moments: RunningMoments
    running: Array


def no_moments(example: Any) -> RunningMoments:
    """RunningMoments of no samples, which normalise nothing."""
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), example)
    return RunningMoments(zeros, jax.tree.map(jnp.ones_like, zeros), jnp.float32(0))


def merged(moments: RunningMoments, samples: Any, valid: Array) -> RunningMoments:
    """`moments` with the valid ones of `samples` [T, B, ...] added."""
    added = jnp.sum(valid, dtype=jnp.float32)
    share = added / (moments.samples + added)

    def average(x: Array) -> Array:
        return jnp.sum(where(valid, x, jnp.zeros_like(x)), axis=(0, 1), dtype=jnp.float32) / added

    def variance(x: Array, new_mean: Array, old_mean: Array, old: Array) -> Array:
        return (1 - share) * (old + share * (new_mean - old_mean) ** 2) + share * average((x - new_mean) ** 2)

    means = jax.tree.map(average, samples)
    return RunningMoments(
        jax.tree.map(lambda old, new: old + share * (new - old), moments.mean, means),
        jax.tree.map(variance, samples, means, moments.mean, moments.variance),
        moments.samples + added,
    )


def normalized_obs(moments: RunningMoments | None, obs: Any) -> Any:
    """`obs` [...] standardised. An action mask is left as it is."""
    if moments is None:
        return obs
    mask = action_mask(obs)

    def standardize(x: Array, mean: Array, variance: Array) -> Array:
        if x is mask:
            return x
        return jnp.clip((x - mean) * jax.lax.rsqrt(variance + _LEAST_VARIANCE), -_LIMIT, _LIMIT)

    return jax.tree.map(standardize, obs, moments.mean, moments.variance)


def scaled_rewards(scale: ReturnScale, steps: Steps, gamma: Array) -> tuple[ReturnScale, Array]:
    """The scale with `steps` added, and their rewards [T, B] over the spread of earlier returns."""
    carries = gamma * (steps.time > 0)
    running = forward_sum(steps.reward.at[0].add(carries[0] * scale.running), carries)
    later = ReturnScale(merged(scale.moments, running, steps.valid), running[-1])
    return later, steps.reward / reward_spread(scale)


def reward_spread(scale: ReturnScale) -> Array:
    """What rewards are divided by. It is 1 until they vary, so that a first rare one is not blown up."""
    return jnp.sqrt(jnp.where(scale.moments.variance > _LEAST_VARIANCE, scale.moments.variance, 1))
