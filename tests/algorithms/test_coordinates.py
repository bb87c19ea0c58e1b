"""Default policies suit their action bounds, and only parameters are trained."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnax.environments import spaces

import pg_jax as pg
from pg_jax._util.trees import flatten
from tests.probe_envs import Scripted

BOUNDS = np.array(
    [(300, 500), (-1e-3, 1e-3), (0, 1), (-1e5, 1e5), (-9, -7), (40, np.inf), (-np.inf, -3), (-1, 1), (-2, 2)]
    + [(-np.inf, np.inf), (-3e38, 3e38), (7, 7)],
    np.float32,
)


def bandit(low, high, reward):
    actions = spaces.Box(low, high, np.shape(low) or (1,))
    return Scripted(1, lambda state, action: reward(action), ends=lambda state: True, actions=actions)


@pytest.mark.parametrize(
    "settings",
    [{"hidden": (16,)}, {"hidden": (), "state_dependent_std": True}, {"hidden": (12,), "squash": "tanh"}],
    ids=str,
)
def test_a_default_policy_starts_inside_any_bounds_and_stays_finite(settings):
    env, algorithm = pg.make_env(bandit(*BOUNDS.T, lambda action: action[2])), pg.a2c(**settings)

    @jax.jit
    def first_actions(key):
        state = algorithm.init(key, env)
        actions = jax.vmap(lambda key: algorithm.act(state.agent, env, jnp.ones(1), key))
        return actions(jax.random.split(key, 2000)), algorithm.step(state, env)[0].agent.params

    actions, params = first_actions(jax.random.key(0))
    actions, (low, high) = np.float64(actions), np.float64(BOUNDS.T)
    assert np.isfinite(flatten(params)).all()
    assert ((low < actions) & (actions < high)).mean(axis=0)[:-1].min() > 0.65
    assert (actions[:, -1] == 7).all()
    share = actions.std(axis=0)[:5] / (high - low)[:5]
    assert share.min() > 0.2 and share.max() < 0.35
    np.testing.assert_allclose(actions.std(axis=0)[[5, 6, 9, 10]], 1, atol=0.07)


@pytest.mark.parametrize("recipe", [pg.ppo, pg.trpo])
def test_the_units_of_actions_do_not_change_what_is_learned(recipe):
    low, high = np.array([[300, -0.001], [500, 0.001]], np.float32)
    best = low + 0.6 * (high - low)
    env = bandit(low, high, lambda action: -jnp.sum(((action - best) / (high - low)) ** 2))
    run = pg.train(recipe(hidden=(8,), num_steps=16), env, steps=30_000)
    np.testing.assert_allclose((run.act([0.0]) - low) / (high - low), 0.6, atol=0.02)


class Fixed(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, obs):
        order = self.variable("constants", "order", lambda: jnp.array([2**24 + 1, 0]))
        gain = self.variable("constants", "gain", lambda: jnp.float32(3))
        x = nn.BatchNorm(use_running_average=True)(gain.value * obs + order.value[0] % 2)
        return nn.Dense(self.outputs)(x)


@pytest.mark.parametrize("recipe", [pg.a2c, pg.trpo, pg.q_learning])
def test_only_the_params_collection_is_trained(recipe):
    critic = {} if recipe is pg.q_learning else {"critic": Fixed(1)}
    algorithm = recipe(policy=Fixed(2), optimizer=optax.adamw(0.1, weight_decay=0.5), num_steps=2, **critic)
    env = pg.make_env(Scripted(3, lambda state, action: action))

    @jax.jit
    def one_update(key):
        state = algorithm.init(key, env)
        return state, algorithm.step(state, env)[0]

    states = one_update(jax.random.key(0))
    networks = [[s.agent.params for s in states]] + [[s.memory.critic.params for s in states] for _ in critic]
    for before, after in networks:
        assert not np.array_equal(flatten(before.pop("params")), flatten(after.pop("params")))
        assert sorted(after) == ["batch_stats", "constants"]
        np.testing.assert_array_equal(flatten(before), flatten(after))
