"""What people write by habit. All are biased, and serve as the checker's negative controls."""

import jax.numpy as jnp

from pg_jax.batch import Batch, Weights, backward_sum, returns
from pg_jax.estimators.columns import need_two_episodes
from pg_jax.estimators.declaration import declare
from pg_jax.estimators.normalization import LEAST_VARIANCE


@declare("`G_t`, without `gamma^t`", undiscounted=True)
def undiscounted_steps(batch: Batch) -> Weights:
    """G_t without gamma^t, as in most tutorials: weights [T, B]."""
    return returns(batch)


@declare("`G_t` less the mean over all episodes", never=True, note="Its mean is `(1 - 1/B) grad J`.")
def batch_mean(batch: Batch) -> Weights:
    """G_t less the mean of its row, its own return included: weights [T, B]."""
    to_go = returns(batch)
    return batch.step_weight * (to_go - jnp.mean(to_go, axis=1, keepdims=True))


@declare(
    "`batch_mean`, over the episodes' standard deviation (GRPO)",
    never=True,
    min_batch=2,
    note="It can point the wrong way.",
)
def group_normalized(batch: Batch) -> Weights:
    """`batch_mean` over the standard deviation of each row's returns: weights [T, B]."""
    need_two_episodes("group_normalized", batch)
    return batch_mean(batch) / jnp.sqrt(jnp.var(returns(batch), axis=1, keepdims=True) + LEAST_VARIANCE)


@declare(
    "`G_t` over the episode's length",
    never=True,
    note="Where every episode has the same length only the scale is wrong; otherwise the direction is too.",
)
def length_normalized(batch: Batch) -> Weights:
    """G_t over the length of its episode, as far as the batch shows it: weights [T, B]."""
    length = batch.time + backward_sum(jnp.ones_like(batch.reward), batch.continues)
    return batch.step_weight * returns(batch) / length
