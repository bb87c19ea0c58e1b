"""`sweep`: every point of a grid on every seed, in chunks, over all cores, devices and hosts."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax._util.precision import float32
from pg_jax.algorithms.base import Algorithm
from pg_jax.runs import hosts
from pg_jax.runs.driver import Driver, Flight
from pg_jax.runs.experiment import LOG_POINTS, Experiment, read_experiment
from pg_jax.runs.loop import compile_all, loop_of
from pg_jax.runs.placement import Placement, place, runs_per_chunk
from pg_jax.runs.progress import progress_bar
from pg_jax.storage.files import read_path
from pg_jax.storage.folder import Folder
from pg_jax.storage.identity import digest
from pg_jax.storage.results import Chunk, Table

if TYPE_CHECKING:
    import xarray as xr

Callback = Callable[["xr.Dataset"], Any]


class _Job(NamedTuple):
    driver: Driver
    points: np.ndarray
    seeds: np.ndarray


@float32()
def sweep(
    algorithm: Algorithm,
    env: Any,
    *,
    steps: int | float,
    seeds: int | Sequence[int],
    grid: Any = None,
    out: Any = None,
    env_params: Any = None,
    log_points: int = LOG_POINTS,
    eval_episodes: int = 0,
    eval_greedy: bool = True,
    probes: Any = None,
    save_policies: bool = False,
    callback: Callback | None = None,
    progress: bool | None = None,
    chunk_size: int | None = None,
    devices: Sequence[Any] | None = None,
) -> "xr.Dataset":
    """Trains every point of `grid` on every seed. `train` describes the arguments that it shares.

    Args:
        seeds: A count, or the seed numbers. All points use the same ones, so comparisons are paired.
        grid: {setting: values} for all combinations, or a list of points [{setting: value}, ...]. Settings
            are those of `algorithm.settings()`, "env.<parameter>" and "algorithm". Values given as a
            dictionary are labelled by its keys.
        out: A folder for the results. The same call again runs only what is not in it.
        save_policies: Keep each run's last policy in `out`, for `load_policy`.
        callback: Called with each finished chunk, a `Dataset` [run, step].
        chunk_size: How many runs share one call of a program. By default, what fits the cache or memory.
        devices: This host's devices to use; by default all.

    Returns:
        `episode_return`, the other metrics and `steps_taken` as [grid axes..., seed, step], and `diverged`
        as [grid axes..., seed]. A list of points gives one axis, `point`.
    """
    experiment = read_experiment(
        algorithm,
        env,
        env_params=env_params,
        grid=grid,
        steps=steps,
        log_points=log_points,
        eval_episodes=eval_episodes,
        eval_greedy=eval_greedy,
        probes=probes,
        save_policies=save_policies,
    )
    table, placement = Table(experiment.layout, experiment.read_seeds(seeds)), place(devices)
    size = None if chunk_size is None else checks.count("chunk_size", chunk_size)
    if callback is not None and not callable(callback):
        raise InputError(f"callback must be a function of one chunk's results, not {callback!r}.")
    if out is None and (experiment.save_policies or jax.process_count() > 1):
        reason = "save_policies" if experiment.save_policies else "A sweep over several hosts"
        raise InputError(f"{reason} needs a folder: pass out=.")

    if out is None:
        jobs = _jobs(experiment, table, placement, _chunk_sizes(experiment, table, placement, size))
        _run(jobs, table, None, placement.workers, callback, progress)
    else:
        folder = Folder(read_path("out", out), experiment.identity("sweep"))
        _run_in_folder(folder, experiment, table, placement, size, callback, progress)
    return table.dataset()


def _run_in_folder(
    folder: Folder,
    experiment: Experiment,
    table: Table,
    placement: Placement,
    size: int | None,
    callback: Callback | None,
    progress: bool | None,
) -> None:
    """The first host holds the folder for all. Each reads it before any writes, so they agree on the rest."""
    leads, known = jax.process_index() == 0, set()
    if len(set(hosts.gather(digest([folder.identity, table.seeds.tolist()])))) > 1:
        raise InputError("The hosts were given different sweeps. Run the same command on each.")
    with contextlib.ExitStack() as stack:
        with hosts.together():
            if not folder.manifest():
                # Tracing finds most mistakes, which must not leave a folder behind.
                for group in experiment.groups:
                    loop_of(group)
            if leads:
                stack.enter_context(folder.writing())
                known = folder.fill(table, repair=True)
        with hosts.together():
            known |= folder.fill(table, skip=known)
            # The size of a chunk can change how sums are rounded, so an interrupted sweep keeps its own.
            request = digest([table.seeds.tolist(), placement.platform])
            chunking = folder.manifest().get("chunking")
            if size or not chunking or chunking["request"] != request:
                chunking = {"request": request, "sizes": _chunk_sizes(experiment, table, placement, size)}
        chunking = hosts.gather(chunking)[0]
        with hosts.together():
            jobs = _jobs(experiment, table, placement, chunking["sizes"])
            if leads:
                folder.begin(table.layout, table.seeds, placement.devices, chunking)
        with hosts.together():
            if not folder.manifest():
                raise InputError(f"{folder.path} must be on a file system that all hosts share.")
        with hosts.together():
            known |= _run(jobs, table, folder, placement.workers, callback, progress)
        with hosts.together():
            folder.fill(table, skip=known)
            if not table.finished.all():
                raise InputError(f"Some chunks did not arrive in {folder.path}. Run the sweep again.")
            if leads:
                folder.finish(table)


def _chunk_sizes(experiment: Experiment, table: Table, placement: Placement, size: int | None) -> list[int]:
    """For each group, from the runs that are left."""
    sizes = []
    for group in experiment.groups:
        left = int(np.sum(~table.finished[group.points]))
        if size or not left:
            sizes.append(min(size or 1, left or len(table.seeds)))
        else:
            sizes.append(runs_per_chunk(placement, left, loop_of(group).run_bytes, jax.process_count()))
    return sizes


def _jobs(experiment: Experiment, table: Table, placement: Placement, sizes: list[int]) -> list[_Job]:
    """This host's share of the runs that are left, with their programs traced."""
    # From all runs, not those that are left, so that a resumed sweep has the same programs.
    jobs, one_core = [], 1 < placement.workers <= table.finished.size
    for group, size in zip(experiment.groups, sizes):
        places, columns = np.nonzero(~table.finished[group.points])
        if len(places):
            points, seeds = group.points[places], table.seeds[columns]
            driver = Driver(experiment, group, size, placement, one_core)
            jobs += [
                _Job(driver, points[i : i + size], seeds[i : i + size]) for i in range(0, len(seeds), size)
            ]
    return jobs[jax.process_index() :: jax.process_count()]


