"""Variance against horizon, from `total_return` down to `trajectory_control`, with an exact critic."""

import numpy as np
from figures import panels, save

import pg_jax as pg

HORIZONS = [2, 4, 8, 16, 32, 64]
NAMES = ["total_return", "reward_to_go", "baseline", "state_action_control", "trajectory_control"]

# Dynamics that are nearly deterministic, so that most of the noise is the policy's own and can be removed.
rng = np.random.default_rng(0)
transition = 0.95 * np.eye(6)[rng.integers(6, size=(6, 3))] + 0.05 / 6
mdp = pg.TabularMDP(transition, rng.uniform(0, 1, (6, 3)), np.eye(6)[0])
params = rng.normal(size=(6, 3)) / 2

tables = [
    pg.compare(
        NAMES, mdp.replace(horizon=horizon), pg.table_policy, params, gamma=1, batch_size=1, episodes=20_000
    )
    for horizon in HORIZONS
]
figure, (ax,) = panels(1)
for name in NAMES:
    ax.loglog(HORIZONS, [table[name].variance for table in tables], "o-", label=name, markersize=3)
    print(f"{name}: {tables[-1][name].variance:.4g} by {tables[-1][name].method}")
ax.set(xlabel="horizon", ylabel="variance of one episode's estimate")
ax.minorticks_off()
ax.set_xticks(HORIZONS, map(str, HORIZONS))
ax.legend(frameon=False, fontsize=8)
save(figure, "variance-by-horizon")
