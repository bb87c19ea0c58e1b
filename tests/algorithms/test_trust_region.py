import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pg_jax as pg
from pg_jax._xla.compiling import jit
from tests.probe_envs import Scripted

ONE_LOGIT = pg.Network(lambda logit, obs: jnp.array([0, logit]), lambda key, obs: jnp.float32(0))
BANDIT = pg.make_env(Scripted(1, lambda state, action: action, ends=lambda state: True))


def one_update(algorithm, env=BANDIT):
    state, metrics = algorithm.step(algorithm.init(jax.random.key(0), env), env)
    return state.agent.params, metrics["rejected"].total


def scaled(batch, *, by=1.0):
    return by * batch.reward


def test_the_step_has_the_length_of_the_kl_limit_and_a_rejected_one_harms_no_other():
    base = pg.trpo(scaled, policy=ONE_LOGIT, critic=None, damping=0, max_kl=0.01, backtracks=1, num_steps=4)
    changes = [{}, {"estimator.by": 0}, {"estimator.by": jnp.float32(jnp.nan)}]
    stacked = jax.tree.map(lambda *x: jnp.array(x), *[base.with_settings(change) for change in changes])
    logits, rejected = jit(jax.vmap(one_update))(stacked)
    assert logits[0] == pytest.approx(0.28284, abs=5e-6)
    np.testing.assert_array_equal(logits[1:], 0)
    np.testing.assert_array_equal(rejected, [0, 1, 1])


def test_a_failed_line_search_leaves_the_parameters_as_they_were():
    # The logit is a cubic of the parameter, so the full step goes far past the KL limit.
    steep = pg.Network(lambda x, obs: jnp.array([0, x + 100 * x**3]), lambda key, obs: jnp.float32(0))
    base = pg.trpo(scaled, policy=steep, critic=None, damping=0, num_steps=4)
    assert jit(one_update)(base.with_settings({"backtracks": 1})) == (0, 1)
    moved, rejected = jit(one_update)(base)
    assert not rejected
    assert np.log(np.cosh((moved + 100 * moved**3) / 2)) <= 0.01


def test_the_direction_is_the_exact_natural_gradient():
    # Every episode is one segment, so the batch visits states as the discounted occupancy has it.
    mdp, gamma, start = pg.exact.random_mdp(2, num_states=4, horizon=4), 0.6, np.float32([[1, 0, -1]] * 4)
    policy = pg.Network(pg.table_policy, lambda key, obs: jnp.asarray(start))
    shape = {"num_envs": 200_000, "num_steps": 4, "time_limit": "terminal", "critic": None}
    algorithm = pg.trpo("reward_to_go", policy=policy, gamma=gamma, discount_steps=True, damping=0, **shape)
    moved = jit(one_update)(algorithm.with_settings({"cg_steps": 20}), pg.make_env(mdp))[0] - start

    def cosine(exact):
        return np.vdot(moved, exact) / np.linalg.norm(moved) / np.linalg.norm(exact)

    # The rarest of the 12 pairs has about 5,000 samples: errors near 3%, and 1 - cosine near 0.001.
    assert cosine(pg.exact.natural_gradient(mdp, pg.table_policy, start, gamma=gamma)) > 0.995
    assert cosine(pg.exact.gradient(mdp, pg.table_policy, start, gamma=gamma)) < 0.95


def test_steps_are_accepted_inside_a_vmapped_loop():
    env, algorithm = pg.make_env("CartPole-v1"), pg.trpo()

    def rejected(key):
        _, metrics = jax.lax.scan(lambda s, _: algorithm.step(s, env), algorithm.init(key, env), length=2)
        return metrics["rejected"].total

    # Plain `jax.jit`, as users who bring their own loop have it.
    assert not jax.jit(jax.vmap(rejected))(jax.random.split(jax.random.key(0), 2)).any()
