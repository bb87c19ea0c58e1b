"""Settings as JSON, so that two experiments can be compared and their difference named.

Code is only named here. What it does is in its fingerprint, which `code_differences` compares.
"""

import dataclasses
import enum
import functools
import hashlib
import json
import math
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

# The fingerprint of a whole update, with its settings. It changes with any part, and with pg_jax itself.
WHOLE = "whole update"


def describe(value: Any) -> Any:
    """`value` as JSON: plain values as they are, arrays by a digest, and objects by name."""
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, enum.Enum):
        return repr(value)
    if hasattr(type(value), "__array__") and hasattr(value, "dtype"):
        return _array(value)
    if isinstance(value, tuple | list):
        return [describe(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(describe, value), key=digest)
    if isinstance(value, Mapping):
        return {k if isinstance(k, str) else digest(describe(k)): describe(v) for k, v in value.items()}
    if isinstance(value, types.MethodType):
        return [describe(value.__func__), {"name": type(value.__self__).__name__}]
    fields = {f"{k} " if k in ("name", "code") else k: describe(v) for k, v in _fields(value).items()}
    return {"name": getattr(value, "__name__", type(value).__name__)} | fields


def digest(description: Any) -> str:
    """A short hash of a description."""
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:16]


def differences(old: Any, new: Any, path: str = "", *, names: bool, absent: bool) -> Iterator[str]:
    """A sentence for each place where two descriptions differ.

    Without `names`, a function or class may have been renamed. Without `absent`, a value may be on one side
    only, as a setting is that another release lacks.
    """
    if old == new:
        return
    # Format 1 gives some objects as text: a repr, or only the name if they came up before.
    is_text = not absent and isinstance(old, str) and isinstance(new, dict)
    if is_text and (old == new.get("name") or not old.isidentifier()):
        return
    within = functools.partial(differences, names=names, absent=absent)
    if isinstance(old, dict) and isinstance(new, dict) and (not names or old.get("name") == new.get("name")):
        for key in old | new:
            if key != "name" and (absent or (key in old and key in new)):
                yield from within(old.get(key), new.get(key), f"{path} > {key}" if path else key)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new) and _has_objects(old):
        for index, pair in enumerate(zip(old, new)):
            yield from within(*pair, f"{path}[{index}]")
    else:
        yield f"{path} was {briefly(old)} and is now {briefly(new)}"


def code_differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """The parts whose fingerprints differ. One of None could not be taken, and shows no difference."""
    pairs = {part: (old.get(part, ""), new.get(part, "")) for part in old | new}
    changed = [part for part, (was, now) in pairs.items() if was != now and None not in (was, now)]
    return [part for part in changed if part != WHOLE] or changed


def briefly(description: Any) -> str:
    """A description in a few words."""
    if isinstance(description, dict):
        return str(description.get("name", "set"))
    if isinstance(description, list):
        more = f", ... ({len(description)} in all)" if len(description) > 8 else ""
        return f"[{', '.join(map(briefly, description[:8]))}{more}]"
    return "unset" if description is None else str(description)


def _has_objects(items: list[Any]) -> bool:
    """Or too many items for `briefly` to show."""
    return len(items) > 8 or any(isinstance(item, dict | list) for item in items)


def _array(value: Any) -> Any:
    import jax

    is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    array = np.asarray(jax.random.key_data(value) if is_key else value)
    if array.ndim == 0 or array.dtype == object:
        return describe(array.tolist())
    return f"{array.dtype}{list(array.shape)} {hashlib.sha256(array.tobytes()).hexdigest()[:16]}"


def _fields(value: Any) -> dict[str, Any]:
    """The settings of a dataclass or of an object of gymnax's. Other objects may hold anything."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # A linen module's parent says where it was made, not what it does.
        return {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value) if f.name != "parent"}
    return getattr(value, "__dict__", {}) if type(value).__module__.startswith("gymnax.") else {}
