import numpy as np
import pytest
import scipy.stats
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import pg_jax as pg
from pg_jax import stats
from pg_jax.analysis.score_table import final_table

ORACLES = {"mean": np.mean, "median": np.median, "iqm": lambda x: scipy.stats.trim_mean(x, 0.25)}
NUMBERS = st.lists(st.integers(-9, 9), min_size=1, max_size=12)


def results(values, diverged=None, seeds=None):
    values = np.asarray(values, float)
    seeds = list(seeds or range(len(values)))
    flags = ("seed", diverged or [False] * len(values))
    steps = 10 * np.arange(1, values.shape[1] + 1)
    return xr.Dataset(
        {"episode_return": (("seed", "step"), values), "diverged": flags}, {"seed": seeds, "step": steps}
    )


@settings(derandomize=True, deadline=None, max_examples=30)
@given(NUMBERS, NUMBERS)
def test_estimates_agree_with_numpy_and_scipy(a, b):
    for name, oracle in ORACLES.items():
        found = getattr(stats, name)([*a, np.nan])
        assert found["estimate"] == pytest.approx(oracle(a), abs=1e-12)
        assert (found["runs"], found["missing"]) == (len(a) + 1, 1)
        assert np.isnan(found["low"]) == (len(a) == 1)
    wins = scipy.stats.mannwhitneyu(a, b).statistic / (len(a) * len(b))
    assert stats.probability_of_improvement(a, b)["estimate"] == pytest.approx(wins)


def coverage(found, truth):
    return float(((found["low"] <= truth) & (truth <= found["high"])).mean())


@pytest.mark.parametrize("seeds", [2, 3, 5, 10, 64])
@pytest.mark.parametrize("statistic", ORACLES)
def test_intervals_cover_the_truth(statistic, seeds):
    # 2,000 trials give a standard error of 0.005. The bounds allow two points for the bootstrap's own error.
    samples = np.random.default_rng(0).normal(size=(seeds, 2000))
    assert 0.92 < coverage(stats.aggregate(samples, statistic=statistic), 0) < 0.985


def test_intervals_cover_the_truth_when_some_seeds_fail():
    random = np.random.default_rng(1)
    samples = np.where(random.random((32, 2000)) < 0.3, 20, 500) + random.normal(size=(32, 2000))
    assert 0.92 < coverage(stats.mean(samples), 0.3 * 20 + 0.7 * 500) < 0.985


def test_comparisons_cover_the_truth():
    random = np.random.default_rng(2)
    shared, own_a, own_b = random.normal(size=(3, 24, 600))
    a, b = 3 * shared + own_a + 1, 3 * shared + own_b
    difference = stats.paired_difference(a, b)
    assert 0.91 < coverage(difference, 1) < 0.985
    # The pairs' spread is sqrt(2); that of unpaired runs would be sqrt(20).
    assert (difference["high"] - difference["low"]).mean() == pytest.approx(
        2 * 2.07 * (2 / 24) ** 0.5, rel=0.05
    )
    truth = scipy.stats.norm.cdf(1 / 20**0.5)
    assert coverage(stats.probability_of_improvement(a, b), truth) > 0.91
    apart = stats.probability_of_improvement(own_a + 1, own_b[:16])
    assert 0.91 < coverage(apart, scipy.stats.norm.cdf(1 / 2**0.5)) < 0.985


def test_pairs_are_matched_by_seed_number():
    a = results([[1], [20], [300]], seeds=[0, 1, 2])
    b = results([[299], [0], [19]], seeds=[2, 0, 1])
    found = stats.paired_difference(a, b).isel(step=0)
    assert [found[name].item() for name in ("low", "high", "diverged")] == pytest.approx([1, 1, 0])
    a["diverged"][0] = b["diverged"][0] = True
    assert stats.paired_difference(a, b)["diverged"] == 2
    assert stats.probability_of_improvement(a, b)["diverged"] == 2
    with pytest.raises(pg.InputError, match="same seeds"):
        stats.paired_difference(a, b.isel(seed=[0, 1]))
    with pytest.raises(pg.InputError, match="differ in their steps"):
        stats.paired_difference(a, b.assign_coords(step=[11]))


def test_steps_to_a_threshold_keep_runs_that_never_get_there():
    runs = results([[np.nan, 5, 0], [0, 0, 7], [0, 1, np.nan]], [False, False, True])
    steps = stats.steps_to_threshold(runs, 5)
    np.testing.assert_array_equal(steps, [20, 30, np.inf])
    found = stats.median(steps)
    assert [found[name].item() for name in ("estimate", "high", "diverged", "missing")] == [30, np.inf, 1, 0]
    assert stats.mean(steps)["estimate"] == np.inf


def test_the_summary_has_a_row_for_each_point_and_counts_diverged_runs():
    good, bad = results([[0, 1], [0, 3]]), results([[0, 5], [0, np.nan]], [False, True])
    table = stats.summary(xr.concat([good, bad], xr.DataArray(["b", "a"], dims="estimator")))
    assert table.index.tolist() == ["b", "a"]
    assert table[["mean", "runs", "diverged", "missing"]].values.tolist() == [
        [2, 2, 0, 0],
        [-np.inf, 2, 1, 0],
    ]
    assert stats.summary(good.isel(seed=1))["median"].tolist() == [3]
    with pytest.raises(pg.InputError, match="Did you mean 'episode_return'"):
        stats.summary(good, "episode_returns")


