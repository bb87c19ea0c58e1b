"""Comparing the episodes of one batch with each other."""

import jax.numpy as jnp
from jax import Array

from pg_jax._util.checks import InputError
from pg_jax.batch import Batch


def need_two_episodes(name: str, batch: Batch) -> int:
    """B, or a refusal if it is 1."""
    size = batch.reward.shape[1]
    if size < 2:
        raise InputError(f"{name} compares episodes, so it needs a batch of at least 2, but B = 1.")
    return size


def sum_of_others(x: Array, axis: int) -> Array:
    """For each entry along `axis`, the sum of all the others.

    Total less own would leave the entry's own rounding error behind, which is large where it dominates.
    """
    x = jnp.moveaxis(x, axis, 0)

    def before(x: Array) -> Array:
        return jnp.concatenate([jnp.zeros_like(x[:1]), jnp.cumsum(x[:-1], axis=0)])

    return jnp.moveaxis(before(x) + before(x[::-1])[::-1], 0, axis)
