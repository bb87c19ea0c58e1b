"""What the PPO presets score on one task of each suite, on seeds 0 to 7. Tuning used seeds from 1000 on.

A run's score is the mean return of 32 fresh episodes after training, with sampled actions.
Each suite needs its extra.

    python experiments/benchmarks/suites_scores.py [brax playground jumanji craftax navix xminigrid pgx]
"""

import sys

import numpy as np
from timing import spread, table

import pg_jax as pg

SEEDS, EPISODES = 8, 32
RUNS = [
    ("brax/inverted_pendulum", 100_000),
    ("playground/CartpoleBalance", 300_000),
    ("jumanji/Tetris-v0", 150_000),
    ("craftax/Craftax-Classic-Symbolic-v1", 50_000),
    ("navix/Navix-Empty-Random-5x5-v0", 100_000),
    ("xminigrid/MiniGrid-EmptyRandom-5x5", 100_000),
    ("pgx/minatar-breakout", 200_000),
]


def returns(env, steps, **settings):
    options = {"eval_episodes": EPISODES, "eval_greedy": False, "log_points": 1, "progress": False}
    results = pg.sweep(pg.preset("ppo", env, **settings), env, steps=steps, seeds=SEEDS, **options)
    return results.eval_return.isel(step=-1).values


def row(env, steps):
    untrained = np.median(returns(env, 1024, learning_rate=0.0))
    return [env, f"{steps:,}", f"{untrained:.2f}", spread(returns(env, steps))]


if __name__ == "__main__":
    chosen = [run for run in RUNS if run[0].partition("/")[0] in sys.argv[1:]] or RUNS
    table(["Task", "Steps", "Untrained", "Median (least to greatest)"], (row(*run) for run in chosen))
