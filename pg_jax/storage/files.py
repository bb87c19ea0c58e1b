"""Files that are whole or absent, and hold no pickles."""

import contextlib
import os
import uuid
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pg_jax._util.checks import InputError

FORMAT_VERSION = 1
TEMPORARY = ".*.partial"


class DamagedFile(InputError):
    """A file that is cut off, or whose checksums are wrong."""


def read_path(name: str, path: Any) -> Path:
    """`path` with `~` expanded."""
    if not isinstance(path, str | os.PathLike) or not str(path).strip():
        raise InputError(f"{name} must be a path, but is {path!r}.")
    return Path(path).expanduser()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole, so that no kill or full disk leaves half."""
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


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    """As one .npz file, whose members have checksums."""
    with replacing(path) as file:
        np.savez(file, format_version=FORMAT_VERSION, **arrays)


def read_arrays(path: Path, wanted: Callable[[str], bool] = lambda name: True) -> dict[str, np.ndarray]:
    """The wanted arrays of a file from `write_arrays`."""
    with path.open("rb") as file:
        try:
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
            version = int(archive["format_version"])
            arrays = {name: archive[name] for name in archive.files if wanted(name)}
        except (zipfile.BadZipFile, ValueError, EOFError, KeyError, NotImplementedError) as error:
            raise DamagedFile(f"{path} is cut off, damaged or not from pg_jax.") from error
    check_version(path, version)
    return arrays


def check_version(path: Path, version: Any) -> None:
    """Refuses a format that this release does not know."""
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, but this pg_jax reads only {FORMAT_VERSION}. Upgrade it."
        )
