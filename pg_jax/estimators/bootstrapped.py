"""Estimators that trust the critic in place of part of the return."""

import jax.numpy as jnp

from pg_jax._util import checks
from pg_jax._util.settings import Ceiling, Count, Fraction
from pg_jax.batch import Batch, Weights, backward_sum, next_row
from pg_jax.estimators.declaration import declare
from pg_jax.surrogate import Credit


@declare("`Q(s_t, a_t)`", exact_critic=True, needs_q=True)
def q_value(batch: Batch) -> Weights:
    """gamma^t Q(s_t, a_t): weights [T, B]."""
    return batch.step_weight * batch.q


@declare("`Q(s_t, a_t) - V(s_t)`", exact_critic=True, needs_q=True)
def advantage(batch: Batch) -> Weights:
    """gamma^t (Q(s_t, a_t) - V(s_t)): weights [T, B]."""
    return batch.step_weight * (batch.q - batch.value)


@declare("`delta_t`", exact_critic=True)
def td(batch: Batch) -> Weights:
    """The one-step actor-critic, gamma^t delta_t: weights [T, B]."""
    return batch.step_weight * batch.td_error


@declare("`sum_{l<n} gamma^l delta_{t+l}`", exact_critic=True)
def n_step(batch: Batch, *, n: Count = 3) -> Weights:
    """The n-step return less V(s_t): weights [T, B]."""
    total = batch.td_error
    for _ in range(min(checks.count("n", n), len(total)) - 1):
        total = batch.td_error + batch.discount * batch.continues * next_row(total)
    return batch.step_weight * total


@declare("`sum_l (gamma lam)^l delta_{t+l}`", exact_critic=True, unless=(("lam", 1.0),))
def gae(batch: Batch, *, lam: Fraction = 0.95) -> Weights:
    """Generalised advantage estimation (Schulman et al., 2016): weights [T, B]."""
    return batch.step_weight * backward_sum(batch.td_error, lam * batch.discount * batch.continues)


@declare("none: `sum_a grad pi(a|s_t) Q(s_t, a)` replaces the score term", exact_critic=True, needs_q=True)
def all_action(batch: Batch) -> Credit:
    """The expectation over actions, taken analytically: `all_actions` [T, B, A]."""
    return Credit(all_actions=batch.step_weight[..., None] * batch.q_values)


@declare(
    "the V-trace advantage, with clipped ratios",
    exact_critic=True,
    unless=(("lam", 1.0),),
    note="Off-policy it is biased even unclipped: it does not correct which states are visited.",
)
def vtrace(batch: Batch, *, lam: Fraction = 1.0, rho_clip: Ceiling = 1.0, c_clip: Ceiling = 1.0) -> Credit:
    """V-trace (Espeholt et al., 2018): `weights` and the critic's `value_target`, both [T, B]."""
    ratio = jnp.exp(batch.log_prob - batch.behaviour_log_prob)
    rho = jnp.minimum(ratio, rho_clip)
    onward = lam * batch.discount * batch.continues
    correction = backward_sum(rho * batch.td_error, onward * jnp.minimum(ratio, c_clip))
    weights = batch.step_weight * rho * (batch.td_error + onward * next_row(correction))
    return Credit(weights, value_target=batch.value + correction)
