import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.wrappers import LogWrapper, StickyActionWrapper
from scipy import stats

import pg_jax as pg
from tests.probe_envs import Scripted, box


def uniform(params, obs):
    return pg.Categorical(jnp.zeros(2))


def first_entry(obs):
    return obs[0]


def pays_one(state, action):
    return 1.0


CLOCK = Scripted(3, pays_one)
# The same clock as a table, whose truncations are known to be three steps apart.
TABLE_CLOCK = pg.TabularMDP(
    np.eye(4)[[[1, 1], [2, 2], [3, 3], [3, 3]]],
    np.ones((4, 2)),
    [1, 0, 0, 0],
    None,
    np.arange(4.0)[:, None],
    3,
)


@pytest.mark.parametrize("env", [CLOCK, LogWrapper(CLOCK), TABLE_CLOCK], ids=["own", "wrapped", "table"])
def test_the_next_value_is_taken_at_the_final_observation(env):
    batch = pg.sample_batch(
        env, uniform, None, num_envs=2, num_steps=8, critic=first_entry, time_limit="bootstrap"
    )
    np.testing.assert_array_equal(batch.obs[:, 0, 0], [0, 1, 2, 0, 1, 2, 0, 1])
    np.testing.assert_array_equal(batch.time, batch.obs[..., 0])
    np.testing.assert_array_equal(batch.next_value[:, 1], [1, 2, 3, 1, 2, 3, 1, 2])
    np.testing.assert_array_equal(batch.truncated, batch.time == 2)


@pytest.mark.parametrize(("time_limit", "last"), [("bootstrap", 3), ("terminal", 0)])
def test_whole_episodes_meet_the_time_limit(time_limit, last):
    batch = pg.sample_batch(
        CLOCK, uniform, None, num_envs=1, critic=first_entry, gamma=0.5, time_limit=time_limit
    )
    np.testing.assert_array_equal(batch.next_value[:, 0], [1, 2, last])
    np.testing.assert_array_equal(batch.step_weight[:, 0], [1, 0.5, 0.25])


def test_padding_is_zero_and_finite():
    env = Scripted(40, pays_one, ends=lambda state: state.time == 1 + 19 * state.coin)
    batch = pg.sample_batch(env, uniform, None, num_envs=32, critic=lambda obs: obs[0] + 1)
    lengths = np.asarray(batch.valid.sum(axis=0))
    assert set(lengths) == {1, 20}
    np.testing.assert_array_equal(batch.valid, np.arange(40)[:, None] < lengths)
    np.testing.assert_array_equal(batch.terminated, np.arange(40)[:, None] == lengths - 1)
    np.testing.assert_array_equal(batch.reward, batch.valid)
    np.testing.assert_array_equal(batch.value, batch.valid * np.arange(1, 41)[:, None])
    np.testing.assert_array_equal(batch.next_value, batch.continues * np.arange(2, 42)[:, None])
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(batch.replace(key=None)))


@pytest.mark.parametrize("kind", [lambda a: a, lambda a: a > 0, lambda a: jnp.float32(a)[None]])
def test_a_reward_stands_in_the_row_of_its_action(kind):
    batch = pg.sample_batch(Scripted(5, lambda state, action: kind(action)), uniform, None, num_steps=12)
    assert batch.reward.dtype == jnp.float32
    assert 0 < batch.reward.mean() < 1
    np.testing.assert_array_equal(batch.reward, batch.action)


def test_every_reset_is_a_fresh_draw():
    env = Scripted(1, pays_one, obs=lambda state: jnp.float32(state.coin)[None])
    starts = pg.sample_batch(env, uniform, None, num_envs=1, num_steps=1000).obs
    assert stats.binomtest(int(starts.sum()), 1000).pvalue > 1e-3
    assert stats.binomtest(int(np.sum(starts[1:] == starts[:-1])), 999).pvalue > 1e-3


def test_the_environment_gets_the_clipped_action_and_the_batch_the_raw_one():
    env = Scripted(50, lambda state, action: action, actions=box())
    batch = pg.sample_batch(env, lambda params, obs: pg.Gaussian(jnp.zeros(1), jnp.zeros(1)), None)
    assert np.abs(batch.action).max() > 2
    np.testing.assert_array_equal(batch.reward, np.clip(batch.action[..., 0], -1, 1))
    np.testing.assert_allclose(batch.log_prob, stats.norm.logpdf(batch.action[..., 0]), rtol=1e-6)
    assert pg.Gaussian(jnp.zeros(1), 0.0).log_prob(jnp.array([3.0])) == pytest.approx(-5.4189, abs=5e-5)


def test_a_wrapper_is_not_skipped():
    always_sticks = StickyActionWrapper(Scripted(5, lambda state, action: action), 1.0)
    batch = pg.sample_batch(always_sticks, uniform, None)
    assert batch.action.any()
    assert not batch.reward.any()


def test_no_gradient_leaks_through_rewards():
    def reward(mean):
        policy = lambda mean, obs: pg.Gaussian(mean, jnp.zeros(1))  # noqa: E731
        return pg.sample_batch("Pendulum-v1", policy, mean, num_steps=2).reward.sum()

    assert jax.grad(reward)(jnp.ones(1)) == 0


def test_a_limit_that_is_the_tasks_end_is_a_termination():
    batch = pg.sample_batch("BernoulliBandit-misc", uniform, None, num_envs=1, time_limit="bootstrap")
    assert batch.terminated[-1].all()


def test_a_linen_module_with_list_fields_that_returns_logits_drops_in():
    class Own(nn.Module):
        widths: list

        @nn.compact
        def __call__(self, obs):
            return nn.Dense(self.widths[0])(obs)

    params = Own([2]).init(jax.random.key(0), jnp.zeros(1))
    assert pg.sample_batch(CLOCK, Own([2]), params).distribution.logits.shape == (3, 8, 2)


@pytest.mark.parametrize(
    ("env", "policy", "message"),
    [
        ("Acrobot-v1", uniform, r"logits of shape \(3,\)"),
        ("Pendulum-v1", uniform, "needs a Gaussian"),
        (CLOCK, lambda params, obs: (obs, obs), "A policy must return"),
        (Scripted(3, lambda state, action: jnp.ones(2)), uniform, "one number is needed"),
        (pg.exact.short_corridor(), uniform, "need a time limit"),
    ],
)
def test_misfits_are_named(env, policy, message):
    with pytest.raises(pg.InputError, match=message):
        pg.sample_batch(env, policy, None)


def test_integer_observations_can_index_a_table():
    mdp = TABLE_CLOCK.replace(observation=np.arange(4))
    batch = pg.sample_batch(mdp, lambda table, obs: table[obs], np.array([[0, -np.inf], [-np.inf, 0]] * 2))
    np.testing.assert_array_equal(batch.action[:, 0], [0, 1, 0])
