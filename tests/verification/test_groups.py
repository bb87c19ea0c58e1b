"""Groups, and the known answers for the estimators of language-model training."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pg_jax as pg
from pg_jax import estimators
from pg_jax.batch import take_columns
from pg_jax.objectives import best_of, entropy_regularized, kl_regularized
from tests import episodes as oracle

# One logit, and a reward of 1 with a chance of 1/4.
COIN = pg.TabularMDP(np.eye(2)[[[1, 1], [1, 1]]], [[0, 1], [0, 0]], [1, 0], terminal=[False, True], horizon=1)
LOGIT, N = np.array(math.log(1 / 3)), 8
# Two starts, whose episodes differ in length.
PROMPTS = pg.TabularMDP.from_outcomes(
    [[[3], [2]], [[3], [3]], [[3], [3]], [[3], [3]]],
    np.ones((4, 2, 1)),
    [[0.5, 0.0], [1.0, -2.0], [3.0, 0.25], [0, 0]],
    initial=[0.7, 0.3, 0, 0],
    terminal=[False, False, False, True],
    horizon=2,
)
TABLE = np.random.default_rng(0).normal(size=(4, 2))


def one_logit(logit, obs):
    return jnp.stack([0 * logit, logit])


def over_successes(batch):
    return batch.group_size * batch.reward / jnp.maximum(batch.reward.sum(), 1)


@pytest.mark.parametrize(
    ("estimator", "mean", "optimizes"),
    [
        (estimators.leave_one_out, 0.1875, None),
        (estimators.batch_mean, 0.1640625, None),
        (estimators.group_normalized, 0.379896673, "2 arcsin(sqrt p)"),
        (over_successes, 0.674915314, "the sum of pass@k / k up to k = 8"),
        (pg.configure(estimators.best_of_k, k=4, baseline="none"), 0.31640625, "which is pass@4"),
        (pg.configure(estimators.best_of_k, k=4, baseline="leave_one_out"), 0.31640625, "which is pass@4"),
        (pg.configure(estimators.best_of_k, k=4), 0.31640625, "which is pass@4"),
    ],
)
def test_the_known_means_on_a_coin_and_what_they_optimise(estimator, mean, optimizes):
    report = pg.verify(estimator, COIN, one_logit, LOGIT, gamma=1, group_size=N, critic="zero")
    assert report.method == "enumeration"
    assert report.mean == pytest.approx(mean, abs=1e-9)
    assert report.gradient == pytest.approx(0.1875, abs=1e-15)
    assert report.optimizes is None if optimizes is None else optimizes in report.optimizes


def test_pass_at_k_is_unbiased_for_its_own_objective():
    report = pg.verify(pg.configure(estimators.best_of_k, k=4), COIN, one_logit, LOGIT, objective=best_of(4))
    assert report and report.gradient == pytest.approx(0.31640625, abs=1e-15)
    assert "for best_of(4)" in str(report) and report.to_dict()["group_size"] == 8


def kl_terms(mdp, params, reference):
    """The gradients that the five forms could have, at gamma = 1."""
    anchor = np.array([oracle.log_softmax(row) for row in reference])
    frozen = oracle.every_episode(mdp, lambda states: params[states[-1]])

    def of_episodes(point):
        episodes = oracle.every_episode(mdp, lambda states: point[states[-1]])
        return sum(e.probability * np.sum(e.log_probs - anchor[e.states[:-1], e.actions]) for e in episodes)

    def of_states(point, reverse):
        own = np.array([oracle.log_softmax(row) for row in point])
        first, second = (anchor, own) if reverse else (own, anchor)
        each = np.sum(np.exp(first) * (first - second), axis=1)
        return sum(e.probability * each[list(e.states[:-1])].sum() for e in frozen)

    forms = {"whole": of_episodes, "zero": lambda point: 0j}
    forms |= {name: functools.partial(of_states, reverse=name == "reverse") for name in ("frozen", "reverse")}
    return {name: oracle.complex_step(form, params) for name, form in forms.items()}


@pytest.mark.parametrize(
    ("form", "term", "optimizes"),
    [
        ("k1_in_reward", "whole", None),
        ("k1_in_loss", "zero", "the return"),
        (
            "k2_in_loss",
            "frozen",
            "the return less 0.5 times each state's KL(policy, reference), with the visits frozen",
        ),
        (
            "k3_in_loss",
            "reverse",
            "the return less 0.5 times each state's KL(reference, policy), the other way round, "
            "with the visits frozen",
        ),
        ("k3_in_reward", None, None),
    ],
)
def test_the_five_kl_forms(form, term, optimizes):
    mdp = pg.exact.random_mdp(1, num_states=3, num_actions=2, num_outcomes=2, num_terminal=1, horizon=3)
    params, reference = np.random.default_rng(1).normal(size=(2, 3, 2))
    asked = {
        "gamma": 1,
        "objective": kl_regularized(0.5),
        "reference": reference,
        "critic": "zero",
        "batch_size": 1,
    }
    report = pg.verify(
        pg.configure(estimators.CATALOGUE[form], beta=0.5), mdp, pg.table_policy, params, **asked
    )
    of_kl = (pg.exact.gradient(mdp, pg.table_policy, params, gamma=1) - report.mean) / 0.5
    distances = {name: np.abs(of_kl - each).max() for name, each in kl_terms(mdp, params, reference).items()}
    assert [name for name in distances if distances[name] < 1e-12] == ([term] if term else [])
    assert (report.verdict, report.optimizes) == ("unbiased" if term == "whole" else "biased", optimizes)

    @pg.loss_estimator
    def plain(batch):
        return -jnp.sum(pg.returns(batch) * batch.log_prob) / batch.reward.shape[1]

    as_loss = pg.verify(pg.with_kl(plain, form, beta=0.5), mdp, pg.table_policy, params, behind=(), **asked)
    np.testing.assert_allclose(as_loss.mean, report.mean, atol=1e-13)


def test_an_entropy_bonus_in_the_loss_leaves_out_later_steps():
    @pg.loss_estimator
    def with_bonus(batch):
        gain = pg.returns(batch) * batch.log_prob + 0.2 * batch.distribution.entropy()
        return -jnp.sum(batch.step_weight * gain) / gain.shape[1]

    def in_reward(batch):
        return estimators.gae(
            batch.replace(reward=batch.reward - 0.2 * batch.valid * batch.log_prob), lam=0.5
        )

    asked = {"gamma": 0.9, "objective": entropy_regularized(0.2), "critic": "exact"}
    assert pg.verify(in_reward, PROMPTS, pg.table_policy, TABLE, **asked)
    assert pg.verify(in_reward, PROMPTS, pg.table_policy, TABLE, num_steps=3, **asked)
    report = pg.verify(with_bonus, PROMPTS, pg.table_policy, TABLE, **asked)
    assert report.optimizes == "the return plus 0.2 times each state's entropy, with the visits frozen"


def moments_by_hand(advantages, groups, size):
    """The mean and variance of an estimate on PROMPTS, over every order of every group."""
    episodes = oracle.every_episode(PROMPTS, lambda states: TABLE[states[-1]])
    scores = []
    for episode in episodes:
        scores.append(np.zeros_like(TABLE))
        for state, action in zip(episode.states, episode.actions):
            scores[-1][state] += np.eye(2)[action] - np.exp(oracle.log_softmax(TABLE[state]))
    one_group = [
        (chance * np.prod([episodes[i].probability / chance for i in drawn]), drawn)
        for start, chance in enumerate(PROMPTS.initial[:2])
        for drawn in itertools.product(
            [i for i, e in enumerate(episodes) if e.states[0] == start], repeat=size
        )
    ]
    mean, square = 0, 0
    for batch in itertools.product(one_group, repeat=groups):
        chance, members = np.prod([each for each, _ in batch]), [i for _, drawn in batch for i in drawn]
        weights = advantages(np.reshape([episodes[i].paid(1) for i in members], (groups, size))).ravel()
        estimate = sum(w * scores[i] for w, i in zip(weights, members)) / len(members)
        mean, square = mean + chance * estimate, square + chance * np.sum(estimate**2)
    return mean, square - np.sum(mean**2)


def across_groups(xp, paid):
    return (paid - paid.mean(axis=1, keepdims=True)) / (paid.std() + 0.1)


def against_the_first(xp, paid):
    return xp.tanh(paid - paid[:, :1])


@pytest.mark.parametrize(
    ("advantages", "groups", "size"),
    [(across_groups, 2, 3), (against_the_first, 2, 2), (across_groups, 1, 5)],
)
def test_listed_groups_against_plain_loops_and_against_drawn_ones(advantages, groups, size):
    def estimator(batch):
        return batch.valid * advantages(jnp, batch.reward.sum(0).reshape(-1, batch.group_size)).ravel()

    asked = {"gamma": 1, "batch_size": groups * size, "group_size": size}
    report = pg.verify(estimator, PROMPTS, pg.table_policy, TABLE, critic="zero", **asked)
    mean, variance = moments_by_hand(functools.partial(advantages, np), groups, size)
    assert report.method == "enumeration" and report.variance == pytest.approx(variance, rel=1e-11)
    np.testing.assert_allclose(report.mean, mean, atol=1e-13)

    drawn = pg.sample_batch(
        PROMPTS, pg.table_policy, TABLE, num_envs=20_000 * groups * size, group_size=size, gamma=1
    )
    places = jnp.arange(drawn.reward.shape[1]).reshape(20_000, -1)
    one = jax.jit(
        jax.vmap(lambda at: pg.estimate(estimator, take_columns(drawn, at), pg.table_policy, TABLE))
    )
    estimates = np.asarray(one(places), float)
    assert np.all(np.abs(estimates.mean(0) - mean) <= 5 * estimates.std(0) / math.sqrt(20_000) + 1e-7)


def test_a_group_shares_its_start_and_nothing_else():
    policy = pg.SoftmaxPolicy(2, ())
    params = policy.init(jax.random.key(0), jnp.zeros(4))
    batch = pg.sample_batch("CartPole-v1", policy, params, num_envs=12, group_size=4)
    first = np.asarray(batch.obs[0]).reshape(3, 4, -1)
    assert (first == first[:, :1]).all() and len(np.unique(first[:, 0], axis=0)) == 3
    assert len(np.unique(np.asarray(batch.action).T, axis=0)) == 12 and batch.group_size == 4
    assert pg.sample_batch("CartPole-v1", policy, params, num_envs=12).group_size == 12


def centred(batch):
    return batch.valid * (batch.reward.sum(0) - batch.reward.sum(0).mean())


@pytest.mark.parametrize(
    "estimator",
    [
        *(
            estimators.leave_one_out,
            estimators.batch_mean,
            estimators.group_normalized,
            estimators.optimal_baseline,
        ),
        *(estimators.best_of_k, estimators.token_ratio, estimators.sequence_ratio),
        pg.per_group(centred),
        pg.per_group(pg.from_numpy(centred)),
        pg.per_group(pg.normalized(pg.configure(estimators.gae, lam=0.5))),
        pg.per_group(estimators.trajectory_control),
        pg.per_group(pg.loss_estimator(lambda batch: jnp.mean(centred(batch) * batch.log_prob))),
    ],
)
def test_an_estimate_in_groups_is_the_mean_of_the_groups_own(estimator):
    batch = pg.sample_batch(
        PROMPTS, pg.table_policy, TABLE, num_envs=12, group_size=4, critic=lambda obs: obs @ TABLE
    )
    parts = [take_columns(batch, at).replace(grouped_by=None) for at in np.arange(12).reshape(3, 4)]
    wanted = np.mean([pg.estimate(estimator, part, pg.table_policy, TABLE) for part in parts], axis=0)
    assert np.abs(wanted).max() > 1e-3
    np.testing.assert_allclose(pg.estimate(estimator, batch, pg.table_policy, TABLE), wanted, atol=1e-6)


def test_grpo_in_the_battery_is_exact_at_16_and_points_the_wrong_way():
    report = pg.verify(
        pg.configure(estimators.group_normalized, outcome=True), group_size=16, up_to_scale=True
    )
    assert {(case.method, case.group_size) for case in report.cases} == {("enumeration", 16)}
    assert {case.batch_size for case in report.cases} == {16, 32}
    assert report.verdict == "biased" and "arcsin" in report.optimizes
    unequal = [case for case in report.cases if case.name == "an easy and a hard start"]
    assert min(case.angle for case in unequal) > 0.5


@pytest.mark.slow
def test_mixing_groups_is_caught_in_the_battery():
    def by_the_batchs_spread(batch):
        alone = pg.per_group(lambda group: jnp.zeros_like(group.reward) + group.reward.sum(0).std())(batch)
        return estimators.leave_one_out(batch) * (alone.mean() + 1) / (alone + 1)

    report = pg.verify(by_the_batchs_spread, group_size=8)
    assert report.verdict == "biased" and "a batch is one group" in report.conditions


@pytest.mark.slow
def test_a_pass_at_k_that_takes_rewards_for_successes_gets_that_condition():
    def binary_only(batch):
        return estimators.best_of_k(batch.replace(reward=1.0 * (batch.reward > 0)), k=3)

    report = pg.verify(binary_only, objective=best_of(3), group_size=8)
    assert report.verdict == "biased" and report.conditions == ("every return is 0 or 1",)


def test_compare_in_groups_against_an_objective():
    labelled = {
        "rloo": "leave_one_out",
        "max": estimators.best_of_k,
        "noisy": pg.configure(estimators.best_of_k, baseline="none"),
    }
    table = pg.compare(labelled, PROMPTS, pg.table_policy, TABLE, gamma=1, group_size=8, objective=best_of(2))
    assert table["max"].relative_bias < 1e-12 < 0.1 < table["rloo"].relative_bias
    assert table["max"].variance < table["noisy"].variance
    assert "in groups of 8" in str(table) and table.to_dict()["objective"] == "best_of(2)"


def test_sampled_groups_and_penalties():
    task, asked = pg.TokenTask(), {"gamma": 1, "critic": "zero", "group_size": 4, "tolerance": 0.1}
    with_kl = pg.with_kl("leave_one_out", beta=0.3)
    assert pg.verify(with_kl, task, objective=kl_regularized(0.3), **asked).verdict == "unbiased"
    report = pg.verify(with_kl, task, objective=kl_regularized(0.1), **asked)
    assert (report.verdict, report.method) == ("biased", "sampling")


@pytest.mark.slow
def test_a_penalty_where_there_is_no_table():
    asked = {"objective": kl_regularized(1.0), "critic": "zero", "episodes": 20_000}
    assert pg.verify(pg.configure(estimators.k1_in_reward, beta=1.0), pg.LQG(), **asked).verdict == "unbiased"
    assert pg.verify(pg.configure(estimators.k1_in_reward, beta=0.0), pg.LQG(), **asked).verdict == "biased"


def test_a_reference_that_is_the_policy_is_pointed_out():
    report = pg.verify(
        "k3_in_loss", PROMPTS, pg.table_policy, TABLE, objective=kl_regularized(0.1), reference=TABLE
    )
    assert any("reference is the policy itself" in note for note in report.notes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pg.verify("baseline", batch_size=12, group_size=8), "group_size=8 does not divide"),
        (lambda: pg.compare(["baseline"], COIN, batch_size=12, group_size=8), "does not divide"),
        (lambda: pg.reinforce(num_envs=12, group_size=8), "does not divide"),
        (lambda: pg.sample_batch(COIN, one_logit, LOGIT, num_envs=3, group_size=2), "does not divide"),
        (lambda: pg.ppo(group_size=4), "group_size needs whole episodes"),
        (lambda: pg.verify("baseline", group_size=4, num_steps=4), "group_size needs whole episodes"),
        (lambda: pg.verify("baseline", group_size=4, objective=best_of(5)), "k is above the group size"),
        (
            lambda: pg.verify(pg.configure(estimators.best_of_k, k=5), COIN, group_size=4),
            "k is above the group size",
        ),
        (lambda: pg.grpo(objective=best_of(9)), "k is above the group size"),
        (lambda: pg.a2c(objective=best_of(2)), "function of whole episodes"),
        (lambda: pg.a2c(pg.configure(estimators.leave_one_out, outcome=True)), "needs whole episodes"),
        (lambda: pg.verify("baseline", "CartPole-v1", objective=best_of(2)), "TabularMDP"),
        (lambda: pg.verify("leave_one_out", COIN, group_size=1), "groups of at least 2"),
        (lambda: pg.verify("baseline", reference=TABLE), "pass an mdp"),
        (
            lambda: pg.verify("baseline", PROMPTS, objective=kl_regularized(0.1), reference=TABLE - [0, 1e4]),
            "no chance",
        ),
        (lambda: pg.grpo(reference={"table": np.array([0, -np.inf])}), "no chance"),
        (lambda: pg.grpo(objective=kl_regularized(0.1), normalize_rewards=True), "normalize_rewards"),
        (lambda: pg.with_kl("k1_in_reward"), "has one of that name"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(pg.InputError, match=message):
        call()


@pytest.mark.parametrize(
    ("form", "words"), [("k3_in_loss", "the other way round"), ("k2_in_loss", "reference), with")]
)
def test_a_small_kl_term_beside_grpo_is_told_by_name(form, words):
    def grpo(batch):
        paid = batch.reward.sum(0)
        return batch.valid * (paid - paid.mean()) / (paid.std(ddof=1) + 1e-4)

    task = pg.TokenTask([(0,), (1,)], [(), (1, 0)], vocabulary=2, max_length=2)
    found = pg.verify(
        pg.with_kl(grpo, form, beta=0.001), task, gamma=1, group_size=4, critic="zero"
    ).optimizes
    assert "arcsin" in found and "less 0.001 times each state's KL" in found and words in found


def test_best_of_is_checked_in_groups_unless_sizes_are_given():
    assert pg.compare("best_of_k", PROMPTS, objective=best_of(2))["best_of_k"].relative_bias < 1e-12
    report = pg.verify("best_of_k", PROMPTS, objective=best_of(2), batch_size=2)
    assert report.verdict == "biased" and any("group_size" in note for note in report.notes)
