"""The catalogue of estimators, each a plain function written as a user would write it."""

from pg_jax.estimators.best import best_of_k
from pg_jax.estimators.biased import (
    batch_mean,
    group_normalized,
    length_normalized,
    reinforce_plus_plus,
    undiscounted_steps,
)
from pg_jax.estimators.bootstrapped import advantage, all_action, gae, n_step, q_value, td, vtrace
from pg_jax.estimators.columns import per_group
from pg_jax.estimators.control_variates import state_action_control, trajectory_control
from pg_jax.estimators.declaration import CATALOGUE, Declaration, as_estimator, labelled
from pg_jax.estimators.gradients import dice, dice_objective, optimal_baseline
from pg_jax.estimators.kl import k1_in_loss, k1_in_reward, k2_in_loss, k3_in_loss, k3_in_reward, with_kl
from pg_jax.estimators.monte_carlo import (
    baseline,
    geometric_horizon,
    importance_sampling,
    leave_one_out,
    reward_to_go,
    total_return,
)
from pg_jax.estimators.normalization import normalized
from pg_jax.estimators.ratios import sequence_ratio, token_ratio, truncated_ratio

__all__ = [
    "CATALOGUE",
    "Declaration",
    "advantage",
    "all_action",
    "as_estimator",
    "baseline",
    "batch_mean",
    "best_of_k",
    "dice",
    "dice_objective",
    "gae",
    "geometric_horizon",
    "group_normalized",
    "importance_sampling",
    "k1_in_loss",
    "k1_in_reward",
    "k2_in_loss",
    "k3_in_loss",
    "k3_in_reward",
    "labelled",
    "leave_one_out",
    "length_normalized",
    "n_step",
    "normalized",
    "optimal_baseline",
    "per_group",
    "q_value",
    "reinforce_plus_plus",
    "reward_to_go",
    "sequence_ratio",
    "state_action_control",
    "td",
    "token_ratio",
    "total_return",
    "trajectory_control",
    "truncated_ratio",
    "undiscounted_steps",
    "vtrace",
    "with_kl",
]
