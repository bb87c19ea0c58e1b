"""Sutton and Barto's Figures 13.1 and 13.2 at 1,000 seeds: REINFORCE on the short corridor.

Each update is one episode, from P(right) = 0.05. The dashed lines ascend the exact gradient.
"""

import jax
import numpy as np
import optax
from figures import panels, save

import pg_jax as pg

SEEDS, EPISODES, CAP = 1000, 1000, 500
MDP = pg.exact.short_corridor(horizon=CAP)
START = np.log([[0.95, 0.05]]).astype(np.float32)
POLICY = pg.Network(pg.table_policy, lambda key, obs: START)


def exact_returns(estimator, learning_rate, critic=None):
    """The true J of every run's policy before each episode: [SEEDS, EPISODES].

    The book counts episodes, where `pg.sweep` counts steps, so this scans `step` itself.
    """
    settings = {"optimizer": optax.sgd, "learning_rate": learning_rate, "num_envs": 1, "gamma": 1}
    algorithm, env = pg.reinforce(estimator, policy=POLICY, critic=critic, **settings), pg.make_env(MDP)

    def run(key):
        def episode(state, _):
            return algorithm.step(state, env)[0], jax.nn.softmax(state.agent.params)[0, 1]

        return jax.lax.scan(episode, algorithm.init(key, env), length=EPISODES)[1]

    keys = jax.random.split(jax.random.key(0), (SEEDS // 20, 20))
    right = np.concatenate([np.asarray(chunk) for chunk in map(jax.jit(jax.vmap(run)), keys)])
    logits = np.linspace(-12, 12, 481)
    known = [pg.exact.objective(MDP, pg.table_policy, np.array([[0, x]]), gamma=1) for x in logits]
    return np.interp(right, 1 / (1 + np.exp(-logits)), known)


def draw(ax, label, returns):
    collapsed = np.mean(returns[:, -1] < -100)
    low, middle, high = np.percentile(returns, [25, 50, 75], axis=0)
    (line,) = ax.plot(middle, label=label)
    ax.fill_between(range(EPISODES), low, high, alpha=0.2, color=line.get_color(), linewidth=0)
    print(f"{label}: median J {middle[-1]:.2f}, mean {returns[:, -1].mean():.2f}, collapsed {collapsed:.1%}")
    return line.get_color()


figure, (left, right) = panels(2)
runs = {power: exact_returns("reward_to_go", 2.0**power) for power in (-12, -13, -14)}
for power, returns in runs.items():
    colour = draw(left, f"step $2^{{{power}}}$", returns)
    ascent = pg.exact.ascend(MDP, pg.table_policy, START, gamma=1, learning_rate=2.0**power, updates=EPISODES)
    left.plot(ascent.objective, "--", color=colour, linewidth=1)
# The book's critic moves 2^-6 of the way on every step; an episode here has 12 to 80 of them.
draw(right, "baseline, step $2^{-9}$", exact_returns("baseline", 2.0**-9, pg.running_mean(0.25)))
draw(right, "no baseline, step $2^{-13}$", runs[-13])
for ax, title in ((left, "REINFORCE (Figure 13.1)"), (right, "With a baseline (Figure 13.2)")):
    ax.axhline(-6 - 4 * np.sqrt(2), color="0.5", linewidth=0.8)
    ax.set(xlabel="episode", ylabel="exact return: median and quartiles", ylim=(-90, -8), title=title)
    ax.legend(frameon=False, loc="lower right")
save(figure, "short-corridor")
