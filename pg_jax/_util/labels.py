"""Short names for estimators and other settings, in tables, legends and a grid's axes."""

import collections
import functools
import numbers
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from pg_jax._util.configured import Configured, configure


def label(value: Any) -> str:
    """A short name for a setting's value, such as "64x64" or "gae(lam=0.5)"."""
    if isinstance(value, functools.partial | Configured):
        value = configure(value)
        usual: Any = configure(value.function).settings
        changed = [
            f"{k}={label(v)}" for k, v in value.settings.items() if not np.array_equal(v, usual.get(k))
        ]
        return f"{value.name}({', '.join(changed)})" if changed else value.name
    if type(value) in (tuple, list):
        return "x".join(map(label, value)) or "none"
    if value is None or isinstance(value, str | numbers.Number | np.ndarray | jax.Array):
        return "none" if value is None else str(value)
    # A function has a __name__, and an algorithm a name.
    return getattr(value, "__name__", None) or getattr(value, "name", None) or type(value).__name__


def distinct_labels(values: Iterable[Any]) -> list[str]:
    """Each value's `label`. Of several with one label, the second gets " #2"."""
    labels: dict[str, None] = {}
    uses: collections.Counter[str] = collections.Counter()
    for name in map(label, values):
        unique = name
        while unique in labels:
            uses[name] += 1
            unique = f"{name} #{uses[name] + 1}"
        labels[unique] = None
    return list(labels)
