"""Reading a sweep's grid into named columns, with one label for each value."""

import collections
import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from pg_jax._util.checks import InputError
from pg_jax._util.labels import distinct_labels, label

MOST_RUNS = 10_000_000


@dataclasses.dataclass(frozen=True)
class Column:
    """One setting over all P points. `index` [P] picks from `values`, and is -1 where a point is silent."""

    values: list[Any]
    labels: list[Any]
    index: np.ndarray

    @functools.cached_property
    def numbers(self) -> np.ndarray | None:
        """The values as float64, if all of them are numbers."""
        return np.array(self.values, np.float64) if all(map(_is_number, self.values)) else None


@dataclasses.dataclass(frozen=True)
class Grid:
    """`size` points: every combination of the columns' values, or, if `listed`, the points as given."""

    columns: dict[str, Column]
    size: int
    listed: bool

    def changes(self, point: int) -> dict[str, Any]:
        """The settings of one point."""
        return {name: c.values[c.index[point]] for name, c in self.columns.items() if c.index[point] >= 0}

    def coordinates(self) -> dict[str, list[Any]]:
        """Each axis's labels; for listed points, each point's, with NaN or "" where it is silent."""
        if not self.listed:
            return {name: column.labels for name, column in self.columns.items()}
        coordinates = {}
        for name, column in self.columns.items():
            labels = [*column.labels, "" if isinstance(column.labels[0], str) else math.nan]
            coordinates[name] = [labels[i] for i in column.index]
        return coordinates


def read_grid(grid: Any, spelled: Callable[[str], str]) -> Grid:
    """From None, {name: values} or [{name: value}, ...]. `spelled` gives a name's usual spelling."""
    if grid is None:
        return Grid({}, 1, listed=False)
    if isinstance(grid, Mapping):
        return _product(_renamed(grid, spelled))
    if not isinstance(grid, Sequence) or not grid or not all(isinstance(point, Mapping) for point in grid):
        raise InputError(
            "grid is a dictionary such as {'learning_rate': [1e-3, 1e-2]}, or a list of one or more points "
            f"such as [{{'learning_rate': 1e-3}}], not {grid!r:.100}."
        )
    spelled = functools.cache(spelled)
    return _listed([_renamed(point, spelled) for point in grid])


def _renamed(settings: Mapping[str, Any], spelled: Callable[[str], str]) -> dict[str, Any]:
    renamed = {spelled(name): value for name, value in settings.items()}
    if len(renamed) < len(settings):
        raise InputError(f"The grid names one setting twice among {', '.join(settings)}.")
    return renamed


def _product(axes: dict[str, Any]) -> Grid:
    read = {name: _axis(name, given) for name, given in axes.items()}
    shape = [len(values) for values, _ in read.values()]
    size = math.prod(shape)
    if size > MOST_RUNS:
        raise InputError(f"The grid has {size:,} points, but a sweep holds at most {MOST_RUNS:,} runs.")
    indices = np.unravel_index(np.arange(size), shape) if shape else ()
    return Grid({name: Column(*read[name], index) for name, index in zip(read, indices)}, size, listed=False)


def _axis(name: str, given: Any) -> tuple[list[Any], list[Any]]:
    if isinstance(given, np.ndarray | jax.Array):
        given = np.asarray(given)
        given = _plain(given) if given.ndim == 0 else list(given)
    if isinstance(given, str) or not hasattr(given, "__iter__"):
        raise InputError(f"The grid needs a list of values for {name}, as in [{given!r}].")
    values = _numbers_if_all([_plain(x) for x in (given.values() if isinstance(given, Mapping) else given)])
    if not values:
        raise InputError(f"The grid has no values for {name}.")
    if isinstance(given, Mapping):
        return values, _labels(list(given))
    seen = collections.Counter(map(_identity, values))
    for value in values:
        if seen[_identity(value)] > 1:
            raise InputError(f"The grid gives {name} the value {label(value)} twice.")
    return values, _labels(values)


def _listed(points: list[dict[str, Any]]) -> Grid:
    columns = {}
    for name in dict.fromkeys(name for point in points for name in point):
        where = [i for i, point in enumerate(points) if name in point]
        given = _numbers_if_all([_plain(points[i][name]) for i in where])
        distinct = {_identity(value): value for value in given}
        places = {identity: place for place, identity in enumerate(distinct)}
        index = np.full(len(points), -1)
        index[where] = [places[_identity(value)] for value in given]
        values = list(distinct.values())
        columns[name] = Column(values, _labels(values), index)
    return Grid(columns, len(points), listed=True)


def _labels(values: list[Any]) -> list[Any]:
    """Numbers and flags stand for themselves."""
    if all(map(_is_number, values)) or all(isinstance(value, bool) for value in values):
        return values
    return distinct_labels(values)


def _plain(value: Any) -> Any:
    """A NumPy or JAX scalar as a Python one. A float32 0.1 is 0.1, so that it can be selected by that."""
    if isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0:
        scalar = np.asarray(value)[()]
        return float(str(scalar)) if isinstance(scalar, np.floating) else scalar.item()
    return value


def _numbers_if_all(values: list[Any]) -> list[Any]:
    """Text such as "3e-4" and "8" as numbers, unless some of it is not one."""
    try:
        return [(int(x) if x.strip().isdigit() else float(x)) if isinstance(x, str) else x for x in values]
    except ValueError:
        return values


def _identity(value: Any) -> Any:
    if type(value) in (tuple, list):
        return tuple(map(_identity, value))
    return value if value is None or isinstance(value, str | numbers.Number) else ("object", id(value))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
