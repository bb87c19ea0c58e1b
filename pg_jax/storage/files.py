"""Files that are whole or absent, and hold no pickles."""

import contextlib
import errno
import io
import os
import uuid
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pg_jax._util.checks import InputError

FORMAT_VERSION = 2
TEMPORARY = ".*.partial"
MANIFEST, RESULTS, CHUNKS, CHECKPOINTS, LOCK = (
    "experiment.json",
    "results.nc",
    "chunks",
    "checkpoints",
    ".lock",
)

# The record that ends a zip file, and where in it the members are counted.
_END, _COUNT, _MANY = 22, slice(10, 12), 0xFFFF


class DamagedFile(InputError):
    """A file that is cut off, or whose checksums are wrong."""


def read_path(name: str, path: Any) -> Path:
    """`path` with `~` expanded."""
    if not isinstance(path, str | os.PathLike) or not str(path).strip():
        raise InputError(f"{name} must be a path, but is {path!r}.")
    return Path(path).expanduser()


@contextlib.contextmanager
def replacing(path: Path, own: bool = False) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole, so that no kill or full disk leaves half.

    Only a results folder may write its `own` files.
    """
    if not own:
        _refuse_own(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(TEMPORARY.replace("*", uuid.uuid4().hex))
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_arrays(path: Path, arrays: dict[str, Any], own: bool = False) -> None:
    """As one .npz file, whose members have checksums."""
    with replacing(path, own) as file:
        np.savez(file, format_version=FORMAT_VERSION, **arrays)


def read_arrays(path: Path, wanted: Callable[[str], bool] = lambda name: True) -> dict[str, np.ndarray]:
    """The wanted arrays of a file from `write_arrays`."""
    with path.open("rb") as file:
        try:
            arrays = _members(file, lambda name: name == "format_version" or wanted(name))
            version = int(arrays.pop("format_version"))
        except Exception as error:
            # A damaged offset gives EINVAL. Other errors of the system say nothing about the file.
            if isinstance(error, MemoryError) or getattr(error, "errno", None) not in (None, errno.EINVAL):
                raise
            raise DamagedFile(f"{path} is cut off, damaged or not from pg_jax.") from error
    check_version(path, version)
    return arrays


def read_or_pass_over(
    path: Path, wanted: Callable[[str], bool], repair: bool
) -> dict[str, np.ndarray] | None:
    """`read_arrays`, or None for a damaged file. With `repair` it is renamed, so as to be kept."""
    try:
        return read_arrays(path, wanted)
    except DamagedFile as error:
        aside = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.damaged")
        kept = f" It is kept as {path.rename(aside).name}." if repair else ""
        warnings.warn(f"{error} Its work counts as not done.{kept}", stacklevel=2)
        return None


def as_type(stored: np.ndarray, dtype: Any) -> np.ndarray:
    """NumPy stores types that it does not know, such as bfloat16, as bare bytes."""
    return stored.view(dtype) if stored.dtype.kind == "V" else stored


def check_version(path: Path, version: Any) -> None:
    """Refuses a format that this release does not know."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {version}, but this pg_jax reads 1 to {FORMAT_VERSION}. Upgrade it."
        )


def _members(file: BinaryIO, wanted: Callable[[str], bool]) -> dict[str, np.ndarray]:
    """The list of members has no checksum, so it is held against their count and their own headers."""
    file.seek(-_END, os.SEEK_END)
    count = int.from_bytes(file.read()[_COUNT], "little")
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        if min(len(archive.infolist()), _MANY) != count:
            raise zipfile.BadZipFile("Members are missing.")
        for member in archive.infolist():
            with archive.open(member) as content:
                if wanted(name := member.filename.removesuffix(".npy")):
                    arrays[name] = np.load(io.BytesIO(content.read()), allow_pickle=False)
    return arrays


def _refuse_own(path: Path) -> None:
    place = path.resolve()
    for part in (place, *place.parents):
        if part.name in (MANIFEST, RESULTS, CHUNKS, CHECKPOINTS, LOCK) and (part.parent / MANIFEST).is_file():
            raise InputError(f"{path} is part of the results in {part.parent}. Choose another name.")
