"""PPO's preset for a few updates on every gymnax environment that needs no download."""

import gymnax
import numpy as np
from timing import table

import pg_jax as pg


def short_run(name):
    algorithm = pg.preset("ppo", name)
    run = pg.train(algorithm, name, steps=4 * algorithm.steps_per_update(), log_points=1, eval_episodes=4)
    score = run.curves.eval_return.item()
    assert np.isfinite(score) and not run.curves.diverged, name
    return [name, f"{run.steps:,}", f"{score:.2f}"]


names = [name for name in gymnax.registered_envs if "MNIST" not in name]
table(["Environment", "Steps", "Return"], map(short_run, names))
print(f"PPO ran on all {len(names)}.")
