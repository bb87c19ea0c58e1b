"""rlax has functions of one sequence. The discounts, `gamma^t` and the mean over columns are the caller's."""

from functools import partial

import independent
import jax
import jax.numpy as jnp
import rlax
from check import Check

import pg_jax as pg


def by_column(function, **settings):
    return jax.vmap(partial(function, **settings), in_axes=1, out_axes=-1)


def gae(batch, *, lam):
    x = pg.layouts.time_major(batch)
    values = jnp.vstack([x.value, x.last_value])
    function = jax.vmap(rlax.truncated_generalized_advantage_estimation, (1, 1, None, 1), 1)
    return batch.step_weight * function(x.reward, x.gamma * (1 - x.done), lam, values)


def lambda_returns(batch):
    x = pg.layouts.time_major(batch)
    next_values = jnp.vstack([x.value[1:], x.last_value])
    returns = by_column(rlax.lambda_returns)(x.reward, x.gamma * (1 - x.done), next_values)
    return batch.step_weight * (returns - x.value)


def vtrace(batch):
    x = pg.layouts.time_major(batch)
    next_values, ratios = jnp.vstack([x.value[1:], x.last_value]), jnp.exp(x.log_prob - x.old_log_prob)
    function = by_column(rlax.vtrace_td_error_and_advantage)
    output = function(x.value, next_values, x.reward, x.gamma * (1 - x.done), ratios)
    return batch.step_weight * output.pg_advantage


@pg.loss_estimator
def policy_gradient_loss(batch):
    inputs = batch.distribution.logits, batch.action, gae(batch, lam=1.0), 1.0 * batch.valid
    return by_column(rlax.policy_gradient_loss)(*inputs).mean()


@pg.loss_estimator
def clipped_surrogate_pg_loss(batch):
    ratios = jnp.exp(batch.log_prob - batch.behaviour_log_prob)
    return by_column(rlax.clipped_surrogate_pg_loss, epsilon=0.2)(ratios, gae(batch, lam=1.0)).mean()


GAE = "`truncated_generalized_advantage_estimation`"
AS_LOSS = {"up_to_scale": True, "behind": ()}
CHECKS = [
    Check(f"{GAE}, λ = 1", pg.configure(gae, lam=1.0), {}),
    Check(f"{GAE}, λ = 0.95", pg.configure(gae, lam=0.95), {}, partial(independent.gae, lam=0.95)),
    Check("`lambda_returns`, λ = 1", lambda_returns, {}),
    Check("`vtrace_td_error_and_advantage`", vtrace, {}),
    Check("`vtrace_td_error_and_advantage`", vtrace, {"off_policy": True}, independent.vtrace),
    Check("`policy_gradient_loss`", policy_gradient_loss, AS_LOSS),
    Check("`clipped_surrogate_pg_loss`", clipped_surrogate_pg_loss, AS_LOSS),
]
