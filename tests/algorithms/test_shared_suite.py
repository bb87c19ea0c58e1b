"""What every algorithm must do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pg_jax as pg
from pg_jax._xla.compiling import jit
from pg_jax.algorithms.base import Algorithm
from pg_jax.algorithms.recipes import RECIPES

GAMMA = 0.5
SMALL = {"hidden": (), "gamma": GAMMA, "learning_rate": 0.05, "anneal": True, "num_envs": 16}
OWN = {
    "reinforce": {"time_limit": "bootstrap"},
    "grpo": {"estimator": "baseline", "time_limit": "bootstrap", "group_size": 2},
    "a2c": {"num_steps": 4},
    "ppo": {"num_steps": 8, "epochs": 2, "minibatches": 2},
    "trpo": {"num_steps": 8, "epochs": 2, "minibatches": 2, "damping": 1e-3},
    "impala": {"num_steps": 4, "entropy_bonus": 1e-4},
    "dqn": {"num_steps": 2, "updates": 1, "warmup": 64, "buffer_size": 2048, "target_period": 128},
    "q_learning": {"num_steps": 2},
}


def probes():
    """Five probes side by side, of which an episode draws one. The known optimal values of their states.

    0: ends, paying 1. 1: ends, paying -1, so values must depend on the observation. 2: leads to 0, so the
    discount matters. 3, 4: only one action pays, and not the same one. 5: pays 1 for ever, and is always
    cut by the time limit, so its value needs bootstrapping there.
    """
    following = np.array([6, 6, 0, 6, 6, 5, 6])
    reward = np.array([[1, 1], [-1, -1], [0, 0], [1, 0], [0, 1], [1, 1], [0, 0]])
    transition = np.repeat(np.eye(7)[following][:, None], 2, axis=1)
    mdp = pg.TabularMDP(transition, reward, [1 / 6] * 6 + [0], terminal=np.arange(7) == 6, horizon=3)
    return mdp, np.array([1, -1, GAMMA, 1, 1, 1 / (1 - GAMMA)])


PROBES, VALUES = probes()


def small(name, **settings):
    return RECIPES[name](**SMALL | OWN[name] | settings)


@pytest.mark.parametrize("name", RECIPES)
def test_it_learns_the_known_values_and_actions_in_one_trace(name, monkeypatch):
    traces, step = [], type(small(name)).step
    monkeypatch.setattr(type(small(name)), "step", lambda *args: traces.append(1) or step(*args))
    runs = [
        pg.train(small(name, learning_rate=rate), PROBES, steps=60_000, seed=seed, log_points=2)
        for seed, rate in [(0, 0.05), (1, 0.04)]
    ]
    assert len(traces) == 1
    states = np.eye(7, dtype=np.float32)[:6]
    for run in runs:
        np.testing.assert_array_equal(run.act(states[3:5]), [0, 1])
        if name in ("dqn", "q_learning"):
            values = pg.MLP(2, ()).apply
            learned = [values(run.params, state).max() for state in states]
        else:
            learned = [pg.MLP(1, ()).apply(run.state.memory.critic.params, state)[0] for state in states]
        # A tenth of the smallest fault that these probes are for: a value off by GAMMA.
        np.testing.assert_allclose(learned, VALUES, atol=GAMMA / 10)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.slow
def test_every_float_setting_works_under_vmap_and_matters(name):
    base = small(name, max_grad_norm=0.05, **({"lag": 1} if name == "impala" else {}))
    floats = {key: value for key, value in base.settings().items() if isinstance(value, float)}
    assert len(floats) == len(jax.tree.leaves(base))
    # A discrete policy has no spread, and IMPALA's critic is fitted to V-trace's target.
    floats.pop("log_std", None)
    changed = [base.with_settings({key: value / 10 or 0.3}) for key, value in floats.items()]
    stacked = jax.tree.map(lambda *leaves: np.array(leaves, np.float32), base, base, *changed)
    env = pg.make_env(PROBES)

    def learn(algorithm: Algorithm):
        state = algorithm.init(jax.random.key(0), env)
        state, _ = jax.lax.scan(lambda s, p: algorithm.step(s, env, p), state, jnp.linspace(0, 0.3, 8))
        learned = state.agent.params, getattr(state.memory, "critic", None)
        return jnp.concatenate([jnp.ravel(x) for x in jax.tree.leaves(learned) if x.ndim])

    first, same, *others = np.asarray(jit(jax.vmap(learn))(stacked))
    np.testing.assert_allclose(first, same, atol=1e-5)
    assert np.isfinite(others).all()
    assert [key for key, other in zip(floats, others) if np.array_equal(other, first)] == []


MDP = pg.exact.random_mdp(3, num_states=5, num_actions=3, num_terminal=1)


@pytest.mark.parametrize("name", ["reinforce", "a2c", "ppo", "trpo", "impala"])
def test_policy_gradients_near_the_exact_optimum(name):
    mdp, algorithm = MDP.replace(horizon=40), small(name, gamma=0.8)
    run = pg.train(algorithm, mdp, steps=200_000, log_points=1)
    policy = algorithm.policy_function(run.env)
    best = MDP.initial @ pg.exact.optimal_values(MDP, gamma=0.8)
    uniform = pg.exact.objective(MDP, pg.table_policy, np.zeros((5, 3)), gamma=0.8)
    reached = pg.exact.objective(MDP, policy, run.params, gamma=0.8)
    assert (reached - uniform) / (best - uniform) > 0.95
