"""Planted bugs that show only on segments, in large batches or far off-policy, and sound oddities."""

import jax
import jax.numpy as jnp
import pytest

import pg_jax as pg
from pg_jax.batch import next_row
from pg_jax.estimators import importance_sampling, leave_one_out, reward_to_go

ACROSS, RESET_VALUE = "a sum across a reset", "the reset state's value"
NO_BOOTSTRAP, ROW = "no bootstrap at a cut", "the row taken for the time"
EXACT = {"critic": "exact"}


def rows(b):
    return jnp.arange(len(b.reward))[:, None]


def ended(b):
    return b.terminated | b.truncated


def onward(b):
    return b.discount * b.continues


def tail(b):
    return ~b.continues * b.discount * b.next_value


def weighted(returns):
    return lambda b: b.step_weight * returns(b)


def gae_with_the_next_rows_value(b):
    following = jnp.concatenate([b.value[1:], b.next_value[-1:]])
    return b.step_weight * pg.backward_sum(b.reward + b.discount * following - b.value, 0.9 * onward(b))


def ratio(b):
    return jnp.exp(b.log_prob - b.behaviour_log_prob)


def with_step_ratios(change):
    return lambda b: importance_sampling(b.replace(behaviour_log_prob=b.log_prob - jnp.log(change(ratio(b)))))


def with_column_ratio(change):
    return lambda b: reward_to_go(b) * change(jnp.prod(ratio(b), axis=0, where=b.valid))


# name: estimator, keywords, the mistakes that must be named
ON_SEGMENTS = {
    "the sum runs across resets": (
        weighted(lambda b: pg.backward_sum(b.reward + b.truncated * b.discount * b.next_value, b.gamma)),
        {},
        [ACROSS, NO_BOOTSTRAP],
    ),
    "bootstraps at time limits only": (
        weighted(lambda b: pg.backward_sum(b.reward + b.truncated * tail(b), onward(b))),
        {},
        [NO_BOOTSTRAP],
    ),
    "the row for the time": (lambda b: b.gamma ** rows(b) * pg.returns(b), {}, [ROW]),
    "the next row's value": (
        weighted(lambda b: b.reward + b.gamma * next_row(b.value) - b.value),
        EXACT,
        [RESET_VALUE, NO_BOOTSTRAP],
    ),
    "the next row's value after a time limit": (gae_with_the_next_rows_value, EXACT, [RESET_VALUE]),
    "the sum stops at terminations only": (
        weighted(lambda b: pg.backward_sum(b.reward + tail(b), b.discount)),
        {},
        [ACROSS],
    ),
    "the sum stops at time limits only": (
        weighted(lambda b: pg.backward_sum(b.reward + tail(b), b.gamma * ~b.truncated)),
        {},
        [ACROSS],
    ),
    "a discount that is carried down the column": (
        lambda b: jnp.cumprod(jnp.full(b.reward.shape, b.gamma), axis=0) / b.gamma * pg.returns(b),
        {},
        [ROW],
    ),
    "a discount that begins in the first row": (
        lambda b: b.gamma ** jnp.minimum(b.time, rows(b)) * pg.returns(b),
        {},
        [],
    ),
    "nothing after the first ending": (
        lambda b: reward_to_go(b) * (jnp.cumsum(ended(b), 0) == ended(b)),
        {},
        [],
    ),
    "unfinished episodes dropped": (
        lambda b: reward_to_go(b) * (pg.backward_sum(ended(b), b.continues) > 0),
        {},
        [],
    ),
    "episodes with no start dropped": (lambda b: reward_to_go(b) * (b.time <= rows(b)), {}, []),
    "the first row's return everywhere": (lambda b: pg.returns(b)[:1] + 0 * b.reward, {}, []),
    "the tail is not discounted": (
        weighted(lambda b: pg.backward_sum(b.reward + tail(b) / jnp.where(ended(b), 1, b.gamma), onward(b))),
        {},
        [],
    ),
    "this state's value at the cut": (
        lambda b: reward_to_go(
            b.replace(next_value=jnp.where(b.continues | ended(b), b.next_value, b.value))
        ),
        {},
        [NO_BOOTSTRAP],
    ),
    "the last action wraps around": (
        weighted(lambda b: pg.returns(b) - jnp.roll(b.action, 1, axis=0) * (b.time > 0)),
        {},
        [],
    ),
}


def clipped_at(deviations):
    def estimator(b):
        to_go = pg.returns(b)
        middle, reach = to_go.mean(axis=1, keepdims=True), deviations * to_go.std(axis=1, keepdims=True)
        return b.step_weight * jnp.clip(to_go, middle - reach, middle + reach)

    return estimator


def drops_the_worst(b):
    size = b.reward.shape[1]
    return reward_to_go(b) * ((jnp.arange(size) != jnp.argmin(pg.returns(b)[0])) | (size < 4))


