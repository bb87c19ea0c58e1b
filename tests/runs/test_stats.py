import numpy as np
import pytest
import scipy.stats
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import pg_jax as pg
from pg_jax import stats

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
    a = results([[1], [20], [300]], [True, False, False], seeds=[0, 1, 2])
    b = results([[299], [0], [19]], [True, False, False], seeds=[2, 0, 1])
    found = stats.paired_difference(a, b).isel(step=0)
    assert [found[name].item() for name in ("low", "high", "diverged")] == pytest.approx([1, 1, 2])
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
    assert table[["mean", "runs", "diverged", "missing"]].values.tolist() == [[2, 2, 0, 0], [5, 2, 1, 1]]
    assert stats.summary(good.isel(seed=1))["median"].tolist() == [3]
    with pytest.raises(pg.InputError, match="Did you mean 'episode_return'"):
        stats.summary(good, "episode_returns")
