"""IMPALA with and without V-trace's correction, when its actors are far behind."""

from figures import panels, save

import pg_jax as pg

# Environment, steps, lag and other settings on top of the preset.
CASES = [
    ("Catch-bsuite", 3e5, 256, {"hidden": (32,), "learning_rate": 4e-3, "anneal": False}),
    ("Acrobot-v1", 4e5, 128, {}),
    ("CartPole-v1", 1e6, 32, {}),
]


def uncorrected(batch):
    """V-trace with every ratio taken as 1."""
    return pg.estimators.vtrace(batch.replace(behaviour_log_prob=batch.log_prob))


figure, axes = panels(len(CASES))
for ax, (env, steps, lag, settings) in zip(axes, CASES):
    algorithm, grid = pg.preset("impala", env, lag=lag, **settings), {"estimator": ["vtrace", uncorrected]}
    results = pg.sweep(algorithm, env, steps=steps, seeds=16, grid=grid, eval_episodes=32, log_points=10)
    final = pg.stats.final(results)
    wins = pg.stats.probability_of_improvement(*(final.isel(estimator=i, drop=True) for i in (0, 1)))
    print(f"{env}: medians {final.median('seed').values.round(2)}, V-trace wins with probability", end=" ")
    print(f"{wins.estimate:.2f} ({wins.low:.2f} to {wins.high:.2f})")
    pg.plots.curves(results, statistic="median", ax=ax)
    ax.set_xlabel(f"steps of {env}, lag {lag}")
save(figure, "impala-lag")
