"""`Case`: one estimator in one setting, with what was found and what that amounts to."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pg_jax.exact.policies import Parameters
from pg_jax.verification.methods.bounds import norm
from pg_jax.verification.problems.problem import World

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
    """

    method: str
    mean: np.ndarray
    gradient: np.ndarray
    variance: float
    magnitude: float
    batches: int = 0
    radius: float = 0.0
    gradient_radius: float | None = None
    variance_interval: tuple[float, float] | None = None
    reference_variance: float | None = None
    precision: float = 0.0

    @property
    def bias(self) -> float:
        with np.errstate(invalid="ignore"):
            return norm(self.mean - self.gradient)

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.mean).all())

    @property
    def size(self) -> float:
        """The root mean square of one estimate."""
        return math.hypot(math.sqrt(self.variance), norm(self.mean))

    @property
    def gradient_is_zero(self) -> bool:
        return norm(self.gradient) <= 10 * _ROUNDING * self.magnitude

    @property
    def unit(self) -> float:
        """What a bias is relative to: the gradient's length, or if that is 0, the estimate's own size."""
        if self.gradient_is_zero:
            return max(self.size, EXACT_TOLERANCE * self.magnitude, np.finfo(float).tiny)
        return norm(self.gradient)

    def tolerance(self, given: float | None) -> float:
        default = SAMPLING_TOLERANCE if self.method == "sampling" else EXACT_TOLERANCE
        return default if given is None else given

    def verdict(self, given: float | None) -> str:
        """By default a sampled bias counts as soon as it is seen, even if it is below the tolerance."""
        if not self.is_finite:
            return "biased"
        tolerance, doubt = self.tolerance(given), self.gradient_radius or 0.0
        rounding = _ROUNDING * max(self.size, self.magnitude) + min(self.precision, tolerance) * self.size
        rounding = rounding if math.isfinite(rounding) else 0.0
        least = EXACT_TOLERANCE if given is None else given
        if self.bias - self.radius > least * (self.unit + doubt) + rounding:
            return "biased"
        # A sampled gradient of 0 only shows that no reward has been seen.
        unknown = self.gradient_radius is not None and self.gradient_is_zero
        within = self.bias + self.radius <= tolerance * (self.unit - doubt) + rounding
        if within and not unknown:
            return "unbiased"
        return "inconclusive" if self.method == "sampling" else "biased"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Case:
    """One estimator with one MDP, policy, gamma, batch size, critic and target.

    `mean` and `gradient` are pytrees like `params`. `rerun()` checks this case alone again, and
    `rerun(other)` checks another estimator on it; both return a `Report`.
    """

    world: World
    batch_size: int
    critic: str
    time_limit: str
    evidence: Evidence
    given_tolerance: float | None
    level: float
    again: Callable[..., Any]

    def rerun(self, estimator: Any = None) -> Any:
        """The `Report` on this case alone, for the same estimator or for `estimator`."""
        return self.again(self, estimator)

    @property
    def name(self) -> str:
        return self.world.name

    @property
    def mdp(self) -> Any:
        return self.world.mdp

    @property
    def policy(self) -> Any:
        return self.world.policy

    @property
    def params(self) -> Any:
        return jax.tree.map(np.copy, self.world.params)

    @property
    def gamma(self) -> float:
        return self.world.gamma

    @property
    def off_policy(self) -> bool:
        return self.world.off_policy

    @property
    def verdict(self) -> str:
        """One of "unbiased", "biased" and "inconclusive"."""
        return self.evidence.verdict(self.given_tolerance)

    @property
    def method(self) -> str:
        """One of "enumeration", "recursion" and "sampling"."""
        return self.evidence.method

    @property
    def tolerance(self) -> float:
        return self.evidence.tolerance(self.given_tolerance)

    @property
    def mean(self) -> Any:
        """The estimator's expectation."""
        return Parameters(self.world.params).unravel(self.evidence.mean.copy())

    @property
    def gradient(self) -> Any:
        """The exact gradient, or None where there is none."""
        is_exact = self.evidence.gradient_radius is None
        return Parameters(self.world.params).unravel(self.evidence.gradient.copy()) if is_exact else None

    @property
    def relative_bias(self) -> float:
        """`‖mean - gradient‖ / ‖gradient‖`; inf if an estimate is not finite."""
        return self.evidence.bias / self.evidence.unit if self.evidence.is_finite else math.inf

    @property
    def detectable_bias(self) -> float:
        """The margin on `relative_bias`, and so the smallest that could have been seen; 0 if exact."""
        unit = self.evidence.unit
        if self.evidence.gradient_radius is not None:
            unit = norm(self.evidence.gradient)
        return self.evidence.radius / unit if self.evidence.is_finite and unit > 0 else math.inf

    @property
    def variance(self) -> float:
        """The trace of the covariance of one batch's estimate."""
        return self.evidence.variance

    @property
    def scale(self) -> float | None:
        """The multiple of the gradient in the mean: 1 if unbiased. None where it has no meaning."""
        found = self.evidence
        if found.gradient_is_zero or not found.is_finite:
            return None
        return float(found.mean @ (found.gradient / found.unit) / found.unit)

    @property
    def angle(self) -> float | None:
        """Degrees between the mean and the gradient: 0 if only the scale is wrong."""
        found, scale = self.evidence, self.scale
        if scale is None or norm(found.mean) <= 1e-9 * found.unit:
            return None
        return math.degrees(math.atan2(norm(found.mean - scale * found.gradient), scale * found.unit))

    def to_dict(self) -> dict[str, Any]:
        """Plain data for strict JSON. `mean` and `gradient` are flat lists; what is not finite is None."""
        names = (
            *("name", "gamma", "batch_size", "critic", "time_limit", "off_policy", "verdict", "method"),
            *("relative_bias", "detectable_bias", "tolerance", "variance", "scale", "angle"),
        )
        found = self.evidence
        return plain(
            {name: getattr(self, name) for name in names}
            | {
                "level": self.level if self.method == "sampling" else None,
                "batches": found.batches,
                "reference_variance": found.reference_variance,
                "mean": found.mean.tolist(),
                "gradient": found.gradient.tolist() if found.gradient_radius is None else None,
            }
        )

    @property
    def setting(self) -> str:
        """The case in words."""
        acting = ", off-policy" if self.off_policy else ""
        return (
            f"{self.name}, gamma {self.gamma:.6g}, B = {self.batch_size}, {self.critic} critic, "
            f'time_limit="{self.time_limit}"{acting}'
        )

    def __repr__(self) -> str:
        return f"Case({self.setting}: {self.verdict})"


def plain(data: Any) -> Any:
    """Nested dictionaries and lists with Python's own numbers, and None for any that is not finite."""
    if isinstance(data, dict):
        return {name: plain(value) for name, value in data.items()}
    if isinstance(data, list | tuple):
        return [plain(value) for value in data]
    if isinstance(data, float):
        return float(data) if math.isfinite(data) else None
    return data
