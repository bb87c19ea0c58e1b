"""Every batch of a `TableWorld`, with its probability: in every order, or as multisets of columns."""

import functools
import itertools
import math

import numpy as np

from pg_jax.batch import Batch
from pg_jax.verification.methods.compiled import side_by_side
from pg_jax.verification.problems.tabular import TableWorld, fits
from pg_jax.verification.problems.world import World

# Up to this many columns, as in all of the battery, are assembled once and in one shape for batches to pick.
_POOL = 136
# Up to this B, every order costs no more than testing whether the order matters.
_SMALL = 3


def begins_ordered(world: World) -> bool:
    """Whether to list every order from the start."""
    return (world.batch_size <= _SMALL or not fits(world, ordered=False)) and fits(world, ordered=True)


class Batches:
    """Batches by number, each with its `probability`. That of a multiset is the sum over its orders."""

    def __init__(self, world: TableWorld, ordered: bool) -> None:
        self.world, self.ordered, self.chunk = world, ordered, world.chunk(world.listed_rows)
        of_column, size = world.listing.probability, world.batch_size
        self._assembled = world.memo if world.is_reused else {}
        self._pool = _POOL if len(of_column) <= _POOL else min(len(of_column), self.chunk * size)
        if ordered:
            self.probability = functools.reduce(np.multiply.outer, [of_column] * size).ravel()
        else:
            self._members, log_orders = _multisets(len(of_column), size)
            with np.errstate(divide="ignore"):
                self.probability = np.exp(log_orders + np.log(of_column)[self._members].sum(axis=1))

    def members(self, numbers: np.ndarray) -> np.ndarray:
        """The columns [N, B] of the batches `numbers` [N]. Those of a multiset are sorted."""
        if not self.ordered:
            return self._members[numbers]
        base = len(self.world.listing.probability)
        return numbers[:, None] // base ** np.arange(self.world.batch_size)[::-1] % base

    @functools.cached_property
    def largest_payment(self) -> np.ndarray:
        """For each batch, the largest sum of absolute rewards in one of its columns."""
        listing = self.world.listing
        paid = np.abs(listing.trajectory(np.arange(len(listing.probability))).steps.reward).sum(axis=0)
        return paid[self.members(np.arange(len(self.probability)))].max(axis=1)

    def arguments(self, members: np.ndarray, critic: str, time_limit: str) -> tuple[Batch, np.ndarray]:
        """Up to `chunk` batches for a compiled estimator, repeated so that every call has one shape."""
        world, members = self.world, np.resize(members, (self.chunk, self.world.batch_size))
        if len(world.listing.probability) <= self._pool:
            return self.some_columns(critic, time_limit), members.astype(np.int32)
        return world.batch(world.listing.trajectory(members.ravel()), critic, time_limit), side_by_side(
            *members.shape
        )

    def some_columns(self, critic: str, time_limit: str) -> Batch:
        """As many of the columns as are assembled at once, and all of them if they are few."""
        world = self.world
        if (key := (self._pool, critic, time_limit)) not in self._assembled:
            numbers = np.arange(self._pool) % len(world.listing.probability)
            self._assembled[key] = world.batch(world.listing.trajectory(numbers), critic, time_limit)
        return self._assembled[key]


@functools.lru_cache(maxsize=32)
def _multisets(columns: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Every sorted tuple [M, size] of column numbers, and the log of how many orders it has [M]."""
    tuples = itertools.combinations_with_replacement(range(columns), size)
    members = np.fromiter(itertools.chain.from_iterable(tuples), np.min_scalar_type(columns)).reshape(
        -1, size
    )
    repeats, log_orders = np.zeros(len(members)), np.full(len(members), math.lgamma(size + 1))
    for previous, column in itertools.pairwise(members.T):
        repeats = (repeats + 1) * (previous == column)
        log_orders -= np.log1p(repeats)
    return members, log_orders
