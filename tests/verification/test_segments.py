"""The segment target against plain loops and the renewal identity, and listing against drawing."""

import collections

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import pg_jax as pg
from pg_jax.collect.collectors import Episodes, Segments
from pg_jax.collect.listing import Law
from pg_jax.exact import segments
from pg_jax.storage.parts import batch_of
from pg_jax.verification.problems.reading import read_subject


def problem(seed, horizon=3):
    mdp = pg.exact.random_mdp(seed, num_states=3, num_actions=2, num_terminal=1, horizon=horizon)
    rng = np.random.default_rng(seed)
    return mdp, rng.normal(size=(3, 2)), rng.normal(size=3)


def softmax(params):
    return np.exp(params) / np.exp(params).sum(axis=1, keepdims=True)


def by_plain_loops(mdp, params, gamma, rows, values, bootstrap):
    """The mean of `sum gamma^time psi G` over the second `rows` steps of a run, path by path."""
    probs, transition, reward, total = softmax(params), mdp.transition, mdp.reward, np.zeros_like(params)

    def moves(time, state):
        for action, after in zip(*np.nonzero(transition[state])):
            chance = probs[state, action] * transition[state, action, after]
            ended = mdp.terminal[after] or time + 1 == mdp.horizon
            starts = (
                [((0, s), p) for s, p in enumerate(mdp.initial) if p] if ended else [((time + 1, after), 1)]
            )
            for place, share in starts:
                yield (time, state, action, after, ended), place, chance * share

    def walk(place, chance, steps):
        if len(steps) < rows:
            for step, later, share in moves(*place):
                walk(later, chance * share, [*steps, step])
            return
        to_go = None
        for time, state, action, after, ended in reversed(steps):
            if ended or to_go is None:
                to_go = 0 if mdp.terminal[after] or (ended and not bootstrap) else values[after]
            to_go = reward[state, action, after] + gamma * to_go
            total[state] += chance * gamma**time * to_go * (np.eye(2)[action] - probs[state])

    law = {(0, state): chance for state, chance in enumerate(mdp.initial) if chance}
    for _ in range(rows):
        law, before = collections.Counter(), law
        for place, chance in before.items():
            for _, later, share in moves(*place):
                law[later] += chance * share
    for place, chance in law.items():
        walk(place, chance, [])
    return total


@settings(derandomize=True, deadline=None, max_examples=12)
@given(
    st.integers(0, 1000),
    st.sampled_from([0.0, 0.7, 1.0]),
    st.sampled_from([1, 3]),
    st.sampled_from([1, 2, 5, None]),
    st.sampled_from(["terminal", "bootstrap"]),
)
def test_the_target_and_enumeration_agree_with_plain_loops(seed, gamma, rows, horizon, time_limit):
    mdp, params, values = problem(seed, horizon)
    keywords = {"gamma": gamma, "num_steps": rows, "critic": values, "time_limit": time_limit}
    report = pg.verify("reward_to_go", mdp, None, params, batch_size=1, **keywords)
    expected = by_plain_loops(mdp, params, gamma, rows, values, time_limit == "bootstrap")
    assert (report.verdict, report.method) == ("unbiased", "enumeration")
    np.testing.assert_allclose(report.gradient, expected, rtol=0, atol=1e-12)
    np.testing.assert_allclose(report.mean, expected, rtol=0, atol=1e-12)


@settings(derandomize=True, deadline=None, max_examples=10)
@given(st.integers(0, 1000), st.sampled_from([0.5, 0.95, 1.0]), st.integers(1, 40), st.integers(1, 9))
def test_from_the_stationary_law_it_is_the_gradient_over_the_mean_length(seed, gamma, rows, horizon):
    mdp, params, _ = problem(seed, horizon)
    probs, visits = softmax(params), [mdp.initial]
    for _ in range(horizon - 1):
        visits.append(np.einsum("s,sa,san->n", visits[-1], probs, mdp.transition) * ~mdp.terminal)
    length = np.sum(visits)
    values = pg.exact.values(mdp, pg.table_policy, params, gamma=gamma, by_time=True)
    laws = segments.row_laws(mdp, probs, Law(np.arange(horizon), np.array(visits) / length), rows)
    by_time = segments.weighted_q(mdp, probs, gamma, laws, values, bootstrap=False)
    weights = np.tensordot(gamma ** np.arange(horizon), by_time, 1)
    target = probs * (weights - np.sum(probs * weights, axis=1, keepdims=True))
    gradient = pg.exact.gradient(mdp, pg.table_policy, params, gamma=gamma)
    np.testing.assert_allclose(target, rows * gradient / length, rtol=0, atol=1e-11)


