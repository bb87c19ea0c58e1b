"""What people write by habit. All are biased, and serve as the checker's negative controls."""

import jax.numpy as jnp

from pg_jax._util.settings import Weight
from pg_jax.batch import Batch, Weights, backward_sum, returns
from pg_jax.estimators.application import whole_episodes
from pg_jax.estimators.columns import compared_returns, has_outcome_setting, need_two_episodes, within_groups
from pg_jax.estimators.declaration import declare
from pg_jax.estimators.normalization import LEAST_VARIANCE, standardized
from pg_jax.objectives.regularized import Regularized, penalized


@declare("`G_t`, without `gamma^t`", undiscounted=True)
def undiscounted_steps(batch: Batch) -> Weights:
    """G_t without gamma^t, as in most tutorials: weights [T, B]."""
    return returns(batch)


@declare(
    "`G_t` less the mean over the whole group (Dr. GRPO)",
    never=True,
    note="Its mean is `(1 - 1/n) grad J`, in groups of n.",
)
@within_groups
@has_outcome_setting
def batch_mean(batch: Batch, *, outcome: bool = False) -> Weights:
    """G_t less the group's mean in the same row, its own return included: weights [T, B].

    With `outcome`, every step gets G_0 less the mean, as in Dr. GRPO (Liu et al., 2025).
    """
    paid, factor = compared_returns(batch, outcome)
    return factor * (paid - jnp.mean(paid, axis=1, keepdims=True))


@declare(
    "`batch_mean`, over the group's standard deviation (GRPO)",
    never=True,
    min_batch=2,
    note="It can point the wrong way.",
)
@within_groups
@has_outcome_setting
def group_normalized(batch: Batch, *, outcome: bool = False) -> Weights:
    """`batch_mean` over the standard deviation of the returns that it compares: weights [T, B].

    With `outcome` it is the advantage of GRPO (Shao et al., 2024).
    """
    need_two_episodes("group_normalized", batch)
    spread = jnp.var(compared_returns(batch, outcome)[0], axis=1, keepdims=True)
    return batch_mean(batch, outcome=outcome) / jnp.sqrt(spread + LEAST_VARIANCE)


@declare(
    "`k1_in_reward` without `gamma^t`, standardised over the whole batch (REINFORCE++)",
    never=True,
    min_batch=2,
    objective="kl_regularized(beta)",
    note="`centred=True` first takes off the mean of the group's outcomes.",
)
@whole_episodes
def reinforce_plus_plus(batch: Batch, *, beta: Weight = 0.01, centred: bool = False) -> Weights:
    """REINFORCE++ (Hu et al., 2025), which normalises over all groups at once: weights [T, B]."""
    need_two_episodes("reinforce_plus_plus", batch.replace(grouped_by=None))
    to_go = returns(penalized(batch, Regularized(beta, needs_reference=True)))
    if centred:
        to_go -= returns(batch)[:1] - batch_mean(batch, outcome=True)
    return standardized(to_go, batch.valid)[0]


@declare(
    "`G_t` over the episode's length",
    never=True,
    note="Where every episode has the same length only the scale is wrong; otherwise the direction is too.",
)
def length_normalized(batch: Batch) -> Weights:
    """G_t over the length of its episode, as far as the batch shows it: weights [T, B]."""
    length = batch.time + backward_sum(jnp.ones_like(batch.reward), batch.continues)
    return batch.step_weight * returns(batch) / length
