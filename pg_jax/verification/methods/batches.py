"""Every batch of a `TableWorld`, with its probability: in every order, or as multisets of columns."""

import functools
import itertools
import math

import numpy as np

from pg_jax.batch import Batch
from pg_jax.collect.listing import Listing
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


class Tuples:
    """All ways to draw `size` items of probabilities [E], in every order or as sorted multisets."""

    def __init__(self, of_item: np.ndarray, size: int, ordered: bool) -> None:
        self._base, self._size, self._multisets = len(of_item), size, None
        if ordered:
            self.probability = functools.reduce(np.multiply.outer, [of_item] * size).ravel()
        else:
            self._multisets, log_orders = _multisets(len(of_item), size)
            with np.errstate(divide="ignore"):
                self.probability = np.exp(log_orders + np.log(of_item)[self._multisets].sum(axis=1))

    def __getitem__(self, numbers: np.ndarray) -> np.ndarray:
        """The items [N, size] of the tuples `numbers` [N]."""
        if self._multisets is not None:
            return self._multisets[numbers]
        return numbers[:, None] // self._base ** np.arange(self._size)[::-1] % self._base


class Batches:
    """Batches by number, each with its `probability`. That of a multiset is the sum over its orders.

    A batch is a tuple of independent groups. Where no starts are shared, each column is one.
    """

    def __init__(self, world: TableWorld, ordered: bool) -> None:
        self.world, self.ordered, self.chunk = world, ordered, world.chunk(world.listed_rows)
        count, size = len(world.listing.probability), world.batch_size
        self._assembled = world.memo if world.is_reused else {}
        self._pool = _POOL if count <= _POOL else min(count, self.chunk * size)
        self._groups, of_group = np.arange(count)[:, None], world.listing.probability
        if world.group_size:
            self._groups, of_group = _groups(world.listing, world.group_size, ordered)
        self._tuples = Tuples(of_group, size // self._groups.shape[1], ordered)
        self.probability = self._tuples.probability

    def members(self, numbers: np.ndarray) -> np.ndarray:
        """The columns [N, B] of the batches `numbers` [N]. Those of a multiset are sorted."""
        return self._groups[self._tuples[numbers]].reshape(len(numbers), -1)

    def shuffled(self, members: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """`members` [N, B] in random orders that keep each group together."""
        if not self.world.group_size:
            return rng.permuted(members, axis=1)
        groups = rng.permuted(members.reshape(len(members), -1, self.world.group_size), axis=2)
        order = np.argsort(rng.random(groups.shape[:2]), axis=1)
        return np.take_along_axis(groups, order[:, :, None], axis=1).reshape(members.shape)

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


def _groups(listing: Listing, size: int, ordered: bool) -> tuple[np.ndarray, np.ndarray]:
    """The columns [U, size] of every group from every start, and their probabilities [U]."""
    members, probability, first = [], [], listing.first_state
    for start in np.unique(first):
        columns = np.flatnonzero(first == start)
        of_start = listing.probability[columns].sum()
        tuples = Tuples(listing.probability[columns] / of_start, size, ordered)
        members.append(columns[tuples[np.arange(len(tuples.probability))]])
        probability.append(of_start * tuples.probability)
    return np.concatenate(members), np.concatenate(probability)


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
