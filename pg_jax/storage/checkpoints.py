"""Checkpoints of a chunk of runs: their whole state, and what they have logged."""

import shutil
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pg_jax.storage import files
from pg_jax.storage.folder import Folder
from pg_jax.storage.identity import digest
from pg_jax.storage.results import Values

STATE, ROWS, SUMS = "state/", "rows/", "sums"

_KEPT = 2
_HEADER = ("experiment", "points", "seeds", "done")

Run = tuple[int, int]  # a point and a seed


class Checkpoint(NamedTuple):
    """N runs after `done` updates, or for whole episodes steps; None stands for their last logging point.

    `arrays`, each [N, ...], are the state's leaves, the logged rows, and the sums of the open interval.
    """

    done: int | None
    arrays: Values


class Entry(NamedTuple):
    """A checkpoint's file, and the runs in it."""

    path: Path
    runs: list[Run]
    done: int


class Checkpoints:
    """Those of one folder. The last two of each chunk are kept."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self.path = folder, folder.path / files.CHECKPOINTS

    def entries(self, paths: Iterable[Path] | None = None, repair: bool = False) -> list[Entry]:
        """The whole ones among `paths`, by default all, the furthest on first. See `Folder.fill`."""
        found = []
        for path in sorted(self.path.glob("[0-9]*.npz") if paths is None else paths):
            arrays = files.read_or_pass_over(path, lambda name: repair or name in _HEADER, repair)
            if arrays is not None:
                self.folder.require_own(path, arrays)
                found.append(Entry(path, runs_of(arrays["points"], arrays["seeds"]), int(arrays["done"])))
        return sorted(found, key=lambda entry: -entry.done)

    def read(self, entry: Entry, runs: list[Run]) -> Checkpoint:
        """Of some of the entry's runs."""
        places = {run: place for place, run in enumerate(entry.runs)}
        arrays = files.read_arrays(entry.path, lambda name: name not in _HEADER)
        return Checkpoint(entry.done, {name: x[[places[run] for run in runs]] for name, x in arrays.items()})

    def write(self, runs: list[Run], checkpoint: Checkpoint) -> None:
        """Stores it, and then removes those of the same runs that are older than the one before."""
        points, seeds = np.array(runs).T
        header = {"experiment": self.folder.stamp, "points": points, "seeds": seeds, "done": checkpoint.done}
        files.write_arrays(
            self.path / f"{_name(runs)}-{checkpoint.done}.npz", header | checkpoint.arrays, own=True
        )
        self.remove(runs, kept=_KEPT)

    def remove(self, runs: list[Run], kept: int = 0) -> None:
        """All but the last `kept` of exactly these runs."""
        paths = sorted(
            self.path.glob(f"{_name(runs)}-*.npz"), key=lambda path: -int(path.stem.split("-")[-1])
        )
        for path in paths[kept:]:
            path.unlink()

    def last_of_seed(self, seed: int) -> Checkpoint | None:
        """The last whole one that `train` made of `seed`, if there is one."""
        runs = [(0, seed)]
        entries = self.entries(self.path.glob(f"{_name(runs)}-*.npz"), repair=not self.folder.is_read_only)
        return self.read(entries[0], runs) if entries else self._last_of_format_1(seed)

    def _last_of_format_1(self, seed: int) -> Checkpoint | None:
        path = self.path / f"seed-{seed}"
        for point in sorted((int(x.name) for x in path.glob("[0-9]*") if x.name.isdigit()), reverse=True):
            try:
                item = _restored(path / str(point))
            except (ValueError, FileNotFoundError, KeyError):
                warnings.warn(
                    f"Checkpoint {point} in {path} cannot be read, and is passed over.", stacklevel=2
                )
                continue
            state = {STATE + index: np.asarray(leaf)[None] for index, leaf in item["state"].items()}
            return Checkpoint(None, state | {ROWS + k: np.swapaxes(x, 0, 1) for k, x in item["rows"].items()})
        return None


def runs_of(points: np.ndarray, seeds: np.ndarray) -> list[Run]:
    """As pairs."""
    return list(zip(points.tolist(), seeds.tolist()))


def _name(runs: list[Run]) -> str:
    return f"{runs[0][0]}-{runs[0][1]}-{len(runs)}-{digest(runs)[:8]}"


def _restored(path: Path) -> Any:
    import jax
    import orbax.checkpoint as ocp

    # A run belongs to one host, and must not wait for others.
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(host, active_processes={host})
    options = ocp.CheckpointManagerOptions(create=False, multiprocessing_options=alone)
    # From a copy: Orbax takes brackets in a path for a pattern, and tidies the folder that it is given.
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(path, Path(copy, "0"))
        with ocp.CheckpointManager(copy, options=options) as manager:
            return manager.restore(0, args=ocp.args.PyTreeRestore())
