"""Metrics of one update, reduced to a number each."""

from typing import Any

import jax
import jax.numpy as jnp

from pg_jax._util.trees import flatten_steps, take
from pg_jax.algorithms.base import Mean, Metrics
from pg_jax.batch import Batch, take_columns
from pg_jax.collect.assembly import at_steps
from pg_jax.networks.memory import has_memory
from pg_jax.types import Actor

# KL needs the network once more. This many steps keep that near 1% of an update's work.
_SAMPLED_STEPS = 32


def policy_metrics(batch: Batch, act: Actor, pack: bool = False) -> Metrics:
    """The policy's entropy, and its KL to the updated policy `act`, at steps spread over the batch."""
    if has_memory(act):
        # A step cannot be reached without those before it, so these are whole columns.
        part = take_columns(
            batch, jnp.arange(min(batch.valid.shape[1], -(-_SAMPLED_STEPS // len(batch.valid))))
        )
        old, (_, new) = part.distribution, at_steps(act, part, part.carry, pack)
        found = {"entropy": old.entropy(), "kl": old.kl(new)}
        return {name: Mean(jnp.mean(values, where=part.valid)) for name, values in found.items()}
    count = min(_SAMPLED_STEPS, batch.valid.size)
    columns = batch.valid.shape[1]
    column = jnp.arange(count) % columns
    row = (2 * jnp.arange(count) + 1) * take(jnp.sum(batch.valid, axis=0), column) // (2 * count)
    obs, old = take(flatten_steps((batch.obs, batch.distribution)), row * columns + column)
    return {"entropy": Mean(jnp.mean(old.entropy())), "kl": Mean(jnp.mean(old.kl(jax.vmap(act)(obs))))}


def critic_metrics(batch: Batch, target: Any) -> Metrics:
    """The share of the target's variance that the critic explained; missing where that has no meaning.

    Each batch counts by its target's spread. The mean of the batches' own shares has no lower bound.
    """
    if not isinstance(target, jax.Array) or target.shape != batch.value.shape:
        return {"explained_variance": Mean(jnp.float32(0), 0.0)}
    spread, left = jnp.var(jnp.stack([target, target - batch.value]), axis=(1, 2), where=batch.valid[None])
    steps = jnp.sum(batch.valid)
    return {"explained_variance": Mean(steps * (spread - left), steps * spread)}
