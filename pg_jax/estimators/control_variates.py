"""Action-dependent control variates. What they subtract they add back analytically, so any Q will do."""

import jax.numpy as jnp

from pg_jax.batch import Batch, backward_sum, next_row, returns
from pg_jax.estimators.bootstrapped import all_action
from pg_jax.estimators.declaration import declare
from pg_jax.surrogate import Credit


@declare("`G_t - Q(s_t, a_t)`, plus the all-action term", needs_q=True)
def state_action_control(batch: Batch) -> Credit:
    """Q(s_t, a_t) as a control variate: `weights` [T, B] and `all_actions` [T, B, A]."""
    return all_action(batch).replace(weights=batch.step_weight * (returns(batch) - batch.q))


@declare("`state_action_control`, less `sum_{k>t} gamma^(k-t) (Q_k - E_pi Q_k)`", needs_q=True)
def trajectory_control(batch: Batch) -> Credit:
    """Also takes out the noise of later actions (Cheng et al., 2019).

    It returns `weights` [T, B] and `all_actions` [T, B, A].
    """
    surprise = batch.q - jnp.sum(batch.distribution.probs * batch.q_values, axis=-1)
    onward = batch.discount * batch.continues
    later = onward * next_row(backward_sum(surprise, onward))
    return all_action(batch).replace(weights=batch.step_weight * (returns(batch) - batch.q - later))
