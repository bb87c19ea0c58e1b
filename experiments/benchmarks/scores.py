"""The presets' scores, on seeds below 1000. Tuning used seeds from 1000 on.

A run's score is the mean return of 128 fresh episodes after training: with its likeliest actions, and with
sampled ones, which is how Rejax evaluates and what PureJaxRL's training returns show.

    python experiments/benchmarks/scores.py [ALGORITHM] [ENVIRONMENT]
"""

import sys
import tempfile

import numpy as np
from timing import table

import pg_jax as pg

EPISODES = 128
RUNS = [
    ("reinforce", "CartPole-v1", 1_000_000, 32),
    ("reinforce", "Pendulum-v1", 1_000_000, 16),
    ("ppo", "CartPole-v1", 100_000, 16),
    ("ppo", "Acrobot-v1", 100_000, 16),
    ("ppo", "Pendulum-v1", 300_000, 16),
    ("ppo", "MountainCar-v0", 500_000, 16),
    ("ppo", "MountainCarContinuous-v0", 300_000, 16),
    ("ppo", "Breakout-MinAtar", 5_000_000, 6),
    ("ppo", "SpaceInvaders-MinAtar", 5_000_000, 6),
    ("trpo", "CartPole-v1", 150_000, 16),
    ("trpo", "Pendulum-v1", 500_000, 16),
    ("a2c", "CartPole-v1", 500_000, 16),
    ("impala", "CartPole-v1", 1_000_000, 16),
    ("dqn", "CartPole-v1", 200_000, 16),
]


def score(algorithm, env, steps, seeds):
    with tempfile.TemporaryDirectory() as out:
        results = pg.sweep(
            pg.preset(algorithm, env), env, steps=steps, seeds=seeds, out=out, save_policies=True
        )
        policies = [pg.load_policy(out, seed=seed) for seed in range(seeds)]
    greedy, sampled = (
        [policy.evaluate(EPISODES, seed=seed, greedy=greedy) for seed, policy in enumerate(policies)]
        for greedy in (True, False)
    )
    low, middle, high = np.percentile(greedy, [25, 50, 75])
    first = float(results.episode_return.dropna("step").isel(step=0).median())
    figures = f"{middle:.1f} ({low:.1f} to {high:.1f})", f"{np.median(sampled):.1f}", f"{first:.1f}"
    return [algorithm, env, f"{steps:,}", seeds, *figures]


if __name__ == "__main__":
    header = [
        "Algorithm",
        "Environment",
        "Steps",
        "Seeds",
        "Median (quartiles)",
        "Sampled",
        "At the start",
    ]
    table(header, (score(*run) for run in RUNS if set(sys.argv[1:]) <= set(run)))
