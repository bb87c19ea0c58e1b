"""A grid's points, gathered into groups that share one compiled program."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax.algorithms.base import Algorithm, all_settings, read_algorithm
from pg_jax.envs import Env, make_env
from pg_jax.runs.planning.grids import Grid


class Structure(NamedTuple):
    """All that a program depends on: the tree of (algorithm, env), and each leaf's shape and type."""

    tree: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]


@dataclasses.dataclass(frozen=True)
class Group:
    """The grid's `points` [N] with one structure. A leaf is [N, ...] where `stacked`, and else shared."""

    structure: Structure
    points: np.ndarray
    leaves: list[np.ndarray]
    stacked: tuple[bool, ...]

    def at(self, points: Any) -> list[np.ndarray]:
        """The leaves at some of the grid's points."""
        places = np.searchsorted(self.points, points)
        return [leaf[places] if stacked else leaf for leaf, stacked in zip(self.leaves, self.stacked)]

    def one(self, point: int | None = None) -> tuple[Algorithm, Env]:
        """The algorithm and environment of one point, by default the first."""
        leaves = self.at(self.points[0] if point is None else point)
        return self.structure.tree.unflatten([x.item() if x.ndim == 0 else x for x in leaves])


class _Block(NamedTuple):
    """Points that differ only in the scalar leaves listed in `varying`, each [len(points)]."""

    points: np.ndarray
    leaves: list[np.ndarray]
    varying: dict[int, np.ndarray]


def applied(algorithm: Algorithm, env: Env, changes: Mapping[str, Any]) -> tuple[Algorithm, Env]:
    """The algorithm and environment with a point's settings: their own, "env.<name>" and "algorithm"."""
    own = {name: value for name, value in changes.items() if not name.startswith("env.")}
    of_env = {name.removeprefix("env."): value for name, value in changes.items() if name not in own}
    algorithm = read_algorithm(own.pop("algorithm", algorithm))
    return algorithm.with_settings(own) if own else algorithm, make_env(env, of_env) if of_env else env


def spelling(algorithm: Algorithm, env: Env, name: str) -> str:
    """A setting's usual name. One that is unknown here may belong to an estimator that the grid brings."""
    try:
        return checks.choice("setting", name, [*all_settings(algorithm, env), "algorithm"])
    except InputError:
        return str(name)


def grouped(algorithm: Algorithm, env: Env, grid: Grid) -> list[Group]:
    """Checks every point's settings, and gathers the points by structure."""
    first = all_settings(*applied(algorithm, env, grid.changes(0))) if grid.columns else {}
    floats = [
        name
        for name, column in grid.columns.items()
        if column.numbers is not None and isinstance(first.get(name, 0.0), float)
    ]
    gathered: dict[Structure, list[_Block]] = {}
    for structure, block in _blocks(algorithm, env, grid, np.arange(grid.size), floats):
        gathered.setdefault(structure, []).append(block)
    return sorted((_merged(*item) for item in gathered.items()), key=lambda group: group.points[0])


def _blocks(
    algorithm: Algorithm, env: Env, grid: Grid, points: np.ndarray, floats: list[str]
) -> Iterator[tuple[Structure, _Block]]:
    """Settings are applied once for each combination of the columns that are not among `floats`.

    A float column is tried only at its least and greatest value, which checks its range and shows the
    leaves that it fills. So 100,000 learning rates cost no more than two.
    """
    keys = [
        np.minimum(c.index[points], 0) if n in floats else c.index[points] for n, c in grid.columns.items()
    ]
    combination = np.zeros(len(points), np.int64)
    for key in keys:
        combination = np.unique(combination * (key.max() + 2) + key + 1, return_inverse=True)[1]
    order = np.argsort(combination, kind="stable")
    for alike in np.split(points[order], np.flatnonzero(np.diff(combination[order])) + 1):
        changes = grid.changes(alike[0])
        columns = {name: grid.columns[name] for name in floats if name in changes}
        values = {name: np.asarray(column.numbers)[column.index[alike]] for name, column in columns.items()}
        changes |= {name: float(column.min()) for name, column in values.items()}
        structure, least = flat(algorithm, env, changes)
        varying: dict[int, np.ndarray] = {}
        for name, column in values.items():
            if column.min() == column.max():
                continue
            other, most = flat(algorithm, env, changes | {name: float(column.max())})
            filled = [i for i, pair in enumerate(zip(least, most)) if not _same(*pair)]
            if other != structure or not all(_same(most[i], column.max()) for i in filled):
                yield from _blocks(algorithm, env, grid, alike, [n for n in floats if n != name])
                break
            varying |= dict.fromkeys(filled, column)
        else:
            yield structure, _Block(alike, least, varying)


def flat(algorithm: Algorithm, env: Env, changes: Mapping[str, Any]) -> tuple[Structure, list[np.ndarray]]:
    """The structure and the leaves of the point with these settings."""
    leaves, tree = jax.tree.flatten(applied(algorithm, env, changes))
    arrays = [np.asarray(leaf) for leaf in leaves]
    shapes = tuple(jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in arrays)
    return Structure(tree, shapes), arrays


def _merged(structure: Structure, blocks: list[_Block]) -> Group:
    points = np.concatenate([block.points for block in blocks])
    order = np.argsort(points)
    leaves, stacked = [], []
    for i, first in enumerate(blocks[0].leaves):
        # Scalars are always stacked, so that the program is the same whichever of them a grid varies.
        stacked.append(first.ndim == 0 or not all(_same(block.leaves[i], first) for block in blocks))
        parts = [
            np.broadcast_to(b.varying.get(i, b.leaves[i]), (len(b.points), *first.shape)) for b in blocks
        ]
        leaves.append(np.concatenate(parts)[order] if stacked[-1] else first)
    return Group(structure, points[order], leaves, tuple(stacked))


def _same(a: Any, b: Any) -> bool:
    return a is b or np.array_equal(a, b, equal_nan=True)
