"""A verdict is on the code as it is now, and the same code compiles once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments.bsuite import DiscountingChain

import pg_jax as pg
from pg_jax.estimators import reward_to_go

MDP = pg.exact.random_mdp(1, num_states=3, num_actions=2, num_terminal=1, horizon=3)
PARAMS = np.random.default_rng(0).normal(size=(3, 2))
NOW = {"scale": 1.0}


@pytest.fixture(autouse=True)
def unedited():
    NOW["scale"] = 1.0


def body(later, row):
    total = NOW["scale"] * row[0] + row[1] * later
    return total, total


@jax.jit
def scaled(x):
    return NOW["scale"] * x


def by_scan(b):
    return (
        b.step_weight
        * jax.lax.scan(body, 0 * b.reward[0], (b.reward, b.discount * b.continues), reverse=True)[1]
    )


@pg.gradient_estimator
def own_gradient(batch, policy, params):
    return scaled(pg.estimate(reward_to_go, batch, policy, params))


@pytest.mark.parametrize("estimator", [by_scan, lambda b: scaled(reward_to_go(b)), own_gradient])
def test_an_edit_behind_a_scan_or_a_jit_changes_the_verdict(estimator):
    assert pg.verify(estimator, MDP)
    NOW["scale"] = 2.0
    assert pg.verify(estimator, MDP).scale == pytest.approx(2)


@pytest.mark.parametrize("keywords", [{}, {"method": "sampling", "episodes": 4000}])
def test_an_edited_policy_accuses_no_one(keywords):
    def policy(params, obs):
        return pg.Categorical(scaled(obs @ params))

    pg.verify("dice", MDP, policy, PARAMS, **keywords)
    NOW["scale"] = 3.0
    for name in ("dice", "reward_to_go"):
        report = pg.verify(name, MDP, policy, PARAMS, gamma=0.9, **keywords)
        assert report.verdict != "biased"
        np.testing.assert_allclose(
            report.gradient, 3 * pg.exact.gradient(MDP, pg.table_policy, 3 * PARAMS, gamma=0.9)
        )


def test_an_edited_critic_is_seen():
    def critic(obs):
        return scaled(jnp.sum(obs))

    def tail_gradient():
        return pg.verify("td", MDP, None, PARAMS, gamma=0.9, critic=critic, time_limit="bootstrap").gradient

    tail_gradient()
    NOW["scale"] = 5.0
    np.testing.assert_allclose(
        tail_gradient(), pg.exact.gradient(MDP, pg.table_policy, PARAMS, gamma=0.9, tail=[5] * 3)
    )


def test_the_same_call_again_compiles_nothing(caplog):
    def compiles():
        caplog.clear()
        with jax.log_compiles():
            pg.compare([by_scan], MDP, batch_size=1)
        return caplog.text.count("Compiling")

    NOW["scale"] = 7.0
    assert compiles() > 0 and compiles() == 0


def test_an_edited_environment_is_tabulated_anew():
    class Paying(DiscountingChain):
        bonus = 1.0

        def step_env(self, key, state, action, params):
            obs, state, reward, *rest = super().step_env(key, state, action, params)
            return obs, state, jax.jit(self.pay)(reward), *rest

        def pay(self, reward):
            return self.bonus * reward

    env = Paying()
    before = pg.tabulate(env).mean_reward
    env.bonus = 4.0
    assert before.any() and np.array_equal(pg.tabulate(env).mean_reward, 4 * before)
