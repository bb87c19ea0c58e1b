"""The results folder. docs/results-format.md describes it."""

import contextlib
import io
import json
import os
import platform
import time
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import numpy as np

from pg_jax._util.checks import InputError
from pg_jax.storage import files
from pg_jax.storage.files import CHECKPOINTS, CHUNKS, LOCK, MANIFEST, RESULTS
from pg_jax.storage.identity import digest
from pg_jax.storage.manifest import Identity, Occupied, read_manifest, require_same, versions
from pg_jax.storage.results import Chunk, Layout, Table

if TYPE_CHECKING:
    import xarray as xr

COMPARISON = "comparison.json"
VALUES, POLICY = "values/", "policy/"

# NFS remembers for up to 60 s that a file was not there.
_WAIT_SECONDS = 90


def load(path: Any) -> "xr.Dataset":
    """The results in a folder of `sweep` or `train`, or in its results.nc, as `sweep` returns them.

    Metrics are [grid axes..., seed, step]. A folder can be read while it is being written. Runs that are not
    in it yet are NaN, and a variable `finished` [grid axes..., seed] then marks the others.
    """
    path = files.read_path("path", path)
    if path.is_file() and path.suffix == ".nc":
        import xarray as xr

        return xr.load_dataset(path, engine="h5netcdf")
    manifest = read_manifest(path)
    table = Table(Layout(**manifest["layout"]), np.array(manifest["seeds"]))
    Folder(path, manifest["stamp"]).fill(table)
    if not table.finished.all():
        warnings.warn(
            f"{path} holds {table.finished.sum():,} of {table.finished.size:,} runs. The same call again "
            "runs the others.",
            stacklevel=2,
        )
    return table.dataset()


def as_results(results: Any) -> "xr.Dataset":
    """From a `Dataset`, a `Run` or a folder, always with a seed dimension."""
    import xarray as xr

    results = getattr(results, "curves", results)
    if isinstance(results, xr.DataArray):
        results = results.to_dataset(name=results.name or "value")
    dataset = results if isinstance(results, xr.Dataset) else load(results)
    return dataset.expand_dims("seed") if "seed" in dataset.coords and "seed" not in dataset.dims else dataset


def chunk_files(path: Path) -> list[Path]:
    """The chunk files of a folder."""
    return sorted((path / CHUNKS).glob("[0-9]*.npz"))


class Folder:
    """The folder of one experiment, whose chunks and checkpoints all carry `stamp`."""

    def __init__(self, path: Path, stamp: str) -> None:
        self.path, self.stamp = path, stamp
        self.is_read_only = path.exists() and not os.access(path, os.W_OK)

    def fill(self, table: Table, paths: Iterable[Path] | None = None, repair: bool = False) -> list[Path]:
        """Adds the chunks in `paths`, by default all, to `table`, and returns the files that are whole.

        Damaged ones are passed over. With `repair`, policies are checked too, and damaged files renamed.
        """
        whole = []
        for path in chunk_files(self.path) if paths is None else paths:
            arrays = files.read_or_pass_over(path, lambda name: repair or not name.startswith(POLICY), repair)
            if arrays is not None:
                self.require_own(path, arrays)
                values = {k.removeprefix(VALUES): x for k, x in arrays.items() if k.startswith(VALUES)}
                table.add(Chunk(arrays["points"], arrays["seeds"], values))
                whole.append(path)
        return whole

    def require_own(self, path: Path, arrays: dict[str, np.ndarray]) -> None:
        """Refuses a file of another experiment."""
        if arrays.get("experiment") != self.stamp:
            raise InputError(f"{path} belongs to a different experiment. Move it out of the folder.")

    def require_writable(self) -> None:
        """For when there is work left."""
        if self.is_read_only:
            raise InputError(f"{self.path} is read-only, and not finished. Copy it to where you can write.")

    def wait_for(self, names: Iterable[str]) -> list[Path]:
        """The paths of files that another host has written, once this one sees them."""
        paths, deadline = [self.path / name for name in names], time.monotonic() + _WAIT_SECONDS
        for path in paths:
            while not path.exists():
                if time.monotonic() > deadline:
                    raise InputError(
                        f"Another host wrote {path}, and this one has not seen it in {_WAIT_SECONDS} s. "
                        "`out` must be on a file system that all hosts share."
                    )
                time.sleep(0.2)
        return paths

    def names(self, paths: Iterable[Path]) -> list[str]:
        """For `wait_for` on another host, which may have the folder at another path."""
        return [str(path.relative_to(self.path)) for path in paths]

    def write_chunk(self, chunk: Chunk) -> Path:
        """Stores a chunk, under the name of its first run and its length."""
        arrays = {"experiment": self.stamp, "points": chunk.points, "seeds": chunk.seeds, **chunk.policies}
        arrays |= {VALUES + name: values for name, values in chunk.values.items()}
        path = self.path / CHUNKS / f"{chunk.points[0]}-{chunk.seeds[0]}-{len(chunk.seeds)}.npz"
        files.write_arrays(path, arrays, own=True)
        return path


