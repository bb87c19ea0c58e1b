"""GAE's exact bias, variance and mean squared error over lambda and the critic's error."""

import numpy as np
from figures import panels, save

import pg_jax as pg

GAMMA, BATCH = 0.95, 256
LAMS = np.linspace(0, 1, 41)

mdp = pg.exact.random_mdp(0, num_states=12, num_actions=3, num_outcomes=2, horizon=50)
rng = np.random.default_rng(0)
at = (mdp, pg.table_policy, rng.normal(size=(12, 3)) / 2)
gradient, values = pg.exact.gradient(*at, gamma=GAMMA), pg.exact.values(*at, gamma=GAMMA, by_time=True)
noise, scale = rng.normal(size=12) * values[0].std(), np.sum(gradient**2)

figure, axes = panels(3)
for error in (0, 0.25, 0.5, 1):
    found = [pg.exact.moments(*at, gamma=GAMMA, values=values + error * noise, lam=lam) for lam in LAMS]
    bias = np.array([np.sum((each.mean - gradient) ** 2) for each in found]) / scale
    variance = np.array([each.variance for each in found]) / scale
    total = bias + variance / BATCH
    for ax, curve in zip(axes, (np.sqrt(bias), variance, total)):
        ax.plot(LAMS, curve, label=f"critic error {error:g}")
    axes[2].plot(LAMS[total.argmin()], total.min(), "k.")
    print(
        f"critic error {error:g}: best lam {LAMS[total.argmin()]:.3f}, bias at lam 0 {np.sqrt(bias[0]):.1%}"
    )
for ax, label in zip(
    axes, ("relative bias", "variance / |gradient|²", f"relative squared error, B = {BATCH}")
):
    ax.set(xlabel="lam", ylabel=label)
axes[2].set_yscale("log")
axes[0].legend(frameon=False)
save(figure, "gae-tradeoff")