def winsorized(b):
    to_go = pg.returns(b)
    cap = jnp.sort(to_go, axis=1)[:, -1 - b.reward.shape[1] // 10]
    return b.step_weight * jnp.minimum(to_go, cap[:, None])


def own_sample_in_groups_of_eight(b):
    size, to_go = b.reward.shape[1], pg.returns(b)
    if size % 8:
        return reward_to_go(b)
    return b.step_weight * (to_go - jnp.repeat(to_go.reshape(len(to_go), -1, 8).mean(axis=2), 8, axis=1))


# name: estimator, the least B at which it is biased
IN_LARGE_BATCHES = {
    "clipped at two deviations": (clipped_at(2), 8),
    "clipped at five deviations": (clipped_at(5), 64),
    "the worst episode dropped": (drops_the_worst, 8),
    "the top tenth winsorized": (winsorized, 16),
    "own sample in groups of eight": (own_sample_in_groups_of_eight, 8),
    "only 32 columns": (lambda b: reward_to_go(b) * (jnp.arange(b.reward.shape[1]) < 32), 64),
    "the sixth column twice": (lambda b: reward_to_go(b) * (1 + (jnp.arange(b.reward.shape[1]) == 5)), 8),
}

FAR_OFF_POLICY = {
    "the column's ratio capped at 2": with_column_ratio(lambda r: jnp.minimum(r, 2)),
    "each step's ratio capped at 5": with_step_ratios(lambda r: jnp.minimum(r, 5)),
    "each step's ratio capped at 50": with_step_ratios(lambda r: jnp.minimum(r, 50)),
    "each step's ratio at least 1/50": with_step_ratios(lambda r: jnp.maximum(r, 1 / 50)),
    "columns past a ratio of 1,000 dropped": with_column_ratio(lambda r: r * (r < 1000)),
}


@pytest.mark.parametrize("name", ON_SEGMENTS)
def test_a_bug_of_segments_is_found_there_alone_and_named(name):
    estimator, keywords, mistakes = ON_SEGMENTS[name]
    report = pg.verify(estimator, **keywords)
    assert report.kinds == {"whole episodes": "unbiased", "segments": "biased"}
    assert (report.verdict, list(report.mistakes)) == ("biased", mistakes)
    assert "@pg.whole_episodes" in str(report)


@pytest.mark.parametrize("name", IN_LARGE_BATCHES)
@pytest.mark.slow
def test_a_bug_of_large_batches_is_found_there_alone(name):
    estimator, least = IN_LARGE_BATCHES[name]
    report = pg.verify(estimator, critic="zero")
    assert min(case.batch_size for case in report.cases if case.verdict == "biased") == least
    assert "B <= 3" in report.conditions


@pytest.mark.parametrize("name", FAR_OFF_POLICY)
@pytest.mark.slow
def test_a_bug_of_large_ratios_is_found_off_policy_alone(name):
    report = pg.verify(FAR_OFF_POLICY[name], off_policy=True, batch_size=2)
    assert {case.off_policy for case in report.cases if case.verdict == "biased"} == {True}
    low, high = report.ratio_range
    assert low < 1 / 50 and high > 50 and f"{low:.3g} to {high:.3g}" in " ".join(str(report).split())


@pytest.mark.parametrize("least", [1e-4, 1e-5])
def test_dropping_unlikely_steps_is_found(least):
    assert (
        pg.verify(lambda b: reward_to_go(b) * (b.log_prob > jnp.log(least)), batch_size=2).verdict == "biased"
    )


def by_scan(b):
    def back(later, row):
        reward, discount, goes_on, next_value = row
        total = reward + discount * jnp.where(goes_on, later, next_value)
        return total, total

    inputs = b.reward, b.discount, b.continues, b.next_value
    return b.step_weight * jax.lax.scan(back, 0 * b.reward[0], inputs, reverse=True)[1]


def by_matrix(b):
    episode = jnp.cumsum(ended(b), axis=0) - ended(b)
    lag = (rows(b).T - rows(b))[:, :, None]
    reaches = (lag >= 0) & (episode[:, None] == episode[None])
    return b.step_weight * jnp.sum(reaches * b.gamma ** jnp.abs(lag) * (b.reward + tail(b))[None], axis=1)


def median_of_others(b):
    size = b.reward.shape[1]
    if size < 2:
        raise ValueError("needs other episodes")
    others = jnp.where(jnp.eye(size, dtype=bool), jnp.inf, pg.returns(b)[:, None, :])
    return b.step_weight * (pg.returns(b) - jnp.sort(others, axis=2)[:, :, (size - 2) // 2])


def mean_of_other_columns(b):
    total = pg.returns(b).sum(axis=0)
    return b.step_weight * (pg.returns(b) - (total.sum() - total) / b.reward.size)


def neighbour(b):
    return b.step_weight * (pg.returns(b) - (b.reward.shape[1] > 1) * jnp.roll(pg.returns(b), 1, axis=1))


SOUND = {
    "a scan by hand": (by_scan, {}),
    "a matrix of discounts": (by_matrix, {}),
    "earlier episodes as a baseline": (
        weighted(lambda b: pg.returns(b) - jnp.cumsum(b.reward, 0) + b.reward),
        {},
    ),
    "the row as a baseline": (weighted(lambda b: pg.returns(b) - b.gamma ** rows(b) - b.value[:1]), {}),
    "a trace that leaks, with an exact critic": (
        weighted(lambda b: pg.backward_sum(b.td_error, 0.9 * b.gamma)),
        EXACT,
    ),
    "the others' median": (median_of_others, {}),
    "every row of the other columns": (mean_of_other_columns, {}),
    "a neighbour as a baseline": (neighbour, {}),
    "the last column counts for all": (lambda b: reward_to_go(b).at[:, :-1].set(0) * b.reward.shape[1], {}),
    "the others' mean in float32": (
        lambda b: leave_one_out(b.replace(reward=b.reward.astype("float32"))).astype("float32"),
        {},
    ),
    "one ratio for the whole column": (with_column_ratio(lambda r: r), {"off_policy": True}),
    "ratios that begin anew at a reset": (with_step_ratios(lambda r: r), {"off_policy": True}),
}


@pytest.mark.parametrize("name", SOUND)
@pytest.mark.slow
def test_a_sound_oddity_is_not_accused(name):
    estimator, keywords = SOUND[name]
    report = pg.verify(estimator, **keywords)
    assert report.kinds == {"whole episodes": "unbiased", "segments": "unbiased"}
    assert (report.method, report.mistakes) == ("enumeration", ())
    assert max(case.batch_size for case in report.cases) >= 8
