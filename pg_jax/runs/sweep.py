"""`sweep`: every point of a grid on every seed, in chunks, over all cores, devices and hosts."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax._util.precision import float32
from pg_jax.algorithms.base import Algorithm
from pg_jax.runs.hosts import Hosts, together
from pg_jax.runs.jobs import Settings, chunk_sizes, jobs_left, run_jobs
from pg_jax.runs.placement import place
from pg_jax.runs.planning.experiment import CHECKPOINT_SECONDS, LOG_POINTS, Experiment, read_experiment
from pg_jax.runs.planning.unread import check_grid_is_read
from pg_jax.storage.checkpoints import Checkpoints, Entry
from pg_jax.storage.files import MANIFEST, read_path
from pg_jax.storage.folder import Folder, OwnedFolder, owning
from pg_jax.storage.identity import digest
from pg_jax.storage.results import Table

if TYPE_CHECKING:
    import xarray as xr

Callback = Callable[["xr.Dataset"], Any]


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
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    same_code: bool = False,
) -> "xr.Dataset":
    """Trains every point of `grid` on every seed. `train` describes the arguments that it shares.

    Args:
        seeds: A count, or the seed numbers. All points use the same ones, so comparisons are paired.
        grid: {setting: values} for all combinations, or a list of points [{setting: value}, ...]. Settings
            are those of `algorithm.settings()`, "env.<parameter>" and "algorithm". Values given as a
            dictionary are labelled by its keys.
        out: A folder for the results. The same call again goes on from what is in it.
        save_policies: Keep each run's last policy in `out`, for `load_policy`.
        callback: Called with each finished chunk, a `Dataset` [run, step].
        chunk_size: How many runs share one call of a program. By default, what fits the cache or memory.
        devices: This host's devices to use; by default all.

    Returns:
        `episode_return`, the other metrics and `steps_taken` as [grid axes..., seed, step], and `diverged`
        as [grid axes..., seed]. A list of points gives one axis, `point`.
    """
    with together() as hosts:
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
        table = Table(experiment.layout, experiment.read_seeds(seeds))
        size = None if chunk_size is None else checks.count("chunk_size", chunk_size)
        period = checks.number("checkpoint_seconds", checkpoint_seconds, 0, finite=False)
        settings = Settings(place(devices), size, period, callback, progress)
        if callback is not None and not callable(callback):
            raise InputError(f"callback must be a function of one chunk's results, not {callback!r}.")
        if out is None and (experiment.save_policies or hosts.count > 1):
            reason = "save_policies" if experiment.save_policies else "A sweep over several hosts"
            raise InputError(f"{reason} needs a folder: pass out=.")
        check_grid_is_read(experiment)

        if out is None:
            sizes = chunk_sizes(experiment, table, settings, hosts)
            run_jobs(
                jobs_left(experiment, table, settings.placement, sizes, []), table, None, settings, hosts
            )
        else:
            _run_in(
                read_path("out", out), checks.flag("same_code", same_code), experiment, table, settings, hosts
            )
    return table.dataset()


def _run_in(
    path: Path, same_code: bool, experiment: Experiment, table: Table, settings: Settings, hosts: Hosts
) -> None:
    """The first host holds the folder, and says which files are in it. So all agree on what is left."""
    identity = experiment.identity("sweep")
    if len(set(hosts.gather(digest([identity, table.seeds.tolist()])))) > 1:
        raise InputError("The hosts were given different sweeps. Run the same command and code on each.")
    with contextlib.ExitStack() as stack:
        owned = stack.enter_context(owning(path, identity, same_code)) if hosts.index == 0 else None
        stock, entries = (
            (None, []) if owned is None else _take_stock(owned, experiment, table, settings, hosts)
        )
        stock = hosts.gather(stock)[0]
        folder = owned or Folder(path, stock["stamp"])
        checkpoints = Checkpoints(folder)
        if owned is None:
            folder.wait_for([MANIFEST])
            folder.fill(table, folder.wait_for(stock["chunks"]))
            entries = checkpoints.entries(folder.wait_for(stock["checkpoints"]))
        jobs = jobs_left(experiment, table, settings.placement, stock["chunking"]["sizes"], entries)
        if len(set(hosts.gather(len(jobs)))) > 1:
            raise InputError(f"The hosts read different things in {path}. Run the sweep again.")

        written = hosts.gather(folder.names(run_jobs(jobs, table, checkpoints, settings, hosts)))
        others = [name for host, names in enumerate(written) if host != hosts.index for name in names]
        folder.fill(table, folder.wait_for(others))
        if not table.finished.all():
            raise InputError(f"Some chunks did not arrive whole in {path}. Run the sweep again.")
        if owned is not None and not owned.is_read_only:
            owned.finish(table)
            # A checkpoint outlives its chunk if its runs were cut into other chunks, or after a kill.
            for entry in entries:
                if table.places(*np.array(entry.runs).T)[1].all():
                    entry.path.unlink(missing_ok=True)
    hosts.gather(None)


def _take_stock(
    folder: OwnedFolder, experiment: Experiment, table: Table, settings: Settings, hosts: Hosts
) -> tuple[Any, list[Entry]]:
    """Fills `table` and records the sweep. Returns what the other hosts must know, and the checkpoints."""
    chunks = folder.fill(table, repair=not folder.is_read_only)
    if not table.finished.all():
        folder.require_writable()
    entries = [] if folder.is_read_only else Checkpoints(folder).entries(repair=True)
    # The size of a chunk can change how sums are rounded, so an interrupted sweep keeps its own.
    request, chunking = (
        digest([table.seeds.tolist(), settings.placement.platform]),
        folder.manifest.get("chunking"),
    )
    if settings.chunk_size or not chunking or chunking["request"] != request:
        chunking = {"request": request, "sizes": chunk_sizes(experiment, table, settings, hosts)}
    # Tracing finds the last mistakes, which must leave nothing that a corrected call would be refused for.
    jobs_left(experiment, table, settings.placement, chunking["sizes"], entries)
    folder.begin(table, settings.placement.devices, chunking)
    names = {"chunks": folder.names(chunks), "checkpoints": folder.names(entry.path for entry in entries)}
    return {"stamp": folder.stamp, "chunking": chunking, **names}, entries
