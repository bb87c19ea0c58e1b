"""Choosing the most exact method that fits."""

import math

from pg_jax._util.checks import InputError
from pg_jax.verification.methods.enumeration import MAX_WORK, can_list, enumerate_batches
from pg_jax.verification.methods.job import Job, Options
from pg_jax.verification.methods.recursion import recurse
from pg_jax.verification.methods.sampling import sample_batches
from pg_jax.verification.problems.paths import MAX_ROWS
from pg_jax.verification.problems.problem import World
from pg_jax.verification.problems.tabular import TableWorld
from pg_jax.verification.reporting.case import Evidence


def measure(world: World, batch_size: int, jobs: list[Job], options: Options) -> list[Evidence]:
    """The evidence for each job, by `options.method` or else by enumeration, recursion or sampling."""
    if options.method in (None, "enumeration") and can_list(world, batch_size):
        assert isinstance(world, TableWorld)
        return enumerate_batches(world, batch_size, jobs, options)
    if options.method == "enumeration":
        raise InputError(_too_many(world, batch_size))
    found = {}
    for job in jobs if options.method != "sampling" else []:
        try:
            found[job] = recurse(world, batch_size, job)
        except InputError:
            if options.method == "recursion":
                raise
    rest = [job for job in jobs if job not in found]
    found |= dict(zip(rest, sample_batches(world, batch_size, rest, options)))
    return [found[job] for job in jobs]


def _too_many(world: World, batch_size: int) -> str:
    if not isinstance(world, TableWorld):
        return f"Enumeration needs a TabularMDP, and {world.name} cannot be made into one. Leave method out."
    episodes = f"{world.num_episodes:,.0f}" if math.isfinite(world.num_episodes) else "too many"
    return (
        f"{world.name} is too large to enumerate: it has {episodes} episodes, and a batch is any "
        f"{batch_size} of them. The limit is {min(MAX_ROWS, MAX_WORK // world.size):,} rows in all. "
        "Use a shorter horizon or a smaller batch_size, or leave method out to allow sampling."
    )
