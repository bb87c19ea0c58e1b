"""Estimators that need the policy itself, and return a gradient: a pytree like `params`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from pg_jax._util.trees import take
from pg_jax.batch import Batch, forward_sum, returns
from pg_jax.collect.packing import most
from pg_jax.estimators.columns import need_two_episodes, sum_of_others, within_groups
from pg_jax.estimators.declaration import declare
from pg_jax.policy import unroll
from pg_jax.surrogate import gradient_estimator
from pg_jax.types import Policy


@declare(
    "`G_t - b`, where b is the other episodes' mean of `G_t`, weighted by `‖psi‖²`",
    min_batch=2,
    note="`per_parameter=True` weights by each coordinate's own square.",
)
@within_groups
@gradient_estimator
def optimal_baseline(batch: Batch, policy: Policy, params: Any, *, per_parameter: bool = False) -> Any:
    """The least-variance baseline (Greensmith et al., 2004), or one for each parameter (Peters and Schaal,
    2008), estimated in each row from the group's other columns. Returns a pytree like `params`."""
    size = need_two_episodes("optimal_baseline", batch)
    flat, unravel = ravel_pytree(params)
    score = jax.grad(lambda flat, obs, action: policy(unravel(flat), obs).log_prob(action))
    rows = (batch.obs, batch.action, batch.valid[..., None], returns(batch)[..., None], batch.step_weight)

    # Row by row, so that only [B, P] scores are held at once.
    def add_row(t: Array, total: Array) -> Array:
        obs, action, valid, to_go, step_weight = take(rows, t)
        psi = jnp.where(valid, jax.vmap(score, (None, 0, 0))(flat, obs, action), 0)
        square = psi**2 if per_parameter else jnp.sum(psi**2, axis=1, keepdims=True)
        mass = sum_of_others(square, axis=0)
        best = sum_of_others(square * to_go, axis=0) / jnp.where(mass > 0, mass, 1)
        return total + (step_weight @ (psi * (to_go - best))).astype(total.dtype)

    used_rows = most(jnp.sum(jnp.any(batch.valid, axis=1)))
    return unravel(jax.lax.fori_loop(0, used_rows, add_row, jnp.zeros_like(flat)) / size)


def dice_objective(batch: Batch, policy: Any, params: Any) -> Array:
    """A scalar whose derivatives in `params`, of every order, estimate those of J (Foerster et al., 2018).

    Its own value is 0: it is the DiCE objective less the sampled return.
    """
    log_prob = unroll(policy, params, batch).log_prob(batch.action)
    moved = jnp.where(batch.valid, log_prob - jax.lax.stop_gradient(log_prob), 0)
    so_far = forward_sum(moved, batch.time > 0)
    # Summed by parts: each step's change in the magic box multiplies the rewards from there on.
    change = jnp.exp(so_far) - jnp.exp(so_far - moved)
    return jnp.sum(batch.step_weight * returns(batch) * change) / batch.reward.shape[1]


@declare("`G_t`, through `dice_objective`", note="Higher derivatives of `dice_objective` are unbiased too.")
@gradient_estimator
def dice(batch: Batch, policy: Policy, params: Any) -> Any:
    """The gradient of `dice_objective`, which equals that of `reward_to_go`: a pytree like `params`."""
    return jax.grad(functools.partial(dice_objective, batch, policy))(params)
