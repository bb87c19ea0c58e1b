"""Losses that reuse a batch as the policy moves, each with its own probability ratio.

All weigh an action by `leave_one_out`, so that on-policy they are unbiased and only the ratio differs.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from pg_jax._util.settings import Ceiling
from pg_jax.batch import Batch
from pg_jax.estimators.application import whole_episodes
from pg_jax.estimators.columns import has_outcome_setting
from pg_jax.estimators.declaration import declare
from pg_jax.estimators.monte_carlo import leave_one_out
from pg_jax.surrogate import clipped_gain, loss_estimator


@declare("`leave_one_out`, times the step's own ratio, clipped as in PPO", min_batch=2, note="A loss.")
@loss_estimator
@has_outcome_setting
def token_ratio(batch: Batch, *, clip: Ceiling = 0.2, outcome: bool = False) -> Array:
    """The scalar loss of PPO and GRPO. It corrects for a step's own action, and for no other step's."""
    return _clipped(jnp.exp(_log_ratio(batch)), leave_one_out(batch, outcome=outcome), clip)


@declare(
    "`leave_one_out` on outcomes, times the ratio of the whole episode",
    min_batch=2,
    off_policy=True,
    note="A loss. Off-policy a `clip` biases it. `per_step=True` (GSPO) biases it even on-policy.",
)
@loss_estimator
@whole_episodes
def sequence_ratio(batch: Batch, *, clip: Ceiling = math.inf, per_step: bool = False) -> Array:
    """A scalar loss with each episode's ratio, or `per_step` its geometric mean (Zheng et al., 2025)."""
    log_ratio = jnp.sum(_log_ratio(batch), axis=0) / (jnp.sum(batch.valid, axis=0) if per_step else 1)
    return _clipped(jnp.exp(log_ratio), leave_one_out(batch, outcome=True)[0], clip)


@declare("`leave_one_out`, times the step's own ratio up to `cap`", min_batch=2, note="A loss, as in CISPO.")
@loss_estimator
@has_outcome_setting
def truncated_ratio(batch: Batch, *, cap: Ceiling = 2.0, outcome: bool = False) -> Array:
    """A scalar loss with truncated importance weights. Unlike clipping, it leaves every step a gradient."""
    ratio = jax.lax.stop_gradient(jnp.minimum(jnp.exp(_log_ratio(batch)), cap))
    gain = ratio * leave_one_out(batch, outcome=outcome) * _log_ratio(batch)
    return -jnp.sum(gain) / gain.shape[-1]


def _log_ratio(batch: Batch) -> Array:
    return jnp.where(batch.valid, batch.log_prob - batch.behaviour_log_prob, 0)


def _clipped(ratio: Array, advantage: Array, clip: Array | float) -> Array:
    return -jnp.sum(clipped_gain(ratio, advantage, clip)) / ratio.shape[-1]
