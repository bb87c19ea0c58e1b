"""Running an estimator on every possible batch. If it is randomised, only its keys are sampled."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from pg_jax.verification.methods import bounds
from pg_jax.verification.methods.bounds import Tally
from pg_jax.verification.methods.compiled import Episodes
from pg_jax.verification.methods.job import Job, Options
from pg_jax.verification.problems.paths import MAX_ROWS, Paths
from pg_jax.verification.problems.problem import World
from pg_jax.verification.problems.tabular import TableWorld
from pg_jax.verification.reporting.case import EXACT_TOLERANCE, Evidence

MAX_WORK = 2**34  # rows x parameters
_FLOAT32 = float(np.finfo(np.float32).eps)


def can_list(world: World, batch_size: int, most_rows: int = MAX_ROWS) -> bool:
    """Whether the batches are few enough to list. They are only counted."""
    if not isinstance(world, TableWorld):
        return False
    log_rows = batch_size * math.log(world.num_episodes) + math.log(world.listed_rows * batch_size)
    return log_rows <= math.log(min(most_rows, MAX_WORK / world.size))


class Batches:
    """Every ordered tuple of B episodes, by number, with its `probability`."""

    def __init__(self, world: TableWorld, batch_size: int) -> None:
        self.world, self.batch_size = world, batch_size
        self.chunk = world.chunk(world.listed_rows, batch_size)
        self.probability = np.ones(1)
        for _ in range(batch_size):
            self.probability = np.outer(self.probability, world.listing.probability).ravel()

    def paths(self, numbers: np.ndarray) -> Paths:
        """Up to `chunk` batches, repeated to fill a chunk so that every call has one shape."""
        base = len(self.world.listing.probability)
        digits = np.resize(numbers, self.chunk)[:, None] // base ** np.arange(self.batch_size)[::-1] % base
        return self.world.listing.paths(digits)

    def chunks(self) -> Iterator[tuple[Paths, np.ndarray]]:
        """All batches, with the probabilities of those in each chunk that are not there only to fill it."""
        for start in range(0, len(self.probability), self.chunk):
            probability = self.probability[start : start + self.chunk]
            yield self.paths(start + np.arange(len(probability))), probability

    def mean_without_tail(self, job: Job) -> np.ndarray:
        """The estimator's mean [P] if the critic is as in `job`, except that it is 0 at the time limit."""
        world, tally = self.world, Tally()
        for paths, probability in self.chunks():
            episodes = world.episodes(paths, job.critic, job.time_limit).ending_at("terminal")
            tally.add(job.program(episodes, world.params, world.gamma)[: len(probability)], probability)
        return tally.mean

    def example(self, job: Job) -> Episodes:
        """One batch, for its shapes."""
        paths = self.world.listing.paths(np.zeros((1, self.batch_size), int))
        return self.world.episodes(paths, job.critic, job.time_limit)


def enumerate_batches(
    world: TableWorld, batch_size: int, jobs: list[Job], options: Options
) -> list[Evidence]:
    """The evidence for each job."""
    batches = Batches(world, batch_size)
    exact = {
        job: Tally() for job in jobs if not job.program.is_randomized(batches.example(job), world.params)
    }
    for paths, probability in batches.chunks() if exact else ():
        for job, tally in exact.items():
            estimates = job.program(
                world.episodes(paths, job.critic, job.time_limit), world.params, world.gamma
            )
            tally.add(estimates[: len(probability)], probability)
    return [
        _allowing_for_casts(_evidence(world, job, "enumeration", exact[job]), batches, job)
        if job in exact
        else _sample_keys(batches, job, options)
        for job in jobs
    ]


def _evidence(world: TableWorld, job: Job, method: str, tally: Tally) -> Evidence:
    target = job.critic, job.time_limit
    return Evidence(
        method, tally.mean, world.gradient(*target), tally.spread, world.magnitude(*target), tally.count
    )


def _allowing_for_casts(found: Evidence, batches: Batches, job: Job) -> Evidence:
    """Where estimates dwarf their mean, float32's rounding alone can pass the tolerance."""
    in_doubt = (
        EXACT_TOLERANCE * found.unit < found.bias <= EXACT_TOLERANCE * found.unit + _FLOAT32 * found.size
    )
    if in_doubt and job.program.is_single_precision(batches.example(job), batches.world.params):
        return dataclasses.replace(found, precision=_FLOAT32)
    return found


def _sample_keys(batches: Batches, job: Job, options: Options) -> Evidence:
    world = batches.world
    most = options.most_batches(world.listed_rows, batches.batch_size, world.cost, job.share)
    size = most // 64 if options.stop_early else most
    for look in range(bounds.LOOKS):
        found = _with_keys(batches, job, size, options, look)
        # Past this point the whole budget could not show even a bias of ten times the gradient.
        hopeless = found.radius * size / most > 10 * found.unit
        if size >= most or hopeless or found.verdict(options.tolerance) != "inconclusive":
            break
        wanted = 0.6 * found.tolerance(options.tolerance) * found.unit
        size = bounds.next_size(size, most, look, found.radius, wanted)
    return found


def _with_keys(batches: Batches, job: Job, size: int, options: Options, look: int) -> Evidence:
    """Each batch gets pairs of keys in proportion to its probability. A pair shows the keys' noise alone."""
    world, tally = batches.world, Tally()
    pairs = np.maximum(np.ceil(max(size, 2 * bounds.LEAST_REPLICATES) / 2 * batches.probability), 1).astype(
        int
    )
    ends = np.cumsum(pairs)
    noise = largest = 0.0
    for start in range(0, ends[-1], batches.chunk):
        numbers = np.searchsorted(ends, np.arange(start, min(start + batches.chunk, ends[-1])), side="right")
        episodes = world.episodes(batches.paths(numbers), job.critic, job.time_limit)
        weights = batches.probability[numbers] / (2 * pairs[numbers])
        one, other = (
            job.program(episodes, world.params, world.gamma, options.seed_for(look, start, side))[
                : len(numbers)
            ]
            for side in range(2)
        )
        tally.add(one, weights)
        tally.add(other, weights)
        with np.errstate(all="ignore"):
            shares = weights * np.linalg.norm(one - other, axis=1)
        noise, largest = noise + float(np.sum(shares**2)), max(largest, float(shares.max()))
    found = _evidence(world, job, "sampling", tally)
    # Even if no key has made a difference so far, a rare one still might.
    largest = max(largest, max(found.size, bounds.norm(found.gradient)) / tally.count)
    return dataclasses.replace(found, radius=bounds.radius(noise, largest, options.level))
