"""Running an estimator on every possible batch. Its keys, if it reads them, are sampled.

Large batches are listed as multisets, where the estimate does not depend on the order of the columns. That
is tested on every multiset. Where it fails, every order is listed if they are few enough, and else sampled.
"""

import dataclasses

import numpy as np

from pg_jax.verification.methods import bounds
from pg_jax.verification.methods.batches import Batches, begins_ordered
from pg_jax.verification.methods.bounds import Tally
from pg_jax.verification.methods.compiled import Traits
from pg_jax.verification.methods.evidence import EXACT_TOLERANCE, Evidence, evidence_in
from pg_jax.verification.methods.job import Job, Options
from pg_jax.verification.problems.tabular import TableWorld, fits

_FLOAT32 = float(np.finfo(np.float32).eps)
# Two orders of one batch agree up to the rounding of sums: this many times the arithmetic's precision.
_ROUNDINGS = 1e3


def enumerate_batches(world: TableWorld, jobs: list[Job], options: Options) -> list[Evidence]:
    """The evidence for each job."""
    batches = Batches(world, begins_ordered(world))
    return [_listed(batches, job, options) for job in jobs]


def mean_without_tail(world: TableWorld, job: Job) -> np.ndarray:
    """The estimator's mean [P] if the critic is as in `job`, except that it is 0 at the time limit."""
    batches, tally = Batches(world, begins_ordered(world)), Tally()
    for numbers in _in_chunks(len(batches.probability), batches.chunk):
        columns, members = batches.arguments(batches.members(numbers), job.critic, job.time_limit)
        columns = columns.replace(next_value=np.where(columns.truncated, 0, np.asarray(columns.next_value)))
        tally.add(job.compiled(world, columns, members, count=len(numbers)), batches.probability[numbers])
    return tally.mean


def _listed(batches: Batches, job: Job, options: Options) -> Evidence:
    world = batches.world
    if _traits(batches, job).is_randomized:
        return _partly_sampled(batches, job, options, "keys")
    tally = _in_every_order(batches, job) if batches.ordered else _if_symmetric(batches, job, options)
    if tally is None and not fits(world, ordered=True):
        return _partly_sampled(batches, job, options, "orders")
    if tally is None:
        tally = _in_every_order(batches := Batches(world, ordered=True), job)
    found = evidence_in(
        world, job, options, "enumeration", tally.mean, tally.spread, len(batches.probability)
    )
    found = dataclasses.replace(found, steps=world.longest * world.batch_size)
    # Where estimates dwarf their mean, float32's rounding alone can pass the tolerance.
    in_doubt = 0 < found.bias - EXACT_TOLERANCE * found.unit <= _FLOAT32 * found.rounded_size
    if in_doubt and _traits(batches, job).is_single_precision:
        return dataclasses.replace(found, precision=_FLOAT32)
    return found


def _in_every_order(batches: Batches, job: Job) -> Tally:
    tally = Tally()
    for numbers in _in_chunks(len(batches.probability), batches.chunk):
        tally.add(_estimates(batches, job, batches.members(numbers)), batches.probability[numbers])
    return tally


