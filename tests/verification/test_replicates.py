"""Sampling: its bound, its verdicts, and environments with no exact gradient."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pg_jax as pg
from pg_jax.estimators import reward_to_go
from pg_jax.verification.methods.bounds import LOOKS, Tally

MDP = pg.exact.random_mdp(1, num_states=3, num_actions=2, num_terminal=1, horizon=3)
SAMPLED = {"method": "sampling", "batch_size": 2}


def lottery(chance):
    """One arm pays 0.1, and the other pays 1 / chance with that chance."""
    return pg.TabularMDP.from_outcomes(
        np.zeros((1, 2, 2), int),
        [[[1, 0], [1 - chance, chance]]],
        [[[0.1, 0], [0, 1 / chance]]],
        [1],
        horizon=1,
    )


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 100), st.integers(1, 39), st.sampled_from([0.0, 1e8]))
def test_streamed_moments_do_not_depend_on_the_chunks(seed, cut, offset):
    vectors, tally = np.random.default_rng(seed).normal(size=(40, 3)) + offset, Tally()
    tally.add(vectors[:cut])
    tally.add(vectors[cut:])
    np.testing.assert_allclose(tally.mean, vectors.mean(axis=0), rtol=1e-12, atol=1e-14)
    assert tally.variance == pytest.approx(vectors.var(axis=0, ddof=1).sum(), rel=1e-10)


@pytest.mark.parametrize("mixing", [np.ones((1, 1)), np.array([[1.0, -1.0, 0.0]]), np.eye(20)])
def test_the_ball_holds_its_level_whatever_the_rank(mixing):
    rng, misses = np.random.default_rng(0), 0
    for _ in range(1000):
        tally = Tally()
        tally.add(rng.normal(size=(200, len(mixing))) @ mixing)
        misses += np.linalg.norm(tally.mean) > tally.radius(0.2)
    assert misses <= 1000 * 0.2 / LOOKS


def test_sampling_agrees_with_enumeration():
    sampled, listed = pg.verify("gae", MDP, episodes=100_000, **SAMPLED), pg.verify("gae", MDP, batch_size=2)
    for one, other in zip(
        sampled.cases + sampled.other_cases, listed.cases + listed.other_cases, strict=True
    ):
        assert abs(one.relative_bias - other.relative_bias) <= one.detectable_bias < 0.5
    assert sampled.variance == pytest.approx(listed.variance, rel=0.05)
    assert sampled.verdict == "biased"
    assert pg.verify("gae", MDP, critic="exact", **SAMPLED).verdict == "unbiased"


def test_batches_are_the_replicates():
    report = pg.verify("batch_mean", MDP, critic="zero", **SAMPLED)
    assert (report.verdict, report.mistakes) == ("biased", ("own sample in the baseline",))
    assert pg.verify("leave_one_out", MDP, critic="zero", **SAMPLED).verdict == "unbiased"


def test_too_few_episodes_are_inconclusive_and_say_what_could_be_seen():
    report = pg.verify("undiscounted_steps", MDP, gamma=0.98, episodes="5e2", **SAMPLED)
    assert report.verdict == "inconclusive" and not report
    assert report.detectable_bias > report.tolerance == 0.05
    assert "smallest bias that it could have seen" in " ".join(str(report).split())


@pytest.mark.parametrize("name", ["reward_to_go", "q_value"])
def test_an_unseen_reward_accuses_no_one(name):
    for chance, seed in [(1e-3, 0), (1e-3, 1), (1e-3, 2), (1e-7, 0)]:
        mdp = lottery(chance) if seed == 0 else mdp
        assert pg.verify(name, mdp, critic="exact", episodes=1000, seed=seed, **SAMPLED).verdict != "biased"


def test_an_unseen_reward_clears_no_one():
    clipped = pg.verify(
        lambda batch: reward_to_go(batch).clip(max=1), lottery(1e-7), episodes=20_000, **SAMPLED
    )
    assert clipped.verdict == "inconclusive"


def test_a_bias_where_the_estimate_never_varies_is_seen():
    @pg.gradient_estimator
    def drifts(batch, policy, params):
        return pg.estimate(reward_to_go, batch, policy, params) + 0.01  # along the softmax's null space

    assert pg.verify(drifts, MDP, critic="zero", **SAMPLED).verdict == "biased"


@pytest.mark.slow
def test_thousands_of_parameters_and_no_time_limit():
    arguments = MDP.replace(horizon=None), pg.SoftmaxPolicy(2)
    keywords = {"gamma": 0.5, "critic": "zero", "episodes": 4000, "batch_size": 2}
    report = pg.verify("batch_mean", *arguments, **keywords)
    assert sum(leaf.size for leaf in jax.tree.leaves(report.mean)) > 4000
    assert (report.verdict, report.method) == ("biased", "sampling")


def test_off_policy_episodes_are_sampled_from_the_other_policy():
    keywords = {"off_policy": True, "critic": "zero", **SAMPLED}
    assert pg.verify("importance_sampling", MDP, **keywords).verdict == "unbiased"
    assert pg.verify("reward_to_go", MDP, **keywords).smallest_failing_case.off_policy


@pytest.mark.slow
def test_lqg_has_an_exact_gradient_and_an_exact_critic():
    report = pg.verify("td", pg.LQG(horizon=4), critic="exact", time_limit="bootstrap")
    assert (report.verdict, report.method) == ("unbiased", "sampling")
    assert set(report.gradient) == {"gain", "bias", "log_std"}
    assert {case.verdict for case in report.other_cases if case.critic != "exact"} == {"biased"}


def test_a_finite_gymnax_environment_is_tabulated():
    report = pg.verify("baseline", "FrozenLake-misc")
    assert (report.verdict, report.method) == ("unbiased", "recursion")


@pytest.mark.slow
def test_with_no_exact_gradient_the_test_is_paired():
    env = pg.make_env("CartPole-v1", {"max_steps_in_episode": 20})
    report = pg.verify("baseline", env, episodes=20_000)
    assert report.verdict != "biased" and report.gradient is None
    assert "no exact gradient" in str(report)
    fitted = next(case for case in report.cases if case.critic == "fitted")
    assert fitted.variance < fitted.evidence.reference_variance / 2
    assert fitted.rerun(lambda batch: -reward_to_go(batch)).verdict == "biased"
    with pytest.raises(pg.InputError, match="no exact critic"):
        pg.verify("td", env, critic="exact")
