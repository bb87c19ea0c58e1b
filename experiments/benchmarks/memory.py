"""The presets' scores on two tasks that need memory, with a GRU and without, on seeds that tuning never used.

A run's score is the mean return of 128 fresh episodes after training, with its likeliest actions.

    python experiments/benchmarks/memory.py [gru | none] [chain | cartpole]
"""

import sys

import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces
from gymnax.environments.classic_control import CartPole
from timing import table

import pg_jax as pg

SEEDS, EPISODES = range(8, 16), 128


class PositionsOnly(CartPole):
    """CartPole that shows the cart's position and the pole's angle, and neither velocity."""

    def get_obs(self, state, params=None, key=None):
        return jnp.array([state.x, state.theta])

    def observation_space(self, params):
        return spaces.Box(-jnp.inf, jnp.inf, (2,))


TASKS = {
    "chain": (
        "MemoryChain, 20 steps",
        lambda: pg.make_env("MemoryChain-bsuite", {"memory_length": 20}),
        50_000,
    ),
    "cartpole": ("CartPole without velocities", lambda: pg.make_env(PositionsOnly()), 200_000),
}


def score(task, cell):
    title, make, steps = TASKS[task]
    env = make()
    algorithm = pg.preset("ppo", env, recurrent=cell)
    results = pg.sweep(algorithm, env, steps=steps, seeds=SEEDS, log_points=1, eval_episodes=EPISODES)
    least, middle, most = np.percentile(results.eval_return, [0, 50, 100])
    return [title, cell, f"{steps:,}", len(SEEDS), f"{middle:.2f} ({least:.2f} to {most:.2f})"]


if __name__ == "__main__":
    runs = [(task, cell) for task in TASKS for cell in ("gru", "none")]
    header = ["Task", "`recurrent`", "Steps", "Seeds", "Median (least to most)"]
    table(header, (score(*run) for run in runs if set(sys.argv[1:]) <= set(run)))
