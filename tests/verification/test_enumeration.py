"""Enumeration and recursion on the caller's own MDP."""

import functools
import itertools

import flax.linen as nn
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pg_jax as pg
from pg_jax.collect.listing import Listing
from pg_jax.estimators import baseline, gae, reward_to_go

MDP = pg.exact.random_mdp(1, num_states=3, num_actions=2, num_terminal=1, horizon=3)
PARAMS = np.random.default_rng(0).normal(size=(3, 2))
ON_MDP = (MDP, pg.table_policy, PARAMS)


def one_logit(params, obs):
    return pg.Categorical(jax.numpy.array([0.0, 1.0]) * params)


def brute_force(mdp, params, gamma, values):
    """Mean and variance of one episode's `baseline` estimate, by plain loops over dense tables."""
    probs = np.exp(params) / np.exp(params).sum(axis=1, keepdims=True)
    transition, reward, found = mdp.transition, mdp.reward, []

    def walk(state, chance, steps):
        if mdp.terminal[state] or len(steps) == mdp.horizon:
            total = np.zeros_like(params)
            for t, (s, a, _) in enumerate(steps):
                to_go = sum(gamma**k * step[2] for k, step in enumerate(steps[t:]))
                total[s] += gamma**t * (to_go - values[s]) * (np.eye(len(probs[s]))[a] - probs[s])
            found.append((chance, total))
            return
        for a, after in itertools.product(range(mdp.num_actions), range(mdp.num_states)):
            step = (state, a, reward[state, a, after])
            walk(after, chance * probs[state, a] * transition[state, a, after], [*steps, step])

    for state, chance in enumerate(mdp.initial):
        walk(state, chance, [])
    mean = sum(chance * total for chance, total in found)
    return mean, sum(chance * np.sum((total - mean) ** 2) for chance, total in found)


@settings(derandomize=True, deadline=None, max_examples=10)
@given(st.integers(0, 1000), st.sampled_from([0.0, 0.3, 0.99, 1.0]), st.sampled_from([1, 2]))
def test_mean_and_variance_match_plain_loops(seed, gamma, batch_size):
    mdp = pg.exact.random_mdp(seed, num_states=3, num_actions=2, num_terminal=1, horizon=3)
    params, values = np.split(np.random.default_rng(seed).normal(size=9), [6])
    params = params.reshape(3, 2)
    report = pg.verify(
        baseline, mdp, pg.table_policy, params, gamma=gamma, batch_size=batch_size, critic=values
    )
    mean, variance = brute_force(mdp, params, gamma, values)
    assert (report.verdict, report.method) == ("unbiased", "enumeration")
    np.testing.assert_allclose(report.mean, mean, atol=1e-13)
    np.testing.assert_allclose(report.gradient, mean, atol=1e-13)
    assert report.variance == pytest.approx(variance / batch_size, rel=1e-12)


def test_missing_discount_has_the_known_value():
    transition = np.eye(3)[[[1, 1], [2, 2], [2, 2]]]
    mdp = pg.TabularMDP(transition, [[0, 0], [0, 1], [0, 0]], [1, 0, 0], terminal=[False, False, True])
    report = pg.verify("undiscounted_steps", mdp, one_logit, 0.0, gamma=0.5, batch_size=1)
    assert (report.gradient, report.mean) == pytest.approx((0.125, 0.25), abs=1e-15)
    assert (report.scale, report.angle, report.relative_bias) == pytest.approx((2, 0, 1))
    assert report.mistakes == ("missing gamma^t",)


def test_own_sample_in_the_baseline_has_the_known_value():
    bandit = pg.TabularMDP(np.ones((1, 2, 1)), [[0, 1]], [1], horizon=1)
    check = functools.partial(pg.verify, mdp=bandit, policy=one_logit, params=0.0, batch_size=4)
    assert check("leave_one_out").mean == pytest.approx(0.25, abs=1e-15)
    assert check("batch_mean").mean == pytest.approx(0.1875, abs=1e-15)
    assert check("batch_mean").mistakes == ("own sample in the baseline",)


@pytest.mark.parametrize(
    "name",
    [
        "total_return",
        "reward_to_go",
        "baseline",
        "td",
        "gae",
        "vtrace",
        "dice",
        "importance_sampling",
        "undiscounted_steps",
    ],
)
def test_recursion_is_the_function_that_it_stands_for(name):
    listed, recursed = (pg.verify(name, *ON_MDP, gamma=0.8, method=m) for m in ("enumeration", "recursion"))
    for one, other in zip(
        listed.cases + listed.other_cases, recursed.cases + recursed.other_cases, strict=True
    ):
        np.testing.assert_allclose(one.mean, other.mean, atol=1e-13)
        assert one.variance == pytest.approx(other.variance, rel=1e-11)


