"""Another policy acts: in `verify`, `compare` and `estimate`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pg_jax as pg
from pg_jax.estimators import importance_sampling

MDP = pg.exact.random_mdp(1, num_states=3, num_actions=2, num_terminal=1, horizon=3)
BANDIT = pg.TabularMDP(np.ones((1, 2, 1)), [[0, 1]], [1], horizon=1)
EVEN, SHY = np.zeros((1, 2)), np.log([[0.99, 0.01]])


def test_behaviour_picks_the_policy_that_acts():
    report = pg.verify("reward_to_go", BANDIT, None, EVEN, behaviour=SHY.tolist())
    np.testing.assert_allclose(report.mean, [[-0.005, 0.005]])
    np.testing.assert_allclose(report.gradient, [[-0.25, 0.25]])
    assert report.ratio_range == pytest.approx((0.5 / 0.99, 50))
    table = pg.compare(
        ["reward_to_go", "importance_sampling"], BANDIT, None, EVEN, behaviour=SHY, batch_size=1
    )
    assert [row.relative_bias for row in table] == pytest.approx([0.98, 0])
    assert table["importance_sampling"].variance == pytest.approx(0.01 * 50**2 / 2 - 1 / 8)


def test_on_ones_own_mdp_a_distant_policy_acts_too():
    def capped(b):
        return importance_sampling(
            b.replace(log_prob=jnp.minimum(b.log_prob, b.behaviour_log_prob + np.log(20)))
        )

    assert pg.verify(capped, MDP, off_policy=True).verdict == "biased"
    assert pg.verify("importance_sampling", MDP, off_policy=True, num_steps=2).verdict == "unbiased"


def test_estimate_works_at_the_parameters_that_it_is_given():
    batch = pg.sample_batch(BANDIT, pg.table_policy, SHY, num_envs=1000)
    share = float(batch.reward.mean())
    estimate = pg.estimate("importance_sampling", batch, pg.table_policy, EVEN)
    assert share > 0
    np.testing.assert_allclose(estimate, share * 50 * np.array([[-0.5, 0.5]]), rtol=1e-5)


def test_sample_batch_takes_a_key_under_jit_and_vmap():
    def rewards(key, gamma):
        return pg.returns(
            pg.sample_batch(
                "Catch-bsuite", pg.table_policy, jnp.zeros((50, 3)), key=key, gamma=gamma, num_steps=12
            )
        )

    keys = jax.random.split(jax.random.key(0), 2)
    together = jax.jit(jax.vmap(rewards, (0, None)))(keys, 0.5)
    np.testing.assert_array_equal(together[1], rewards(keys[1], 0.5))
    assert not np.array_equal(*together)
    for bad in ({"key": 3}, {"key": keys[0], "seed": 1}):
        with pytest.raises(pg.InputError, match="key"):
            pg.sample_batch(BANDIT, pg.table_policy, EVEN, **bad)


class Greedy(pg.Categorical):
    def noise(self, key, shape):
        return jnp.zeros(shape + self.logits.shape)


class Narrow(pg.Gaussian):
    def noise(self, key, shape):
        return super().noise(key, shape) / 2


class OwnSample(pg.Categorical):
    def sample(self, key):
        return self.mode()


def test_a_distribution_that_draws_its_own_way_is_honoured_or_refused():
    batch = pg.sample_batch(BANDIT, lambda params, obs: Greedy(params[0]), -SHY, num_envs=1000)
    assert (batch.action == 1).all()
    for mdp, policy in (
        (BANDIT, lambda p, obs: Greedy(p[0])),
        (pg.LQG(), lambda p, obs: Narrow(p[0, :1] * obs[0], 0.0)),
    ):
        with pytest.raises(pg.InputError, match="overrides `noise`"):
            pg.verify("reward_to_go", mdp, policy, EVEN)
    policy = pg.Network(lambda params, obs: OwnSample(params[0]), lambda *_: EVEN)
    with pytest.raises(pg.InputError, match="overrides `sample`"):
        pg.verify("reward_to_go", BANDIT, policy)
    with pytest.raises(pg.InputError, match="overrides `sample`"):
        pg.train(pg.reinforce(policy=policy), BANDIT, steps=8)
