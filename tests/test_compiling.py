import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pg_jax as pg
from pg_jax._xla import compiling
from pg_jax._xla.compiling import jit
from pg_jax.algorithms.base import Agent
from pg_jax.storage.policies import TrainedPolicy


def row_sums(x):
    return jnp.sum((x @ jnp.ones((64, 64), x.dtype)) * x, axis=1)


def test_a_product_with_a_constant_matrix_is_right():
    # Small integers, so that float32 is exact. Plain `jax.jit` returns garbage here on jax 0.10 and 0.11.
    x = np.random.default_rng(0).integers(-3, 4, (4096, 64)).astype(np.float32)
    np.testing.assert_array_equal(jit(row_sums)(x), x.sum(axis=1) ** 2)


def test_it_works_inside_other_transformations():
    square = jit(lambda x: x * x)
    assert jax.jit(jax.grad(square))(3.0) == 6.0
    assert jax.jit(lambda: square(2.0))() == 4.0


def flat_policy(params, obs):
    hidden = jnp.tanh(jnp.ravel(obs) @ params)
    return jnp.stack([(hidden @ jnp.full((64, 64), 0.01)).max(), hidden[0]])


def plain_logits(params, obs):
    hidden = np.tanh(obs @ params)
    return np.stack([0.01 * hidden.sum(axis=-1), hidden[..., 0]], axis=-1)


@pytest.mark.parametrize("around", [jax.jit, jax.vmap, lambda f: jax.jit(jax.vmap(f))])
def test_the_guard_survives_a_callers_transformation(around):
    x = np.random.default_rng(0).integers(-3, 4, (2, 4096, 64)).astype(np.float32)
    given = x[0] if around is jax.jit else x
    np.testing.assert_array_equal(around(jit(row_sums))(given), given.sum(axis=-1) ** 2)


def test_a_policy_acts_the_same_under_a_callers_jit():
    rng = np.random.default_rng(0)
    params, obs = (rng.normal(size=shape).astype(np.float32) for shape in ((4, 64), (4096, 4)))
    algorithm = pg.a2c(policy=pg.Network(flat_policy, lambda key, obs: params))
    policy = TrainedPolicy(algorithm, pg.make_env("CartPole-v1"), Agent(params, None))
    logits = plain_logits(params, obs)
    is_clear = np.ptp(logits, axis=1) > 1e-4
    np.testing.assert_array_equal(jax.jit(policy.act)(obs)[is_clear], logits.argmax(axis=1)[is_clear])


def test_the_exact_objective_is_the_same_under_vmap():
    mdp = pg.exact.random_mdp(0, num_states=256, num_actions=2)
    params = np.random.default_rng(0).normal(size=(3, 256, 64))

    def objective(params, policy=flat_policy):
        return pg.exact.objective(mdp, policy, params, gamma=0.9)

    expected = [objective(plain_logits(each, np.eye(256)), pg.table_policy) for each in params]
    with jax.enable_x64():
        np.testing.assert_allclose(jax.vmap(objective)(params), expected, rtol=1e-12)


def test_options_go_only_to_a_cpu():
    assert compiling.for_loop(row_sums, "gpu", one_core=True) == (row_sums, {})


def test_an_option_that_xla_has_dropped_is_left_out_and_the_guard_takes_over(monkeypatch):
    monkeypatch.setattr(compiling, "_UNFUSED", "xla_cpu_dropped")
    monkeypatch.setattr(compiling, "_CPU_OPTIONS", {"xla_cpu_dropped": True})
    x = np.random.default_rng(0).integers(-3, 4, (4096, 64)).astype(np.float32)
    function, options = compiling.for_loop(row_sums, "cpu", one_core=False)
    assert options and "xla_cpu_dropped" not in options
    for program in (jit(row_sums), jax.jit(function, compiler_options=options)):
        np.testing.assert_array_equal(program(x), x.sum(axis=1) ** 2)


def test_an_update_and_an_estimate_are_the_same_under_a_callers_jit():
    params = np.random.default_rng(0).normal(size=(4, 64)).astype(np.float32)
    network = pg.Network(flat_policy, lambda key, obs: jnp.asarray(params))
    algorithm = pg.a2c(
        "reward_to_go", policy=network, critic=None, optimizer="sgd", num_envs=4096, num_steps=2
    )
    env = pg.make_env("CartPole-v1")

    def update():
        return algorithm.step(algorithm.init(jax.random.key(0), env), env)[0].agent.params

    trained = pg.train(algorithm, env, steps=8192).params
    np.testing.assert_allclose(jax.jit(update)() - params, trained - params, atol=1e-6)

    batch = pg.sample_batch(env, network, params, num_envs=4096, num_steps=2)

    def estimate(batch):
        return pg.estimate("importance_sampling", batch, network, params)

    np.testing.assert_allclose(jax.jit(estimate)(batch), estimate(batch), atol=1e-5)


def test_exact_routines_name_the_way_out_where_there_is_no_cpu_back_end(monkeypatch):
    def local_devices(backend=None):
        raise RuntimeError(f"Unknown backend {backend}")

    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(jax, "local_devices", local_devices)
    with pytest.raises(pg.InputError, match="JAX_PLATFORMS=tpu,cpu"):
        pg.exact.gradient(pg.exact.short_corridor(), pg.table_policy, np.zeros((1, 2)), gamma=0.9)