@pytest.mark.parametrize("time_limit", ["terminal", "bootstrap"])
@pytest.mark.parametrize("collector", [Episodes(1), Episodes(1, 2), Segments(1, 2), Segments(1, 3)], ids=str)
@pytest.mark.usefixtures("optimized")
def test_listed_columns_are_the_batches_of_training_with_their_chances(collector, time_limit):
    mdp, params, values = problem(1, horizon=2 if collector == Segments(1, 3) else 3)
    values, size = np.round(8 * values) / 8, 40_000
    world = read_subject(mdp, None, params).world(
        gamma=0.5, collector=collector, own_critic=values, reference=-params
    )
    chances = world.listing.probability
    listed = world.batch(world.listing.trajectory(np.arange(len(chances))), "own", time_limit)
    assert len(chances) == world.num_columns and chances.sum() == pytest.approx(1, abs=1e-14)

    recipe = (pg.a2c if collector.resets else pg.reinforce)(
        policy=pg.Network(pg.table_policy, lambda *_: params),
        critic=pg.Network(lambda table, obs: obs @ table, lambda *_: values),
        reference=-params,
        num_envs=size,
        gamma=0.5,
        discount_steps=True,
        time_limit=time_limit,
        **({"num_steps": collector.num_steps} if collector.num_steps else {}),
    )
    env, key = pg.make_env(mdp), jax.random.key(0)
    drawn = jax.jit(lambda key: batch_of(recipe, env, recipe.init(key, env)))(key)

    def columns(batch):
        fields = [np.asarray(x, np.float64) for x in jax.tree.leaves(batch.replace(key=None, gamma=None))]
        flat = np.hstack([x.swapaxes(0, 1).reshape(x.shape[1], -1) for x in fields])
        return [row.tobytes() for row in flat.round(3) + 0.0]

    expected, seen = collections.Counter(), collections.Counter(columns(drawn))
    for column, chance in zip(columns(listed), chances):
        expected[column] += chance
    assert set(seen) <= set(expected)
    # Each count is binomial. A correct listing fails this once in a million.
    assert min(stats.binomtest(seen[c], size, p).pvalue for c, p in expected.items()) > 1e-6 / len(expected)


def test_a_td_error_from_the_next_row_prefers_the_worse_action():
    mdp = pg.TabularMDP(np.eye(2)[[[1, 0], [1, 1]]], [[1, 0.6], [0, 0]], [1, 0], terminal=[False, True])

    def next_rows_value(b):
        following = jax.numpy.concatenate([b.value[1:], b.next_value[-1:]])
        return b.step_weight * (b.reward + b.gamma * following - b.value)

    recipe = pg.a2c(next_rows_value, gamma=0.9, num_envs=1, num_steps=8, discount_steps=True)
    report = pg.verify(recipe, mdp, None, np.zeros((2, 2)), critic="exact")
    assert report.verdict == "biased" and "the reset state's value" in report.mistakes
    assert report.gradient[0, 1] > 0 > report.mean[0, 1]


@pytest.mark.slow
def test_segments_are_sampled_where_they_are_too_many_or_not_finite():
    mdp, params, _ = problem(1, horizon=6)
    keywords = {"num_steps": 16, "gamma": 0.8, "critic": "wrong"}
    report = pg.verify("baseline", mdp, None, params, **keywords)
    assert (report.verdict, report.method) == ("unbiased", "sampling")

    def leaks(b):
        return b.step_weight * pg.backward_sum(b.reward + ~b.continues * b.discount * b.next_value, b.gamma)

    assert report.worst.rerun(leaks).mistakes == ("a sum across a reset",)
    by_row = pg.verify(
        lambda b: 0.5 ** np.arange(2)[:, None] * pg.returns(b),
        pg.LQG(horizon=3),
        gamma=0.5,
        num_steps=2,
        critic="exact",
        episodes=4e4,
    )
    assert by_row.mistakes == ("the row taken for the time",)
