"""A sweep's runs that are left, cut into chunks, and running those on this host's workers."""

import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pg_jax._util.precision import float32
from pg_jax.limits import memory_bytes
from pg_jax.runs.driver import Driver, Flight
from pg_jax.runs.hosts import Hosts
from pg_jax.runs.placement import Placement, runs_per_chunk
from pg_jax.runs.planning.experiment import Experiment
from pg_jax.runs.programs import compile_all
from pg_jax.runs.progress import progress_bar
from pg_jax.storage.checkpoints import Checkpoints, Entry
from pg_jax.storage.results import Chunk, Table

_CHECK_SECONDS = 0.5


class Job(NamedTuple):
    """One chunk, and the checkpoint that it goes on from."""

    driver: Driver
    points: np.ndarray
    seeds: np.ndarray
    source: Entry | None


class Settings(NamedTuple):
    """The arguments of `sweep` that change no result, but for rounding."""

    placement: Placement
    chunk_size: int | None
    checkpoint_seconds: float
    callback: Callable[[Any], Any] | None
    progress: bool | None


def chunk_sizes(experiment: Experiment, table: Table, settings: Settings, hosts: Hosts) -> list[int]:
    """For each group, from the runs that are left."""
    sizes = []
    for group, (loop, _) in zip(experiment.groups, experiment.traced):
        left = int(np.sum(~table.finished[group.points]))
        if settings.chunk_size or not left:
            sizes.append(min(settings.chunk_size or 1, left or len(table.seeds)))
        else:
            sizes.append(runs_per_chunk(settings.placement, left, loop.run_bytes, hosts.count))
    return sizes


def jobs_left(
    experiment: Experiment, table: Table, placement: Placement, sizes: list[int], entries: list[Entry]
) -> list[Job]:
    """With their programs traced. Runs in a checkpoint stay together, and come first."""
    # From all runs, not those that are left, so that a resumed sweep has the same programs.
    jobs, one_core = [], 1 < placement.workers <= table.finished.size
    for index, (group, size) in enumerate(zip(experiment.groups, sizes)):
        left = np.zeros_like(table.finished)
        left[group.points] = ~table.finished[group.points]
        if not left.any():
            continue
        driver = Driver(experiment, index, size, placement, one_core)
        for entry in [*entries, None]:
            points, columns = np.nonzero(left) if entry is None else table.places(*np.array(entry.runs).T)[0]
            wanted = left[points, columns]
            points, columns = points[wanted], columns[wanted]
            left[points, columns] = False
            for start in range(0, len(points), size):
                part = slice(start, start + size)
                jobs.append(Job(driver, points[part], table.seeds[columns[part]], entry))
    return sorted(jobs, key=lambda job: job.source is None)


def run_jobs(
    jobs: list[Job], table: Table, checkpoints: Checkpoints | None, settings: Settings, hosts: Hosts
) -> list[Path]:
    """Runs this host's share into `table` and the folder, and returns the files that were written."""
    jobs, layout, stop = jobs[hosts.index :: hosts.count], table.layout, threading.Event()
    drivers, runs = list(dict.fromkeys(job.driver for job in jobs)), sum(len(job.seeds) for job in jobs)
    title = f"{layout.attrs['algorithm']} on {layout.attrs['env']}, {runs:,} runs"
    workers = _workers(settings.placement, drivers)
    written: list[Path] = []

    @float32()
    def work(job: Job) -> Chunk | None:
        flight = Flight(job.driver, job.points, job.seeds, checkpoints, settings.checkpoint_seconds)
        if checkpoints is not None and job.source is not None:
            flight.restore(checkpoints.read(job.source, flight.runs))
        bar.skip((shown := flight.steps) * len(job.seeds))
        for _ in flight.run():
            bar.advance((flight.steps - shown) * len(job.seeds))
            shown = flight.steps
            if stop.is_set() and not flight.is_finished:
                flight.save()
                return None
        chunk = flight.chunk()
        if checkpoints is not None:
            written.append(checkpoints.folder.write_chunk(chunk))
            if flight.has_checkpoint:
                checkpoints.remove(flight.runs)
        return chunk

    budget = sum(len(job.seeds) * job.driver.ends[-1] * (job.driver.unit or 1) for job in jobs)
    with progress_bar(settings.progress, title, budget) as bar, ThreadPoolExecutor(workers) as pool:
        try:
            compile_all([program for driver in drivers for program in driver.programs])
            bar.start()
            for chunk in _as_finished(pool, workers, work, jobs, hosts):
                table.add(chunk)
                if settings.callback is not None:
                    settings.callback(layout.by_run(chunk))
        finally:
            # After Ctrl-C or an error, the workers make a checkpoint and stop at the end of their call.
            stop.set()
    return written


def _workers(placement: Placement, drivers: list[Driver]) -> int:
    """One for each core, if as many chunks fit in memory."""
    if placement.workers == 1 or not drivers:
        return 1
    fitting = (memory_bytes(placement.devices[0]) or 0) // max(driver.chunk_bytes for driver in drivers)
    return max(1, min(placement.workers, fitting))


def _as_finished(
    pool: ThreadPoolExecutor, workers: int, work: Callable[[Job], Any], jobs: list[Job], hosts: Hosts
) -> Iterator[Any]:
    """`work` of each job. No more are handed out than there are workers, so an interruption ends them all."""
    waiting = iter(jobs)
    running: set[Future[Any]] = set()
    while running := running | {
        pool.submit(work, job) for job in itertools.islice(waiting, workers - len(running))
    }:
        finished, running = wait(running, _CHECK_SECONDS, FIRST_COMPLETED)
        yield from (future.result() for future in finished)
        hosts.check()
