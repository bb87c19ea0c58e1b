"""A case, after Nota and Thomas (2020), where dropping gamma^t finds the worst policy by either measure.

Two choices in a row look alike. Action 1 at the first pays 3 a step later; action 0 at the second pays 2 at
once. Both rewards come at t = 1, so action 1 is best, discounted or not. Without gamma^t the first choice
sees 3 gamma and the second sees 2, so for gamma < 2/3 the policy goes the other way.
"""

import numpy as np
from figures import panels, save

import pg_jax as pg

GAMMA, RATE, UPDATES, EPISODES = 0.5, 0.3, 200, 8

mdp = pg.TabularMDP(
    transition=np.eye(4)[[[1, 2], [3, 3], [3, 3], [3, 3]]],
    reward=[[0, 0], [2, 0], [5, 3], [0, 0]],
    initial=[1, 0, 0, 0],
    terminal=[False, False, False, True],
    observation=np.ones((4, 1)),
    horizon=2,
)
algorithm = pg.reinforce(
    policy=pg.TablePolicy(2), gamma=GAMMA, optimizer="sgd", learning_rate=RATE, num_envs=EPISODES
)
grid = {"estimator": ["reward_to_go", "undiscounted_steps"]}
results = pg.sweep(algorithm, mdp, steps=2 * EPISODES * UPDATES, seeds=256, grid=grid)

figure, (ax,) = panels(1)
pg.plots.curves(results, ax=ax)
for discount_steps in (True, False):
    settings = {"learning_rate": RATE, "updates": UPDATES, "discount_steps": discount_steps}
    ascent = pg.exact.ascend(mdp, pg.table_policy, np.zeros((1, 2)), gamma=GAMMA, **settings)
    ax.plot(2 * EPISODES * np.arange(UPDATES + 1), ascent.objective / GAMMA, "k--", linewidth=0.8)
print(pg.stats.summary(results)[["mean", "mean_low", "mean_high"]])
save(figure, "dropping-gamma")
