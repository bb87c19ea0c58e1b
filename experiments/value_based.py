"""Policy gradients beside value-based learning: sample efficiency on CartPole, and the short corridor.

The corridor's states look alike, so a greedy policy never arrives, and epsilon-greedy can only be 95% sure.
"""

import xarray as xr
from figures import panels, save

import pg_jax as pg

SEEDS = 16


def together(algorithms, env, steps, points):
    """Training returns of several algorithms on one axis of steps."""
    runs = [
        pg.sweep(a, env, steps=steps, seeds=SEEDS, log_points=points)[["episode_return"]] for a in algorithms
    ]
    # Whole updates put each algorithm's logging points a little apart.
    runs = [run.reindex(step=runs[0].step, method="nearest") for run in runs]
    return xr.concat(runs, xr.DataArray([a.name for a in algorithms], dims="algorithm"))


figure, (left, right) = panels(2)
names = ["reinforce", "a2c", "ppo", "trpo", "dqn", "q_learning"]
cartpole = together([pg.preset(name, "CartPole-v1") for name in names], "CartPole-v1", 200_000, 20)
pg.plots.curves(cartpole, statistic="median", ax=left)
print(pg.stats.median(pg.stats.steps_to_threshold(cartpole, 400)).to_dataframe())

table = {"hidden": (), "gamma": 0.99, "learning_rate": 0.02}
learners = [
    pg.reinforce(**table),
    pg.ppo(**table),
    pg.dqn(epsilon=0.1, **table),
    pg.q_learning(epsilon=0.1, **table),
]
corridor = together(learners, pg.exact.short_corridor(horizon=500), 200_000, 20)
pg.plots.curves(corridor, statistic="median", ax=right)
print(pg.stats.summary(corridor)[["median", "median_low", "median_high"]])
left.set_xlabel("steps of CartPole-v1")
right.set_xlabel("steps of the short corridor")
save(figure, "value-based")
