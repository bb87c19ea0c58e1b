"""Reading what users type: numbers, counts and names, with errors that name the cause."""

import difflib
import math
from collections.abc import Iterable
from typing import Any

_FLOAT32_MAX = 3.4028234663852886e38


class InputError(ValueError):
    """A mistake in what the caller passed. The command line prints it without a traceback."""


def number(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, finite: bool = True
) -> float:
    """`value` as a float in [low, high]. Text such as "3e-4" counts; NaN and booleans do not.

    Unless `finite` is off, neither does a number that is infinite in float32.
    """
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if math.isnan(result):
        raise InputError(f"{name} must be a number, but is {value!r}.")
    if not low <= result <= high:
        bounds = f"at least {low:g}" if high == math.inf else f"in [{low:g}, {high:g}]"
        raise InputError(f"{name} must be {bounds}, but is {value}.")
    if finite and abs(result) > _FLOAT32_MAX:
        raise InputError(f"{name} must be finite in float32, but is {value}.")
    return result


def count(name: str, value: Any, low: int = 1) -> int:
    """`value` as a whole number of at least `low`: 500000, 5e5 and "500_000" are the same."""
    result = number(name, value, low)
    if not result.is_integer():
        raise InputError(f"{name} must be a whole number, but is {value}.")
    return int(result)


def optional_count(name: str, value: Any) -> int | None:
    """A `count`, or None."""
    return None if is_none(value) else count(name, value)


def is_none(value: Any) -> bool:
    """None, as given in Python or typed on the command line."""
    return value is None or (isinstance(value, str) and value.strip().lower() == "none")


def flag(name: str, value: Any) -> bool:
    """`value` as a boolean: True, 1 and "true" are the same."""
    return choice(name, str(value), ["true", "false", "1", "0"]) in ("true", "1")


def choice(kind: str, name: Any, known: Iterable[str]) -> str:
    """The entry of `known` that `name` means, whatever its letter case and with - for _."""
    by_spelling = {plain(entry): entry for entry in known}
    if plain(name) in by_spelling:
        return by_spelling[plain(name)]
    nearest = [entry for entry in by_spelling if entry.endswith(f".{plain(name)}")]
    nearest = nearest or difflib.get_close_matches(plain(name), by_spelling, n=1, cutoff=0.5)
    hint = f" Did you mean {by_spelling[nearest[0]]!r}?" if nearest else ""
    raise InputError(f"Unknown {kind} {name!r}.{hint} Known: {', '.join(by_spelling.values()) or 'none'}.")


def plain(name: Any) -> str:
    """The spelling by which names are compared."""
    return str(name).strip().lower().replace("-", "_")