def rates(diverged, score=np.nan):
    """At "fast", the first `diverged` of 32 runs are far ahead, and then diverge. The others stay ahead."""
    random, lost = np.random.default_rng(0), np.arange(32) < diverged
    fast = 100 + random.normal(size=(32, 4))
    fast[lost, 2:] = score
    sides = [results(fast, lost.tolist()), results(random.normal(size=(32, 4)))]
    return xr.concat(sides, xr.DataArray(["fast", "stable"], dims="rate"))


@pytest.mark.parametrize("score", [np.nan, 500.0, np.inf])
@pytest.mark.parametrize("diverged", [23, 31, 32])
def test_a_setting_at_which_most_runs_diverge_ranks_last(diverged, score):
    runs = rates(diverged, score)
    fast, stable = runs.sel(rate="fast"), runs.sel(rate="stable")
    table = stats.summary(runs)
    assert (table.loc["fast", ["mean", "median", "iqm", "mean_high"]] == -np.inf).all()
    assert table["missing"].tolist() == [0, 0]
    assert final_table(stats.scores(runs), most=1)[0][1][0] == "stable"
    assert stats.probability_of_improvement(fast, stable)["estimate"][-1] == 1 - diverged / 32
    assert stats.paired_difference(fast, stable)["estimate"][-1] == -np.inf
    assert stats.paired_difference(stable, fast)["estimate"][-1] == np.inf
    assert stats.median(stats.steps_to_threshold(fast, 50))["estimate"] == np.inf


def test_a_few_diverged_runs_take_the_lowest_ranks_from_where_they_diverged():
    fast = rates(3).sel(rate="fast")
    curves = fast["episode_return"].fillna(-1e9).values
    np.testing.assert_allclose(stats.median(fast)["estimate"], np.median(curves, axis=0))
    np.testing.assert_allclose(stats.mean(fast)["estimate"], [*curves.mean(axis=0)[:2], -np.inf, -np.inf])
    assert stats.paired_difference(fast, fast)["estimate"].values.tolist() == [0] * 4
    assert stats.mean(fast.rename(episode_return="td_loss"))["estimate"][-1] == np.inf


def test_a_run_that_acts_on_after_it_diverged_is_last_from_where_its_gradient_was_lost():
    runs = results([[5, 9, 9], [1, 2, 3]], [True, False])
    runs["gradient_norm"] = ("seed", "step"), [[1, np.nan, np.nan], [1, 1, 1]]
    np.testing.assert_array_equal(stats.scores(runs), [[5, -np.inf, -np.inf], [1, 2, 3]])


def test_a_return_that_is_not_a_number_is_a_divergence_though_the_parameters_are_finite():
    runs = results([[9, np.nan], [9, np.inf], [1, np.nan]])
    runs["episode_length"] = ("seed", "step"), [[4, 4], [4, 4], [4, np.nan]]
    np.testing.assert_array_equal(stats.final(runs), [-np.inf, -np.inf, 1])
    assert stats.summary(runs)["diverged"].tolist() == [2]


def test_returns_without_their_flags_are_refused_where_a_run_may_have_diverged():
    healthy = results([[1, np.nan, 2, np.nan, np.nan], [1, 2, 3, 4, 5]])["episode_return"]
    np.testing.assert_array_equal(stats.final(healthy), [2, 5])
    lost = results([[9, np.nan, np.nan, np.nan, np.nan], [1, 2, 3, 4, 5]])["episode_return"]
    for variable in (lost, lost.isel(step=-1)):
        with pytest.raises(pg.InputError, match="Pass the whole results"):
            stats.mean(variable)


def test_a_healthy_run_keeps_its_score_while_no_episode_ends():
    runs = results([[np.nan, 500, np.nan], [10, 20, 30], [np.nan] * 3])
    np.testing.assert_array_equal(stats.final(runs), [500, 30, np.nan])
    np.testing.assert_allclose(stats.mean(runs)["estimate"], [10, 260, 265])
    assert stats.summary(runs)["missing"].tolist() == [1]


@pytest.mark.parametrize("seeds", [2, 3, 5, 10])
def test_the_probability_of_improvement_is_covered_with_few_seeds(seeds):
    random = np.random.default_rng(3)
    a, b = random.normal(size=(2, seeds, 300))
    assert coverage(stats.probability_of_improvement(a + 1.5, b), scipy.stats.norm.cdf(1.5 / 2**0.5)) > 0.92
    all_or_nothing = np.where(random.random(a.shape) < 0.8, 100, -100) + a
    assert coverage(stats.probability_of_improvement(all_or_nothing, b), 0.8) > 0.92


def test_two_seeds_settle_nothing():
    found = stats.probability_of_improvement([3, 4], [1, 2])
    assert found["estimate"] == found["high"] == 1 and found["low"] < 0.2
