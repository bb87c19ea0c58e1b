"""IMPALA with and without V-trace's correction, as its actors fall further behind."""

from figures import panels, save

import pg_jax as pg


def uncorrected(batch):
    """V-trace with every ratio taken as 1."""
    return pg.estimators.vtrace(batch.replace(behaviour_log_prob=batch.log_prob))


grid = {"estimator": [pg.estimators.vtrace, uncorrected], "lag": [1, 8, 64]}
results = pg.sweep(
    pg.preset("impala", "CartPole-v1"),
    "CartPole-v1",
    steps=1e6,
    seeds=16,
    grid=grid,
    eval_episodes=16,
    log_points=10,
)
print(pg.stats.summary(results)[["median", "median_low", "median_high"]])
final = pg.stats.final(results.sel(lag=64))
print(pg.stats.probability_of_improvement(final.isel(estimator=0), final.isel(estimator=1)))
figure, (ax,) = panels(1)
pg.plots.sensitivity(results, "lag", statistic="median", ax=ax)
save(figure, "impala-lag")
