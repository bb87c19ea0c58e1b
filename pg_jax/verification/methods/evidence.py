"""`Evidence`: what a method found in one case, and the verdict that it allows."""

import dataclasses
import functools
import math

import numpy as np

from pg_jax.verification.methods.bounds import norm
from pg_jax.verification.methods.job import Job, Options
from pg_jax.verification.problems.world import World

EXACT_TOLERANCE = 1e-6
SAMPLING_TOLERANCE = 0.05
# float64's rounding, with room for the sums that it passes through.
_ROUNDING = 1e-14


@dataclasses.dataclass(frozen=True)
class Evidence:
    """What a method found. Vectors are [P].

    Attributes:
        gradient: The exact gradient, or if `gradient_radius` is not None, a sampled one that far from it.
        radius: How far `mean - gradient` can be from the true bias; 0 if nothing was sampled.
        magnitude: The size of the rewards and values that went into it.
        precision: The relative rounding error of the estimator's own arithmetic, beyond float64's.
        steps: T * B of a listed batch.
        sampled: What was sampled, if anything: "batches", or only their "keys" or the "orders" of columns.
        up_to_scale: The bias is the distance to the nearest positive multiple of the gradient.
        misses_target: The sampled `gradient` only stands in for the target, so a match proves nothing.
    """

    method: str
    mean: np.ndarray
    gradient: np.ndarray
    variance: float
    magnitude: float
    batches: int = 0
    steps: int = 1
    radius: float = 0.0
    gradient_radius: float | None = None
    variance_interval: tuple[float, float] | None = None
    reference_variance: float | None = None
    precision: float = 0.0
    sampled: str = "batches"
    up_to_scale: bool = False
    misses_target: bool = False

    @property
    def scale(self) -> float | None:
        """The multiple of the gradient in the mean. None where that has no meaning."""
        if self.gradient_is_zero or not self.is_finite:
            return None
        length = norm(self.gradient)
        return float(self.mean @ (self.gradient / length) / length)

    @property
    def has_direction(self) -> bool:
        """Whether the mean and the gradient both point somewhere."""
        return self.scale is not None and norm(self.mean) > 1e-9 * norm(self.gradient)

    @property
    def _is_rescaled(self) -> bool:
        return self.up_to_scale and self.has_direction

    @property
    def _multiple(self) -> float:
        """Of the gradient, that the mean is held against."""
        return max(self.scale or 0, 0) if self._is_rescaled else 1.0

    @functools.cached_property
    def bias(self) -> float:
        with np.errstate(invalid="ignore"):
            return norm(self.mean - self._multiple * self.gradient)

    @property
    def relative_bias(self) -> float:
        """inf if an estimate is not finite."""
        return self.bias / self.unit if self.is_finite else math.inf

    @functools.cached_property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.mean).all())

    @functools.cached_property
    def size(self) -> float:
        """The root mean square of one estimate."""
        return math.hypot(math.sqrt(self.variance), norm(self.mean))

    @property
    def rounded_size(self) -> float:
        """What a relative rounding error acts on: it builds up along rows, and columns do not cancel it."""
        return self.size * math.sqrt(self.steps)

    @functools.cached_property
    def gradient_is_zero(self) -> bool:
        return norm(self.gradient) <= 10 * _ROUNDING * self.magnitude

    @functools.cached_property
    def unit(self) -> float:
        """What a bias is relative to: the gradient's length, or if that is 0, the estimate's own size."""
        if self.gradient_is_zero:
            return max(self.size, EXACT_TOLERANCE * self.magnitude, np.finfo(float).tiny)
        return norm(self.mean if self._is_rescaled else self.gradient)

    def tolerance(self, given: float | None) -> float:
        default = SAMPLING_TOLERANCE if self.method == "sampling" else EXACT_TOLERANCE
        return default if given is None else given

    def verdict(self, given: float | None) -> str:
        """By default a sampled bias counts as soon as it is seen, even if it is below the tolerance."""
        if not self.is_finite:
            return "biased"
        tolerance, doubt = self.tolerance(given), self._multiple * (self.gradient_radius or 0.0)
        rounding = (
            _ROUNDING * max(self.rounded_size, self.magnitude)
            + min(self.precision, tolerance) * self.rounded_size
        )
        rounding = rounding if math.isfinite(rounding) else 0.0
        least = EXACT_TOLERANCE if given is None else given
        if self.bias - self.radius > least * (self.unit + doubt) + rounding:
            return "biased"
        # A sampled gradient of 0 only shows that no reward has been seen.
        unknown = self.misses_target or (self.gradient_radius is not None and self.gradient_is_zero)
        within = self.bias + self.radius <= tolerance * (self.unit - doubt) + rounding
        if within and not unknown:
            return "unbiased"
        return "inconclusive" if self.method == "sampling" else "biased"


def evidence_in(
    world: World, job: Job, options: Options, method: str, mean: np.ndarray, variance: float, batches: int = 0
) -> Evidence:
    """A mean [P] and a variance, set against the nearest of the world's exact targets."""
    setting = job.critic, job.time_limit
    found = (
        Evidence(
            method,
            mean,
            target,
            variance,
            world.magnitude(*setting),
            batches,
            up_to_scale=options.up_to_scale,
        )
        for target in world.targets(*setting)
    )
    return min(found, key=lambda each: each.bias)
