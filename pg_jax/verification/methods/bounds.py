"""Streamed sums of estimates, and the one joint confidence bound on their mean.

The bound is a ball. For a Gaussian vector z of any dimension and covariance,
`P(‖z‖² > x trace Cov) <= P(chi²_1 > x)` for x above 1.54 (Székely and Bakirov, 2003). So nothing is inverted,
no direction is dropped, and only the trace is needed. A term in 1/n, as in Bernstein's inequality, makes room
for outcomes that are too rare for the Gaussian law to hold, or to have been seen at all.
"""

import math
from statistics import NormalDist

import numpy as np

# A test is looked at up to this many times as it grows, and its level is shared among them.
LOOKS = 4
# No test is called decided on fewer replicates: their variance would be too uncertain.
LEAST_REPLICATES = 64


class Tally:
    """The weighted mean and spread of vectors [P], in memory that does not grow with their number."""

    def __init__(self) -> None:
        self.count = 0
        self.largest = 0.0
        self._weight = self._second = self._fourth = 0.0
        self._centre = np.zeros(0)
        self._total = self._first = np.zeros(1)

    def add(self, vectors: np.ndarray, weights: np.ndarray | None = None) -> None:
        """Takes in `vectors` [N, P], with `weights` [N] or 1."""
        weights = np.ones(len(vectors)) if weights is None else weights
        with np.errstate(all="ignore"):
            if not self.count:
                # The spread is summed about a first guess at the mean, so that a large mean cancels nothing.
                # The mean is not: the first vectors may be huge and hardly count.
                self._centre = weights @ vectors / max(weights.sum(), np.finfo(float).tiny)
            offsets = vectors - self._centre
            squares = np.einsum("np,np->n", offsets, offsets)
            self._total = self._total + np.einsum("n,np->p", weights, vectors)
            self._first = self._first + np.einsum("n,np->p", weights, offsets)
            self._second += float(np.sum(weights * squares))
            self._fourth += float(np.sum(weights * squares**2))
        self._weight += float(weights.sum())
        self.count += len(vectors)
        self.largest = max(self.largest, math.sqrt(squares.max()))

    @property
    def mean(self) -> np.ndarray:
        return self._total / self._weight

    @property
    def spread(self) -> float:
        """The weighted mean of `‖vector - mean‖²`."""
        with np.errstate(all="ignore"):
            return float(np.maximum(self._second / self._weight - norm(self._first / self._weight) ** 2, 0))

    @property
    def variance(self) -> float:
        """The unbiased estimate of the covariance's trace, where the vectors are independent draws."""
        return self.spread * self.count / max(self.count - 1, 1)

    @property
    def variance_interval(self) -> tuple[float, float]:
        """A normal 95% interval for `variance`."""
        second, fourth = self._second / self.count, self._fourth / self.count
        margin = NormalDist().inv_cdf(0.975) * math.sqrt(max(fourth - second * second, 0) / self.count)
        return max(self.variance - margin, 0), self.variance + margin

    def radius(self, level: float, reach: float = 0.0) -> float:
        """How far the true mean can be from `mean`, if no unseen draw lies further out than `reach`."""
        if self.count < LEAST_REPLICATES:
            return math.inf
        return radius(self.variance / self.count, max(self.largest, reach) / self.count, level)


def radius(variance_of_mean: float, largest_share: float, level: float) -> float:
    """The ball's radius at one look, where one draw can move the mean by `largest_share`."""
    level /= LOOKS
    return -NormalDist().inv_cdf(level / 2) * math.sqrt(variance_of_mean) - math.log(level) * largest_share


def next_size(size: int, most: int, look: int, radius: float, wanted: float) -> int:
    """How many draws to have at the next look, so that `radius` may shrink to `wanted`."""
    if look + 2 >= LOOKS:
        return most
    growth = min(max(radius / wanted, 1.5), 6.0) if wanted > 0 else 6.0
    return min(math.ceil(size * growth**2), most)


def norm(vector: np.ndarray) -> float:
    """The Euclidean length, which is NaN or inf if an entry is."""
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(vector))
