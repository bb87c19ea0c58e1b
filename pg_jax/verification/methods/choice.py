"""Choosing the most exact method that fits."""

import math

from pg_jax._util.checks import InputError
from pg_jax.verification.methods.enumeration import enumerate_batches
from pg_jax.verification.methods.evidence import Evidence
from pg_jax.verification.methods.job import Job, Options
from pg_jax.verification.methods.recursion import recurse
from pg_jax.verification.methods.sampling import sample_batches
from pg_jax.verification.problems.tabular import MAX_WORK, TableWorld, can_list
from pg_jax.verification.problems.world import World


def measure(world: World, jobs: list[Job], options: Options) -> list[Evidence]:
    """The evidence for each job, by `options.method` or else by enumeration, recursion or sampling."""
    if options.method in (None, "enumeration") and can_list(world):
        assert isinstance(world, TableWorld)
        return enumerate_batches(world, jobs, options)
    if options.method == "enumeration":
        raise InputError(_too_many(world))
    found = {}
    for job in jobs if options.method != "sampling" else []:
        try:
            found[job] = recurse(world, job, options)
        except InputError:
            if options.method == "recursion":
                raise
    rest = [job for job in jobs if job not in found]
    found |= dict(zip(rest, sample_batches(world, rest, options)))
    return [found[job] for job in jobs]


def _too_many(world: World) -> str:
    if not isinstance(world, TableWorld):
        return f"Enumeration needs a TabularMDP, and {world.name} cannot be made into one. Leave method out."
    limit = min(world.most_rows(ordered=True), MAX_WORK // world.size)
    episodes = f"{world.num_columns:,.0f}" if math.isfinite(world.num_columns) else "too many"
    return (
        f"{world.name} is too large to enumerate: it has {episodes} {world.collector.kind}, and a batch is "
        f"any {world.batch_size} of them. The limit is {limit:,} rows in all. Use a shorter horizon or a "
        "smaller batch_size, or leave method out to allow sampling."
    )
