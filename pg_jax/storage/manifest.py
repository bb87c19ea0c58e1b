"""A folder's experiment.json: reading it, and whether it is of the experiment at hand."""

import importlib.metadata
import json
from pathlib import Path
from typing import Any, NamedTuple

import pg_jax
from pg_jax._util.checks import InputError
from pg_jax.storage import files
from pg_jax.storage.files import MANIFEST
from pg_jax.storage.identity import WHOLE, code_differences, differences, digest

# With another version of one of these, the same code may trace to another program.
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "gymnax", "numpy")
_MOST_DIFFERENCES = 8

_CONFIGURATION = (
    *("call", "algorithm", "env", "env_params", "grid axes", "grid", "grid labels", "grid points"),
    *("steps", "log_points", "eval_episodes", "eval_greedy", "probes", "save_policies"),
)
_ENTRIES: dict[str, Any] = {
    "configuration": dict.fromkeys(_CONFIGURATION, object) | {"settings": dict},
    "machines": list,
    "chunking": dict | None,
    "layout": {"coordinates": dict, "listed": int, "step": list, "probe": list, "attrs": dict},
    "seeds": list,
}
_SINCE_FORMAT_2: dict[str, Any] = {"stamp": str, "code": dict, "versions": dict}


class Occupied(InputError):
    """A folder that holds something other than this experiment."""


class Identity(NamedTuple):
    """What a folder's results depend on: settings as JSON, and each part's fingerprint or None."""

    configuration: dict[str, Any]
    code: dict[str, str | None]


def versions() -> dict[str, str]:
    """Of pg_jax and the libraries that its programs are made of."""
    return {"pg_jax": pg_jax.__version__} | {name: importlib.metadata.version(name) for name in _LIBRARIES}


def read_manifest(folder: Path) -> dict[str, Any]:
    """A folder's experiment.json. One of format 1 gets the `stamp` that its chunks carry."""
    path = folder / MANIFEST
    if not path.is_file():
        problem = f"has no {MANIFEST}" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {problem}. Name a folder that was the `out` of a sweep or a run.")
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise _damaged(path, "is not JSON") from error
    _require(path, manifest, {"format_version": int})
    files.check_version(path, manifest["format_version"])
    _require(path, manifest, _ENTRIES | (_SINCE_FORMAT_2 if manifest["format_version"] > 1 else {}))
    if manifest["chunking"] is not None:
        _require(path, manifest["chunking"], {"request": str, "sizes": list})
    if (
        not manifest["machines"]
        or not manifest["seeds"]
        or manifest["layout"].keys() != _ENTRIES["layout"].keys()
    ):
        raise _damaged(path, "has no machines, no seeds or an unknown layout")
    return {"stamp": digest(manifest["configuration"])} | manifest


def require_same(folder: Path, manifest: dict[str, Any], identity: Identity, same_code: bool) -> None:
    """Refuses another experiment. Where the code cannot be confirmed, `same_code` vouches for it."""
    changed = code_differences(manifest.get("code", identity.code), identity.code)
    doubt = _doubt(manifest, identity, changed)
    is_alike = "code" in manifest and not _upgrades(manifest)
    old, new = manifest["configuration"], identity.configuration
    found = list(differences(old, new, names=bool(changed or doubt), absent=is_alike))
    if is_alike:
        found += [f"the code of the {part} has changed" for part in changed if part != WHOLE or not found]
    if found:
        more = len(found) - _MOST_DIFFERENCES
        lines = found[:_MOST_DIFFERENCES] + ([f"and {more} more"] if more > 0 else [])
        raise Occupied(
            "\n  ".join([f"{folder} holds a different experiment:", *lines]) + "\nChoose another folder."
        )
    if doubt and not same_code:
        raise InputError(
            f"{folder} has these settings, but pg_jax cannot confirm that it has this code: {doubt}. If your "
            "code is unchanged, pass same_code=True (--same-code) to go on. Or choose another folder."
        )


def _doubt(manifest: dict[str, Any], identity: Identity, changed: list[str]) -> str | None:
    if "code" not in manifest:
        return "it is of format 1, which holds no fingerprints"
    upgrades = _upgrades(manifest)
    if upgrades and (changed or "pg_jax" in upgrades):
        return f"it was written with {', '.join(f'{name} {old}' for name, old in upgrades.items())}"
    hidden = [part for code in (manifest["code"], identity.code) for part in code if code[part] is None]
    return f"the {hidden[0]} runs Python that no trace shows, as in a callback" if hidden else None


def _upgrades(manifest: dict[str, Any]) -> dict[str, str]:
    """The versions that the fingerprints were taken with, where today's differ."""
    return dict(manifest.get("versions", {}).items() - versions().items())


def _require(path: Path, found: Any, entries: dict[str, Any]) -> None:
    for key, kind in entries.items():
        if not isinstance(found, dict) or key not in found:
            raise _damaged(path, f"lacks {key!r}")
        if isinstance(kind, dict):
            _require(path, found[key], kind)
        elif not isinstance(found[key], kind):
            raise _damaged(path, f"has {found[key]!r:.40} as {key!r}")


def _damaged(path: Path, problem: str) -> InputError:
    return InputError(
        f"{path} is damaged or not from pg_jax: it {problem}. Restore it, or choose another folder."
    )
