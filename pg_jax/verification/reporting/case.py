"""`Case`: one estimator in one setting, with what was found and what that amounts to."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pg_jax.exact.policies import Parameters
from pg_jax.verification.methods.bounds import norm
from pg_jax.verification.methods.evidence import Evidence
from pg_jax.verification.problems.tabular import TableWorld
from pg_jax.verification.problems.world import World


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Case:
    """One estimator with one MDP, policy, gamma, kind and size of batch, critic and target.

    `mean` and `gradient` are pytrees like `params`. `rerun()` checks this case alone again, and
    `rerun(other)` checks another estimator on it; both return a `Report`.
    """

    world: World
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
    def batch_size(self) -> int:
        return self.world.batch_size

    @property
    def kind(self) -> str:
        """Of batch: "whole episodes", "groups" or "segments"."""
        return self.world.collector.kind

    @property
    def group_size(self) -> int | None:
        """How many columns share a start; None where there are no groups."""
        return self.world.group_size

    @property
    def objective(self) -> str:
        """The name of what `gradient` is the gradient of."""
        return "return" if self.world.objective is None else self.world.objective.name

    @property
    def reference(self) -> Any:
        """The reference policy's parameters."""
        return jax.tree.map(np.copy, self.world.reference)

    @property
    def num_steps(self) -> int | None:
        """The rows of a segment, or where whole episodes are cut."""
        return self.world.collector.num_steps

    @property
    def warmup(self) -> int:
        """The steps that the environments have taken before a segment."""
        return self.world.warmup

    @property
    def critic_tables(self) -> dict[str, np.ndarray] | None:
        """The critic's "value" [H + 1 or 1, S] and other outputs; None where `mdp` is not a table."""
        if not isinstance(self.world, TableWorld):
            return None
        return jax.tree.map(np.copy, self.world.outputs(self.critic, self.time_limit))

    @property
    def behaviour(self) -> Any:
        """The parameters that acted, or None on-policy."""
        return jax.tree.map(np.copy, self.world.behaviour)

    @property
    def off_policy(self) -> bool:
        return self.world.off_policy

    @functools.cached_property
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
        return self.evidence.relative_bias

    @property
    def detectable_bias(self) -> float:
        """The margin on `relative_bias`, and so the smallest that could have been seen; 0 if exact."""
        unit = self.evidence.unit
        if self.evidence.gradient_radius is not None:
            unit = norm(self.evidence.gradient)
        return self.evidence.radius / unit if self.evidence.is_finite and unit > 0 else math.inf

    @property
    def ruled_out(self) -> float:
        """The relative bias above which none is left possible."""
        return self.relative_bias + self.detectable_bias

    @property
    def variance(self) -> float:
        """The trace of the covariance of one batch's estimate."""
        return self.evidence.variance

    @property
    def scale(self) -> float | None:
        """The multiple of the gradient in the mean: 1 if unbiased. None where it has no meaning."""
        return self.evidence.scale

    @property
    def angle(self) -> float | None:
        """Degrees between the mean and the gradient: 0 if only the scale is wrong."""
        found, scale = self.evidence, self.evidence.scale or 0.0
        across, along = norm(found.mean - scale * found.gradient), scale * norm(found.gradient)
        return math.degrees(math.atan2(across, along)) if found.has_direction else None

    def to_dict(self) -> dict[str, Any]:
        """Plain data for strict JSON. `mean` and `gradient` are flat lists; what is not finite is None."""
        names = (
            *("name", "gamma", "kind", "num_steps", "batch_size", "critic", "time_limit", "off_policy"),
            *("group_size", "objective", "verdict", "method"),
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
        world, acting = self.world, ", off-policy" if self.off_policy else ""
        batch = f"B = {self.batch_size}" + (f" in groups of {self.group_size}" if self.group_size else "")
        if world.collector.resets:
            batch = f"segments of {self.num_steps} rows after {world.warmup} steps, {batch}"
        elif world.cuts_episodes:
            batch = f"episodes cut at {self.num_steps} steps, {batch}"
        return (
            f"{self.name}, gamma {self.gamma:.6g}, {batch}, {self.critic} critic, "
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