def _if_symmetric(batches: Batches, job: Job, options: Options) -> Tally | None:
    """The sum over multisets, or None if any of them gives another estimate once it is shuffled."""
    world, tally, rng = batches.world, Tally(), np.random.default_rng(options.seed)
    precision = float(np.finfo(np.float64).eps)
    for numbers in _in_chunks(len(batches.probability), batches.chunk // 2):
        # The room that is left in a chunk goes to further shuffles.
        shuffles = min(batches.chunk - len(numbers), len(numbers) + job.compiled.spare)
        repeated = np.resize(np.arange(len(numbers)), shuffles)
        members = batches.members(numbers)
        estimates = _estimates(
            batches, job, np.concatenate([members, batches.shuffled(members[repeated], rng)])
        )
        in_order, shuffled = estimates[: len(numbers)], estimates[len(numbers) :]
        if not np.isfinite(in_order).all():
            tally.add(in_order, batches.probability[numbers])
            continue
        size = np.abs(in_order).max() + world.magnitude(job.critic, job.time_limit)
        change = np.abs(shuffled - in_order[repeated]).max() / (_ROUNDINGS * size or 1)
        if precision < change <= _FLOAT32 and _traits(batches, job).is_single_precision:
            precision = _FLOAT32 / 100
        if not change <= precision:
            return None
        tally.add(in_order, batches.probability[numbers])
    return tally


def _partly_sampled(batches: Batches, job: Job, options: Options, what: str) -> Evidence:
    world = batches.world
    most = options.most_batches(world.listed_rows, world.batch_size, world.cost, job.share)
    size = most // 64 if options.stop_early else most
    for look in range(bounds.LOOKS):
        found = dataclasses.replace(_in_pairs(batches, job, size, options, look), sampled=what)
        # Past this point the whole budget could not show even a bias of ten times the gradient.
        hopeless = found.radius * size / most > 10 * found.unit
        if found.batches >= most or hopeless or found.verdict(options.tolerance) != "inconclusive":
            break
        wanted = 0.6 * found.tolerance(options.tolerance) * found.unit
        size = bounds.next_size(found.batches, most, look, found.radius, wanted)
    return found


def _in_pairs(batches: Batches, job: Job, size: int, options: Options, look: int) -> Evidence:
    """Each batch gets pairs of draws, each a key and for a multiset an order. A pair shows their noise alone.

    Half go by probability, and half by that times what the batch pays, so that a rare jackpot gets its share.
    """
    tally, rng = Tally(), np.random.default_rng(options.seed_for(look))
    world = batches.world
    worth = batches.largest_payment + np.abs(world.outputs(job.critic, job.time_limit)["value"]).max()
    portions = batches.probability * (1 + worth / (batches.probability @ worth or 1)) / 2
    pairs = np.ceil(max(size, 2 * bounds.LEAST_REPLICATES) / 2 * portions).clip(1).astype(int)
    ends = np.cumsum(pairs)
    noise = largest = 0.0
    for places in _in_chunks(ends[-1], batches.chunk // 2):
        numbers = np.searchsorted(ends, places, side="right")
        members = np.tile(batches.members(numbers), (2, 1))
        members = members if batches.ordered else batches.shuffled(members, rng)
        estimates = _estimates(batches, job, members, options.seed_for(look, places[0]))
        weights = batches.probability[numbers] / (2 * pairs[numbers])
        tally.add(estimates, np.tile(weights, 2))
        with np.errstate(all="ignore"):
            shares = weights * np.linalg.norm(np.subtract(*np.split(estimates, 2)), axis=1)
            own_shares = np.tile(weights, 2) * np.linalg.norm(estimates, axis=1)
        noise = noise + float(np.sum(shares**2))
        largest = max(largest, float(shares.max()), float(own_shares.max()))
    found = evidence_in(world, job, options, "sampling", tally.mean, tally.spread, tally.count)
    # Even if no draw has made a difference so far, a rare one still might, and by the batch's whole worth.
    # One order of a multiset may also give what any other multiset was seen to.
    seen = bounds.norm(found.gradient) if batches.ordered else tally.largest
    reach = np.maximum(worth * world.scale * world.largest_score, seen)
    largest = max(largest, float(np.max(reach * batches.probability / pairs)) / 2)
    return dataclasses.replace(found, radius=bounds.radius(noise, largest, options.level))


def _estimates(batches: Batches, job: Job, members: np.ndarray, seed: int = 0) -> np.ndarray:
    arguments = batches.arguments(members, job.critic, job.time_limit)
    return job.compiled(batches.world, *arguments, seed, len(members))


def _traits(batches: Batches, job: Job) -> Traits:
    return job.compiled.traits(batches.world, batches.some_columns(job.critic, job.time_limit))


def _in_chunks(count: int, size: int) -> list[np.ndarray]:
    return np.split(np.arange(count), range(size, count, size))
