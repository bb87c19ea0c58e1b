"""Estimators built on sampled returns. Each takes a `Batch` and returns weights [T, B]."""

import jax
import jax.numpy as jnp

from pg_jax.batch import Batch, Weights, backward_sum, forward_sum, returns
from pg_jax.estimators.columns import (
    compared_returns,
    has_outcome_setting,
    need_two_episodes,
    sum_of_others,
    within_groups,
)
from pg_jax.estimators.declaration import declare


@declare("`G_0`, without `gamma^t`")
def total_return(batch: Batch) -> Weights:
    """The whole discounted return G_0 on every step: weights [T, B].

    In a segment, rewards from before its first row are left out, which changes only the variance.
    """
    discount = batch.gamma**batch.time
    paid = discount * batch.reward
    earlier = forward_sum(paid, batch.time > 0) - paid
    return earlier + discount * returns(batch)


@declare("`G_t`")
def reward_to_go(batch: Batch) -> Weights:
    """REINFORCE with only the rewards that follow each action: gamma^t G_t, weights [T, B]."""
    return batch.step_weight * returns(batch)


@declare("`G_t - V(s_t)`")
def baseline(batch: Batch) -> Weights:
    """REINFORCE with a state baseline: gamma^t (G_t - V(s_t)), weights [T, B]."""
    return batch.step_weight * (returns(batch) - batch.value)


@declare("`G_t` less the mean of the group's other episodes (RLOO)", min_batch=2)
@within_groups
@has_outcome_setting
def leave_one_out(batch: Batch, *, outcome: bool = False) -> Weights:
    """G_t less the mean of the group's other returns in the same row: weights [T, B].

    With `outcome`, every step gets G_0 less the others' mean, as in RLOO (Ahmadian et al., 2024).
    """
    others = need_two_episodes("leave_one_out", batch) - 1
    paid, factor = compared_returns(batch, outcome)
    return factor * (paid - sum_of_others(paid, axis=1) / others)


@declare("the undiscounted sum of `L + 1` rewards, with `P(L >= k) = gamma^k`", randomized=True)
def geometric_horizon(batch: Batch) -> Weights:
    """Undiscounted returns that stop after each step with probability 1 - gamma: weights [T, B]."""
    goes_on = jax.random.bernoulli(batch.key, batch.discount)
    tail = jnp.where(goes_on & ~batch.continues, batch.next_value, 0)
    return batch.step_weight * backward_sum(batch.reward + tail, goes_on & batch.continues)


@declare("`G_t`, where reward k carries the ratios of steps 0 to k", off_policy=True)
def importance_sampling(batch: Batch) -> Weights:
    """Per-decision importance sampling: weights [T, B]. The ratios begin anew at a segment's first row."""
    ratio = jnp.exp(forward_sum(batch.valid * (batch.log_prob - batch.behaviour_log_prob), batch.time > 0))
    return batch.step_weight * returns(
        batch.replace(reward=ratio * batch.reward, next_value=ratio * batch.next_value)
    )