def test_recursion_goes_by_identity_and_settings():
    @functools.wraps(reward_to_go)
    def impostor(batch):
        return 2 * reward_to_go(batch)

    endless = MDP.replace(horizon=None)
    assert pg.verify(functools.partial(gae, lam=1), endless).method == "recursion"
    for unknown in (impostor, pg.normalized(gae), pg.configure(pg.estimators.vtrace, rho_clip=0.5)):
        with pytest.raises(pg.InputError, match="no recursion"):
            pg.verify(unknown, endless, method="recursion")


def test_too_large_an_enumeration_is_refused_before_anything_is_listed(monkeypatch):
    monkeypatch.delattr(Listing, "__init__")
    for mdp, size in ((MDP.replace(horizon=10**9), 1), (MDP.replace(horizon=None), 1), (MDP, 10**6)):
        with pytest.raises(pg.InputError, match="too large to enumerate"):
            pg.verify("td", mdp, method="enumeration", batch_size=size)


def test_critics_of_ones_own_in_every_form():
    exact = {"gamma": 0.9, "by_time": True}
    values, q_values = pg.exact.values(*ON_MDP, **exact), pg.exact.q_values(*ON_MDP, **exact)

    def verdict(name, critic):
        return pg.verify(name, *ON_MDP, gamma=0.9, critic=critic).verdict

    assert verdict("td", values) == verdict("td", values.tolist()) == "unbiased"
    assert verdict("td", values[0]) == "biased"  # V(s) is not the critic of a finite horizon
    assert verdict("advantage", q_values) == verdict("advantage", {"q_values": q_values[:-1]}) == "unbiased"
    assert verdict("advantage", q_values[0]) == verdict("td", lambda obs: obs.sum()) == "biased"


def test_bootstrap_target_pays_the_frozen_tail():
    tail = np.array([2.0, -1.0, 5.0])
    report = pg.verify("reward_to_go", *ON_MDP, gamma=0.9, critic=tail, time_limit="bootstrap")
    assert report.verdict == "unbiased"
    np.testing.assert_allclose(report.mean, pg.exact.gradient(*ON_MDP, gamma=0.9, tail=tail), atol=1e-14)


class ControlVariate(nn.Module):
    @nn.compact
    def __call__(self, obs):
        start_at_zero = functools.partial(nn.Dense, kernel_init=nn.initializers.zeros)
        return {"q_values": start_at_zero(2)(obs), "trust": nn.sigmoid(start_at_zero(1)(obs))[0]}


@pytest.mark.parametrize(("added_back", "verdict"), [(1.0, "unbiased"), (0.0, "biased")])
@pytest.mark.slow
def test_a_learned_control_variate_is_checked_away_from_its_start(added_back, verdict):
    def estimator(batch):
        trust = batch.step_weight * batch.critic["trust"]
        weights = reward_to_go(batch) - trust * batch.q
        return pg.Credit(weights, all_actions=added_back * trust[..., None] * batch.q_values)

    assert pg.verify(estimator, critic=pg.Critic(ControlVariate()), batch_size=3).verdict == verdict


def test_a_zero_gradient():
    flat = pg.TabularMDP(np.ones((1, 2, 1)), [[1, 1]], [1], horizon=2)
    assert pg.verify("reward_to_go", flat).relative_bias < 1e-12
    biased = pg.verify(lambda batch: batch.action + 0.0, flat)
    assert (biased.verdict, biased.scale) == ("biased", None)
    assert "gradient is zero" in str(biased)
    unpaid = pg.TabularMDP(np.ones((1, 2, 1)), [[0, 0]], [1], horizon=2)
    assert pg.verify("reward_to_go", unpaid).verdict == "unbiased"


def test_masked_actions_and_terminal_starts():
    observation = {"x": np.eye(3), "action_mask": np.array([[1.0, 1], [0, 1], [1, 1]])}
    mdp = MDP.replace(observation=observation, initial=[0.5, 0.25, 0.25])
    assert pg.verify("trajectory_control", mdp, pg.SoftmaxPolicy(2, hidden=(4,))).relative_bias < 1e-12


@pytest.mark.parametrize("keywords", [{}, {"method": "sampling", "episodes": 500}])
def test_the_callers_settings_neither_change_nor_matter(keywords):
    def current():
        return jax.config.jax_enable_x64, jax.config.jax_default_matmul_precision

    means = []
    for x64, precision in ((False, "bfloat16"), (True, "highest")):
        with jax.enable_x64(x64), jax.default_matmul_precision(precision):
            means.append(pg.verify("gae", *ON_MDP, critic="wrong", **keywords).mean)
            assert current() == (x64, precision)
    assert means[0].dtype == np.float64
    np.testing.assert_array_equal(*means)
