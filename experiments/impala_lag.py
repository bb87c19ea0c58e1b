"""IMPALA with and without V-trace's correction, as its actors fall further behind."""

from figures import panels, save

import pg_jax as pg


def uncorrected(batch):
    """V-trace with every ratio taken as 1."""
    return pg.estimators.vtrace(batch.replace(behaviour_log_prob=batch.log_prob))


grid = {"anneal": [False, True], "estimator": [pg.estimators.vtrace, uncorrected], "lag": [4, 32]}
results = pg.sweep(
    pg.impala(), "CartPole-v1", steps=1e6, seeds=16, grid=grid, eval_episodes=16, log_points=20
)
print(pg.stats.summary(results)[["median", "median_low", "median_high"]])
final = pg.stats.final(results.sel(lag=32))
print(pg.stats.probability_of_improvement(*(final.isel(estimator=i, drop=True) for i in (0, 1))).to_pandas())
figure, axes = panels(2)
for ax, anneal, title in zip(axes, (False, True), ("Constant learning rate", "Annealed")):
    pg.plots.curves(results.sel(anneal=anneal), statistic="iqm", ax=ax)
    ax.set_title(title)
save(figure, "impala-lag")
