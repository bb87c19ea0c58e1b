"""How little an action-dependent baseline adds on LQG, after Tucker et al. (2018).

Every baseline here is exact, so these are the most that a learned one could gain.
"""

import jax
import jax.numpy as jnp
import numpy as np
from figures import panels, save

import pg_jax as pg

GAMMA, HORIZONS = 0.99, [5, 10, 20, 50, 100]


def action_dependent(values):
    """G_t - Q(s_t, a_t), plus the gradient of E_pi Q(s_t, .), which is closed-form for a quadratic Q."""

    @pg.gradient_estimator
    def estimator(batch, policy, params):
        def one_step(params, obs, action, time, to_go):
            def q(action):
                return values.q_value(obs, action, time)

            gaussian = policy(params, obs)
            spread = jnp.diag(jax.hessian(q)(action)) @ jnp.exp(2 * gaussian.log_std) / 2
            return gaussian.log_prob(action) * (to_go - q(action)) + q(gaussian.mean) + spread

        def objective(params):
            steps = (batch.obs, batch.action, batch.time, pg.returns(batch))
            terms = jax.vmap(jax.vmap(lambda *step: one_step(params, *step)))(*steps)
            return jnp.sum(batch.step_weight * terms) / terms.shape[1]

        return jax.grad(objective)(params)

    return estimator


def variances(horizon):
    lqg = pg.LQG(noise_std=0.3, horizon=horizon)
    params = lqg.init_params()
    rivals = {
        "no baseline": "reward_to_go",
        "V(s)": "baseline",
        "Q(s, a)": action_dependent(lqg.values(lqg.policy, params, gamma=GAMMA)),
    }
    table = pg.compare(rivals, lqg, lqg.policy, params, gamma=GAMMA, batch_size=1, episodes=100_000)
    assert all(row.bias_interval is None or row.bias_interval[0] == 0 for row in table), table
    return {row.estimator: row.variance for row in table}


found = [variances(horizon) for horizon in HORIZONS]
figure, (ax,) = panels(1)
for label in found[0]:
    ax.loglog(HORIZONS, [each[label] for each in found], "o-", label=label, markersize=3)
for horizon, each in zip(HORIZONS, found):
    plain, state, action = np.array(list(each.values()))
    print(f"horizon {horizon}: V removes {1 - state / plain:.0%}; Q a further {(state - action) / plain:.1%}")
ax.set(xlabel="horizon", ylabel="variance of one episode's estimate")
ax.legend(frameon=False)
save(figure, "action-baseline-lqg")
