"""The estimator for `best_of(k)`: max@k, which on returns of 0 or 1 is pass@k."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax._util.settings import Count
from pg_jax.batch import Batch, Weights, returns
from pg_jax.estimators.application import whole_episodes
from pg_jax.estimators.columns import within_groups
from pg_jax.estimators.declaration import declare

_BASELINES = ("one_fewer", "leave_one_out", "none")


@declare(
    "k times the mean best `G_0` of this episode and k - 1 others, less a baseline (max@k, pass@k)",
    min_batch=2,
    objective="best_of(k)",
    shared_start=True,
    note='`baseline` is `"one_fewer"`, `"leave_one_out"` or `"none"`.',
)
@within_groups
@whole_episodes
def best_of_k(batch: Batch, *, k: Count = 2, baseline: str = "one_fewer") -> Weights:
    """Unbiased for `pg.objectives.best_of(k)` (Walder and Karkhanis, 2025): weights [T, B].

    The `baseline` is the mean best of k - 1 others ("one_fewer"), the mean best of k others
    ("leave_one_out"), which needs a group larger than k, or "none".
    """
    baseline, size = checks.choice("baseline", baseline, _BASELINES), batch.group_size
    rivals = {"one_fewer": max(k - 1, 1), "leave_one_out": k, "none": 0}[baseline]
    if k > size:
        raise InputError(
            f"best_of_k needs k = {k} episodes from one start, but k is above the group size, {size}."
        )
    if rivals >= size:
        raise InputError(f"best_of_k needs a group of more than k = {k} for the baseline {baseline!r}.")
    paid = returns(batch)[0]
    order = jnp.argsort(paid)
    ranked = paid[order]
    best = (
        ranked if k == 1 else jnp.sum(_best_other(size, k - 1) * jnp.maximum(ranked[:, None], ranked), axis=1)
    )
    if rivals:
        best -= jnp.sum(_best_other(size, rivals) * ranked, axis=1)
    return batch.valid * k * best[jnp.argsort(order)]


def _best_other(size: int, count: int) -> Array:
    """[i, j]: the chance that rank j is the best of `count` episodes drawn from all but rank i."""
    by_rank = [math.comb(below, count - 1) / math.comb(size - 1, count) for below in range(size - 1)]
    own, other = np.ogrid[:size, :size]
    return jnp.asarray(np.append(by_rank, 0)[np.where(own == other, -1, other - (other > own))])
