"""Bootstrap intervals over the last axis of NumPy arrays, for many curves at once.

The mean, median and interquartile mean are all weighted sums of the sorted values. A resample changes only
the weights, which every curve shares, so all resamples of all curves are one matrix product.
"""

import math
from collections.abc import Iterator

import numpy as np

STATISTICS = ("mean", "median", "iqm")

# The most numbers in one temporary array.
_BLOCK = 2**22
# Stands in for infinity, which a weight of zero would turn into NaN.
_HUGE = 1e300
# With fewer values than this, resamples are too alike: those of two values cover the mean half of the time.
_FEW = 8


def interval(values: np.ndarray, statistic: str, confidence: float, resamples: int) -> np.ndarray:
    """(estimate, low, high) as [3, C] from `values` [C, N]. NaN is left out; one value has no interval."""
    ordered = np.sort(np.clip(values.astype(np.float64), -_HUGE, _HUGE), axis=1)
    counts = np.sum(~np.isnan(ordered), axis=1)
    result = np.full((3, len(values)), np.nan)
    for count in np.unique(counts[counts > 0]).tolist():
        (curves,) = np.nonzero(counts == count)
        result[0, curves] = _statistic(ordered[curves, :count], np.ones((1, count), int), statistic)[:, 0]
        if count == 1:
            continue
        for some in np.array_split(curves, math.ceil(len(curves) * resamples / _BLOCK)):
            known = ordered[some, :count]
            again = np.hstack([_statistic(known, drawn, statistic) for drawn in _draws(count, resamples)])
            result[1:, some] = np.quantile(again, _tails(count, confidence), axis=1)
        if count < _FEW:
            result[1:, curves] = _at_least_students(result[:, curves], ordered[curves, :count], confidence)
    return np.where(np.abs(result) > _HUGE * 1e-20, np.copysign(np.inf, result), result)


def improvement(a: np.ndarray, b: np.ndarray, paired: bool, confidence: float, resamples: int) -> np.ndarray:
    """(estimate, low, high) of P(a > b) + P(a = b) / 2 over all pairs from `a` [N] and `b` [M], without NaN.

    If `paired`, entries with one index come from one seed, and are resampled together.
    """
    known_a, known_b = ~np.isnan(a), ~np.isnan(b)
    order = np.argsort(b)[: known_b.sum()]
    below, not_above = (np.searchsorted(b[order], a[known_a], side) for side in ("left", "right"))

    def share(times_a: np.ndarray, times_b: np.ndarray) -> np.ndarray:
        times_a, ranks = times_a[:, known_a], np.cumsum(np.pad(times_b[:, order], [(0, 0), (1, 0)]), axis=1)
        wins = np.sum(times_a * (ranks[:, below] + ranks[:, not_above]), axis=1) / 2
        pairs = times_a.sum(axis=1) * ranks[:, -1]
        return wins[pairs > 0] / pairs[pairs > 0]

    count = min(known_a.sum(), known_b.sum())
    if not count:
        return np.full(3, np.nan)
    (estimate,) = share(np.ones((1, len(a))), np.ones((1, len(b))))
    if count == 1:
        return np.array([estimate, np.nan, np.nan])
    widest = max(len(a), len(b))
    draws = zip(_draws(len(a), resamples, widest), _draws(len(b), resamples, widest, stream=int(not paired)))
    again = np.concatenate([share(*times) for times in draws])
    low, high = np.quantile(again, _tails(count, confidence))
    # No resample holds a kind of run that no seed showed, yet this share of all runs may be of such a kind.
    # They would lose where all others win, and move a tie by half as much.
    unseen = 1 - ((1 - confidence) / 2) ** (1 / count)
    low, high = min(low, 1 - unseen, estimate - unseen / 2), max(high, unseen, estimate + unseen / 2)
    return np.clip([estimate, low, high], 0, 1)


def _statistic(ordered: np.ndarray, times: np.ndarray, statistic: str) -> np.ndarray:
    """[C, R], of the sorted values [C, N] drawn `times` [R, N]. Opposite infinities cancel one for one."""
    weights, is_infinite = _weights(times, statistic).T, np.abs(ordered) == _HUGE
    result = np.where(is_infinite, 0, ordered) @ weights
    if not is_infinite.any():
        return result
    excess = (np.sign(ordered) * is_infinite) @ weights
    return np.where(np.abs(excess) * ordered.shape[1] > 0.5, np.copysign(_HUGE, excess), result)


def _at_least_students(found: np.ndarray, values: np.ndarray, confidence: float) -> np.ndarray:
    """(low, high) of `found` [3, C], widened to Student's interval for `values` [C, N] about the estimate."""
    from scipy import special

    count, (estimate, low, high) = values.shape[1], found
    spread = np.ma.masked_array(values, np.abs(values) == _HUGE).clip(-1e150, 1e150).std(axis=1, ddof=1)
    margin = special.stdtrit(count - 1, (1 + confidence) / 2) * spread.filled(0) / math.sqrt(count)
    return np.stack([np.minimum(low, estimate - margin), np.maximum(high, estimate + margin)])


def _draws(count: int, resamples: int, widest: int = 0, stream: int = 0) -> Iterator[np.ndarray]:
    """How often each of `count` values is drawn in each resample, in blocks [R, count]. Always the same."""
    random, block = np.random.default_rng(stream), max(_BLOCK // max(count, widest), 1)
    for start in range(0, resamples, block):
        rows = min(block, resamples - start)
        drawn = random.integers(count, size=(rows, count)) + count * np.arange(rows)[:, None]
        yield np.bincount(drawn.ravel(), minlength=rows * count).reshape(rows, count)


def _weights(times: np.ndarray, statistic: str) -> np.ndarray:
    """Each sorted value's weight in a trimmed mean, if it is drawn `times` [R, N]."""
    count = times.shape[1]
    cut = {"mean": 0, "iqm": count // 4, "median": (count - 1) // 2}[statistic]
    kept = np.clip(np.cumsum(times, axis=1) - cut, 0, count - 2 * cut)
    return np.diff(kept, axis=1, prepend=0) / (count - 2 * cut)


def _tails(count: int, confidence: float) -> list[float]:
    """Plain percentiles are too narrow for few seeds. These are widened as Student's t widens the normal."""
    from scipy import special

    tail = special.ndtr(math.sqrt(count / (count - 1)) * special.stdtrit(count - 1, (1 - confidence) / 2))
    return [tail, 1 - tail]
