"""`pg.grpo` on token tasks: RLOO's final return, and where training for pass@1 and for pass@4 ends.

All returns are exact, from probes.
"""

import numpy as np
from figures import panels, save

import pg_jax as pg

SEEDS, K = 16, 4
RLOO = pg.configure(pg.estimators.leave_one_out, outcome=True)

task = pg.TokenTask()
best = task.initial @ pg.exact.optimal_values(task, gamma=1)
grid = {"policy": {"MLP": None, "TokenPolicy": pg.TokenPolicy()}}
results = pg.sweep(
    pg.grpo(RLOO), task, steps=60_000, seeds=SEEDS, grid=grid, log_points=1, probes=pg.Probe(RLOO)
)
for name in grid["policy"]:
    share = results.exact_return.sel(policy=name).isel(step=-1).values / best
    print(f"{name}: median {np.median(share):.3f} of the best; {np.sum(share >= 0.95)} runs reach 0.95")

# One prompt, whose wanted answer is "1" seven times in ten, and otherwise "2".
ambiguous = pg.TokenTask([(0,), (0,)], [(1,), (2,)], weights=[7, 3], max_length=2)
grid = {"estimator": {"for pass@1 (RLOO)": RLOO, f"for pass@{K}": pg.configure(pg.estimators.best_of_k, k=K)}}
probe = pg.Probe(RLOO, episodes=64, objective=pg.objectives.best_of(K))
results = pg.sweep(pg.grpo(), ambiguous, steps=20_000, seeds=SEEDS, grid=grid, log_points=25, probes=probe)

# The best chance p of the answer "1" is 1 for pass@1, and solves 0.7 (1 - p)^3 = 0.3 p^3 for pass@4.
odds = (7 / 3) ** (1 / (K - 1))
figure, axes = panels(2)
for ax, metric, k in zip(axes, ("exact_return", "exact_objective"), (1, K)):
    pg.plots.curves(results, metric, ax=ax)
    ax.set_ylabel(f"exact pass@{k}")
    for p in (1, odds / (1 + odds)):
        ax.axhline(1 - 0.7 * (1 - p) ** k - 0.3 * p**k, color="k", linestyle="--", linewidth=0.8)
    print(f"pass@{k}:", results[metric].isel(step=-1).median("seed").to_pandas().round(3).to_dict())
save(figure, "pass-at-k")