class OwnedFolder(Folder):
    """The folder as its one writer has it. `manifest` is what it said when it was opened; {} if it is new."""

    def __init__(self, path: Path, identity: Identity, same_code: bool) -> None:
        self.identity = Identity(*json.loads(json.dumps(identity)))
        self.manifest = _manifest_of(path, self.identity, same_code)
        super().__init__(path, self.manifest.get("stamp") or digest(self.identity))

    def begin(self, table: Table, devices: Any, chunking: Any = None) -> None:
        """Records the experiment and this machine, with the seeds of `table` and those that have runs."""
        if self.is_read_only:
            return
        machine: dict[str, Any] = {"python": platform.python_version(), **versions()}
        machine |= {
            "platform": devices[0].platform,
            "device": devices[0].device_kind,
            "devices": len(devices),
        }
        machines, seeds = self.manifest.get("machines", []), table.seeds.tolist()
        kept = set(seeds)
        if not kept.issuperset(self.manifest.get("seeds", [])):
            kept |= self._stored_seeds()
        manifest = {
            "format_version": files.FORMAT_VERSION,
            "stamp": self.stamp,
            **self.identity._asdict(),
            "versions": versions(),
            "machines": machines if machine in machines else [*machines, machine],
            "chunking": chunking,
            "layout": vars(table.layout),
            "seeds": [x for x in dict.fromkeys([*self.manifest.get("seeds", []), *seeds]) if x in kept],
        }
        if manifest != self.manifest:
            with files.replacing(self.path / MANIFEST, own=True) as file:
                file.write(json.dumps(manifest, indent=1).encode())
        self.manifest = manifest

    def finish(self, table: Table) -> None:
        """Writes results.nc, with the folder's other seeds beside those of `table`."""
        if self.is_read_only:
            return
        seeds = np.array(self.manifest["seeds"])
        if not np.array_equal(seeds, table.seeds):
            table = Table(table.layout, seeds)
            self.fill(table)
        # Made in memory: HDF5 does not fail cleanly on a full disk.
        content = io.BytesIO()
        table.dataset().to_netcdf(content, engine="h5netcdf")
        with files.replacing(self.path / RESULTS, own=True) as file:
            file.write(content.getbuffer())

    def _stored_seeds(self) -> set[int]:
        found = (
            files.read_or_pass_over(x, lambda name: name == "seeds", True) for x in chunk_files(self.path)
        )
        return {seed for arrays in found if arrays for seed in arrays["seeds"].tolist()}


@contextlib.contextmanager
def owning(path: Path, identity: Identity, same_code: bool) -> Iterator[OwnedFolder]:
    """Makes this process the one writer, with a lock that the system lifts if the process dies."""
    # Before the lock too, so that a folder that is refused is not touched.
    folder = OwnedFolder(path, identity, same_code)
    if folder.is_read_only:
        yield folder
        return
    path.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(path / LOCK, blocking=False))
        except filelock.Timeout:
            raise InputError(
                f"Another sweep or run is writing to {path}. Wait for it, or choose another folder. If none "
                f"is, a killed one has left its mark on a file system without flock: remove {path / LOCK}."
            ) from None
        for place in (path, path / CHUNKS, path / CHECKPOINTS):
            for partial in place.glob(files.TEMPORARY):
                partial.unlink()
        try:
            yield OwnedFolder(path, identity, same_code)
        except OSError as error:
            error.add_note(f"What was stored is safe in {path}. The same call goes on from there.")
            raise


def _manifest_of(path: Path, identity: Identity, same_code: bool) -> dict[str, Any]:
    """What the folder says of this experiment; nothing if it is new. Any other folder is refused."""
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file, but `out` names a folder.")
    if not (path / MANIFEST).exists():
        if other := next(path.glob("[!.]*"), None):
            raise Occupied(
                f"{path} holds other files, such as {other.name}, and no {MANIFEST}. Choose a new or empty "
                "folder."
            )
        return {}
    manifest = read_manifest(path)
    require_same(path, manifest, identity, same_code)
    return manifest