def _run(
    jobs: list[_Job],
    table: Table,
    folder: Folder | None,
    workers: int,
    callback: Callback | None,
    progress: bool | None,
) -> set[Path]:
    """Runs the jobs into `table`, and returns the files that were written."""
    layout, stop = table.layout, threading.Event()
    written: set[Path] = set()
    runs, strides = sum(len(job.seeds) for job in jobs), np.diff(layout.step, prepend=0).tolist()
    title = f"{layout.attrs['algorithm']} on {layout.attrs['env']}, {runs:,} runs"

    @float32()
    def work(job: _Job) -> Chunk | None:
        flight = Flight(*job)
        for _, stride in zip(flight.run(), strides):
            bar.advance(stride * len(job.seeds))
            if stop.is_set() and len(flight.rows) < len(strides):
                return None
        chunk = flight.chunk()
        if folder is not None:
            written.add(folder.write_chunk(chunk))
        return chunk

    with progress_bar(progress, title, runs * layout.step[-1]) as bar, ThreadPoolExecutor(workers) as pool:
        try:
            compile_all(
                [program for driver in dict.fromkeys(j.driver for j in jobs) for program in driver.programs]
            )
            bar.start()
            for chunk in _as_finished(pool, workers, work, jobs):
                table.add(chunk)
                if callback is not None:
                    callback(layout.by_run(chunk))
        finally:
            # After Ctrl-C or an error, the other workers stop at their next logging point.
            stop.set()
    return written


def _as_finished(
    pool: ThreadPoolExecutor, workers: int, work: Callable[[_Job], Any], jobs: list[_Job]
) -> Iterator[Any]:
    """`work` of each job. No more are handed out than there are workers, so an interruption ends them all."""
    waiting = iter(jobs)
    running: set[Future[Any]] = set()
    while running := running | {
        pool.submit(work, job) for job in itertools.islice(waiting, workers - len(running))
    }:
        finished, running = wait(running, return_when=FIRST_COMPLETED)
        yield from (future.result() for future in finished)
