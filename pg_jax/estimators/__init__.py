"""The catalogue of estimators, each a plain function written as a user would write it."""

from pg_jax.estimators.biased import batch_mean, group_normalized, length_normalized, undiscounted_steps
from pg_jax.estimators.bootstrapped import advantage, all_action, gae, n_step, q_value, td, vtrace
from pg_jax.estimators.control_variates import state_action_control, trajectory_control
from pg_jax.estimators.declaration import CATALOGUE, Declaration, as_estimator, labelled
from pg_jax.estimators.gradients import dice, dice_objective, optimal_baseline
from pg_jax.estimators.monte_carlo import (
    baseline,
    geometric_horizon,
    importance_sampling,
    leave_one_out,
    reward_to_go,
    total_return,
)
from pg_jax.estimators.normalization import normalized

__all__ = [
    "CATALOGUE",
    "Declaration",
    "advantage",
    "all_action",
    "as_estimator",
    "baseline",
    "batch_mean",
    "dice",
    "dice_objective",
    "gae",
    "geometric_horizon",
    "group_normalized",
    "importance_sampling",
    "labelled",
    "leave_one_out",
    "length_normalized",
    "n_step",
    "normalized",
    "optimal_baseline",
    "q_value",
    "reward_to_go",
    "state_action_control",
    "td",
    "total_return",
    "trajectory_control",
    "undiscounted_steps",
    "vtrace",
]
