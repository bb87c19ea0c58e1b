"""Stable-Baselines3's rollout buffer, in its own float32."""

from functools import partial

import independent
import torch
from check import Check
from gymnasium.spaces import Discrete
from stable_baselines3.common.buffers import RolloutBuffer

import pg_jax as pg

torch.set_num_threads(1)
SPACE = Discrete(1)


@pg.from_numpy
def gae(batch, *, lam=1.0, bootstrap=True):
    x, (rows, columns) = pg.layouts.time_major(batch), batch.reward.shape
    buffer = RolloutBuffer(rows, SPACE, SPACE, "cpu", gae_lambda=lam, gamma=float(x.gamma), n_envs=columns)
    # The second term stands in for a line of collect_rollouts.
    buffer.rewards[:] = x.reward + bootstrap * x.gamma * x.limit_value
    buffer.values[:], buffer.episode_starts[:] = x.value, x.episode_start
    buffer.compute_returns_and_advantage(torch.as_tensor(x.last_value, dtype=torch.float32), x.done[-1])
    return batch.step_weight * buffer.advantages


GAE, BARE = "`compute_returns_and_advantage`", pg.configure(gae, bootstrap=False)
PAID = {"time_limit": "bootstrap"}
CHECKS = [
    Check(f"{GAE}, λ = 1 (A2C's default)", gae, PAID),
    Check(
        f"{GAE}, λ = 0.95 (PPO's default)",
        pg.configure(gae, lam=0.95),
        PAID,
        partial(independent.gae, lam=0.95, bootstrap=True),
    ),
    Check(f"{GAE}, λ = 1, without the collector's bootstrap", BARE, {}),
    Check(
        f"{GAE}, λ = 1, without the collector's bootstrap", BARE, PAID | {"critic": "exact"}, independent.gae
    ),
]
