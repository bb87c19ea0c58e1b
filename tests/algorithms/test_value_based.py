import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pg_jax as pg
from pg_jax._xla.compiling import jit
from tests.probe_envs import Scripted

CLOCK = pg.make_env(Scripted(1000, lambda state, action: 1.0))


def test_the_target_network_keeps_its_period():
    algorithm = pg.dqn(hidden=(), num_envs=10, num_steps=1, updates=1, warmup=0, target_period=501)

    def step(state, _):
        after, _ = algorithm.step(state, CLOCK)
        old, new = (s.memory.target_params["params"]["Linear_0"]["bias"] for s in (state, after))
        return after, jnp.any(old != new)

    _, synced = jit(lambda: jax.lax.scan(step, algorithm.init(jax.random.key(0), CLOCK), length=501))()
    np.testing.assert_array_equal(np.flatnonzero(synced) + 1, -(-501 * np.arange(1, 11) // 10))


def test_the_buffer_keeps_the_latest_steps_and_nothing_is_learned_before_warmup():
    algorithm = pg.dqn(hidden=(), num_envs=1, num_steps=2, buffer_size=6, warmup=6)
    first = algorithm.init(jax.random.key(0), CLOCK)
    last, metrics = jit(
        lambda: jax.lax.scan(lambda state, _: algorithm.step(state, CLOCK), first, length=5)
    )()
    stored = last.memory.stored
    np.testing.assert_array_equal(np.sort(stored.obs.ravel()), np.arange(4, 10))
    np.testing.assert_array_equal(stored.next_obs, stored.obs + 1)
    np.testing.assert_array_equal(metrics["td_loss"].count, [0, 0, 1, 1, 1])


@pytest.mark.parametrize(("double_q", "following"), [(True, 10), (False, 20)])
def test_double_q_picks_with_one_network_and_values_with_the_other(double_q, following):
    network = pg.Network(lambda q, obs: q, lambda key, obs: jnp.array([1.0, 0.0]))
    settings = {"updates": 1, "warmup": 0, "epsilon": 0, "exploration": 0, "max_grad_norm": None}
    algorithm = pg.dqn(policy=network, optimizer=optax.sgd(1.0), gamma=0.5, double_q=double_q, **settings)
    state = algorithm.init(jax.random.key(0), CLOCK)
    state = state.replace(memory=state.memory._replace(target_params=jnp.array([10.0, 20.0])))
    state, _ = jit(lambda state: algorithm.step(state, CLOCK))(state)
    np.testing.assert_array_equal(state.agent.params, [1 + 0.5 * following, 0])


@pytest.mark.parametrize("epsilon", [1.0, 1 - 1e-9, 0.0])
def test_the_greedy_action_is_the_best_whatever_epsilon(epsilon):
    table = pg.Network(lambda q_values, obs: q_values, lambda key, obs: jnp.array([0.0, 1.0]))
    algorithm, env = (
        pg.q_learning(epsilon=epsilon, policy=table),
        pg.make_env(Scripted(3, lambda state, a: a)),
    )
    agent = algorithm.init(jax.random.key(0), env).agent
    assert algorithm.act(agent, env, jnp.zeros(1)) == 1
    assert algorithm.actor(agent, env)(jnp.zeros(1)).certain().probs.tolist() == [0, 1]
