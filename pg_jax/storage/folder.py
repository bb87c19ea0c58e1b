"""The results folder. docs/results-format.md describes it."""

import contextlib
import importlib.metadata
import io
import json
import platform
import warnings
from collections.abc import Container, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import numpy as np

import pg_jax
from pg_jax._util.checks import InputError
from pg_jax.storage import files
from pg_jax.storage.identity import differences, digest
from pg_jax.storage.results import Chunk, Layout, Table

if TYPE_CHECKING:
    import xarray as xr

MANIFEST, RESULTS, COMPARISON, CHUNKS = "experiment.json", "results.nc", "comparison.json", "chunks"
VALUES, POLICY = "values/", "policy/"

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "gymnax", "numpy")
_MOST_DIFFERENCES = 8


class Occupied(InputError):
    """A folder that holds something other than this experiment."""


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
    Folder(path, manifest["configuration"]).fill(table)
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


def read_manifest(path: Path) -> dict[str, Any]:
    """A folder's experiment.json."""
    if not (path / MANIFEST).is_file():
        problem = f"has no {MANIFEST}" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}. Name a folder that was the `out` of a sweep or a run.")
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        version = manifest["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path / MANIFEST} is damaged or not from pg_jax. Choose another folder."
        ) from error
    files.check_version(path, version)
    return manifest


def chunk_files(path: Path) -> list[Path]:
    """The chunk files of a folder."""
    return sorted((path / CHUNKS).glob("[0-9]*.npz"))


class Folder:
    """The folder of one experiment, which `identity` describes."""

    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        self.path = path
        self.identity = json.loads(json.dumps(identity))
        self._stamp = digest(self.identity)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Makes this process the one writer, with a lock that the system lifts if the process dies."""
        self.manifest()
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(filelock.FileLock(self.path / ".lock", blocking=False))
            except filelock.Timeout:
                raise InputError(
                    f"Another sweep or run is writing to {self.path}. Wait for it, or choose another folder."
                ) from None
            for folder in (self.path, self.path / CHUNKS):
                for partial in folder.glob(files.TEMPORARY):
                    partial.unlink()
            try:
                yield
            except OSError as error:
                error.add_note(f"What was finished is safe in {self.path}. The same call goes on from there.")
                raise

    def manifest(self) -> dict[str, Any]:
        """What the folder says of this experiment; nothing if it is new. Any other folder is refused."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, but `out` names a folder.")
        if not (self.path / MANIFEST).exists():
            if other := next(self.path.glob("[!.]*"), None):
                raise Occupied(
                    f"{self.path} holds other files, such as {other.name}, and no {MANIFEST}. Choose a new "
                    "or empty folder."
                )
            return {}
        manifest = read_manifest(self.path)
        if found := list(differences(manifest["configuration"], self.identity)):
            more = len(found) - _MOST_DIFFERENCES
            lines = found[:_MOST_DIFFERENCES] + ([f"and {more} more"] if more > 0 else [])
            python = manifest["machines"][0]["python"]
            if python.split(".")[:2] != platform.python_version().split(".")[:2]:
                lines.append(f"(it was begun with Python {python}, which compiles the same code differently)")
            raise Occupied(
                f"{self.path} holds a different experiment:\n  "
                + "\n  ".join(lines)
                + "\nChoose another folder."
            )
        return manifest

    def begin(self, layout: Layout, seeds: np.ndarray, devices: Any, chunking: Any = None) -> None:
        """Records the experiment, with these seeds and this machine beside any earlier ones."""
        old = self.manifest()
        machine = {
            "python": platform.python_version(),
            "pg_jax": pg_jax.__version__,
            **{name: importlib.metadata.version(name) for name in _LIBRARIES},
            "platform": devices[0].platform,
            "device": devices[0].device_kind,
            "devices": len(devices),
        }
        machines = old.get("machines", [])
        manifest = {
            "format_version": files.FORMAT_VERSION,
            "configuration": self.identity,
            "machines": machines if machine in machines else [*machines, machine],
            "chunking": chunking,
            "layout": vars(layout),
            "seeds": list(dict.fromkeys([*old.get("seeds", []), *seeds.tolist()])),
        }
        if manifest != old:
            with files.replacing(self.path / MANIFEST) as file:
                file.write(json.dumps(manifest, indent=1).encode())

    def fill(self, table: Table, skip: Container[Path] = (), repair: bool = False) -> set[Path]:
        """Adds the stored chunks to `table`, and returns their files.

        Damaged ones are passed over. With `repair`, policies are checked too, and damaged files are removed.
        """
        whole = set()
        for path in chunk_files(self.path):
            if path in skip:
                continue
            try:
                arrays = files.read_arrays(path, lambda name: repair or not name.startswith(POLICY))
            except files.DamagedFile as error:
                warnings.warn(f"{error} Its runs count as not done.", stacklevel=2)
                if repair:
                    path.unlink()
                continue
            if arrays.get("experiment") != self._stamp:
                raise InputError(f"{path} belongs to a different experiment. Move it out of the folder.")
            values = {k.removeprefix(VALUES): x for k, x in arrays.items() if k.startswith(VALUES)}
            table.add(Chunk(arrays["points"], arrays["seeds"], values))
            whole.add(path)
        return whole

    def write_chunk(self, chunk: Chunk) -> Path:
        """Stores a chunk, under the name of its first run and its length."""
        arrays = {"experiment": self._stamp, "points": chunk.points, "seeds": chunk.seeds, **chunk.policies}
        arrays |= {VALUES + name: values for name, values in chunk.values.items()}
        path = self.path / CHUNKS / f"{chunk.points[0]}-{chunk.seeds[0]}-{len(chunk.seeds)}.npz"
        files.write_arrays(path, arrays)
        return path

    def finish(self, table: Table) -> None:
        """Writes results.nc, with the folder's other seeds beside those of `table`."""
        seeds = np.array(self.manifest()["seeds"])
        if not np.array_equal(seeds, table.seeds):
            table = Table(table.layout, seeds)
            self.fill(table)
        # Made in memory: HDF5 does not fail cleanly on a full disk.
        content = io.BytesIO()
        table.dataset().to_netcdf(content, engine="h5netcdf")
        with files.replacing(self.path / RESULTS) as file:
            file.write(content.getbuffer())
