"""Settings as dataclass fields that know how to read what a user gives for them."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Annotated, Any

from flax import struct

from pg_jax._util import checks

Reader = Callable[[str, Any], Any]

# For the keyword settings of a function: `configure` reads a value with the reader in its annotation.
Fraction = Annotated[float, functools.partial(checks.number, low=0, high=1)]
Ceiling = Annotated[float, functools.partial(checks.number, low=0, finite=False)]
Weight = Annotated[float, functools.partial(checks.number, low=0)]
Count = Annotated[int, checks.count]


def setting(default: Any, read: Reader, static: bool = True) -> Any:
    """A field that users can set. `read(name, value)` checks and converts the value."""
    return struct.field(pytree_node=not static, default=default, metadata={"read": read})


def real(default: float | None, low: float = 0, high: float = math.inf, *, finite: bool = True) -> Any:
    """A float, which is a leaf and so sweeps in one compile. It may be infinite if its default is."""
    finite = finite and not math.isinf(default or 0)
    return setting(default, functools.partial(checks.number, low=low, high=high, finite=finite), static=False)


def whole(default: int | None, low: int = 1) -> Any:
    """A count, which is static."""
    return setting(default, functools.partial(checks.count, low=low))


def switch(default: bool) -> Any:
    """A boolean, which is static."""
    return setting(default, checks.flag)


def one_of(default: str, known: Any) -> Any:
    """A name, which is static."""
    return setting(default, lambda name, value: checks.choice(name, value, known))


def readers(part: Any) -> dict[str, Reader]:
    """The settings of a dataclass, each with its reader."""
    return {f.name: f.metadata["read"] for f in dataclasses.fields(part) if "read" in f.metadata}


def widths(name: str, value: Any) -> tuple[int, ...]:
    """Layer widths from (64, 64), [64, 64], 64, "64x64" or "64,64"; () or "none" for no hidden layer."""
    if checks.is_none(value):
        return ()
    if isinstance(value, str):
        value = value.strip("()[] ").lower().replace("x", ",").replace(",", " ").split()
    return tuple(checks.count(name, width) for width in (value if hasattr(value, "__iter__") else [value]))
