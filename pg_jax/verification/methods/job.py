"""What the three methods are asked to do."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from pg_jax._util import checks
from pg_jax.verification.methods.compiled import CompiledEstimator

METHODS = ("enumeration", "recursion", "sampling")
LEVEL = 0.001


class Job(NamedTuple):
    """One estimator with one critic and target. If sampled, it gets `share` of the budget."""

    compiled: CompiledEstimator
    critic: str
    time_limit: str
    share: float = 1.0


@dataclasses.dataclass(frozen=True)
class Options:
    """The caller's limits. See `verify`.

    Attributes:
        rows: Without `episodes`, the sampling budget of a small problem in rows, padding included.
        up_to_scale: Only the direction counts.
        stop_early: Sampling stops as soon as there is a verdict.
    """

    tolerance: float | None = None
    level: float = LEVEL
    method: str | None = None
    episodes: int | None = None
    seed: int = 0
    rows: int = 2**23
    stop_early: bool = True
    up_to_scale: bool = False

    @classmethod
    def read(cls, tolerance: Any, level: Any, method: Any, episodes: Any, seed: Any) -> "Options":
        """Checked options from what the caller typed."""
        return cls(
            tolerance=None if tolerance is None else checks.number("tolerance", tolerance, 0),
            level=checks.number("level", level, 1e-12, 0.2),
            method=None if method is None else checks.choice("method", method, METHODS),
            episodes=None if episodes is None else checks.count("episodes", episodes),
            seed=checks.count("seed", seed, 0),
        )

    def most_batches(self, rows: int, batch_size: int, cost: float, share: float) -> int:
        """The sampling budget in batches of `rows` rows."""
        if self.episodes is None:
            return max(int(share * self.rows / (rows * batch_size * cost)), 128)
        return max(int(share * self.episodes / batch_size), 2)

    def seed_for(self, *place: int) -> int:
        """A seed below 2**32 for each place in the work, unrelated to those of other places and seeds."""
        return int(np.random.SeedSequence(self.seed, spawn_key=place).generate_state(1)[0])
