"""Results as labelled arrays. Nothing here needs JAX, so reading a folder is quick."""

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from pg_jax._util import checks
from pg_jax._util.checks import InputError

if TYPE_CHECKING:
    import xarray as xr

Values = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Chunk:
    """The results of N runs: the grid's `points` [N], `seeds` [N], and `values` [N], [N, L] or [N, L, K]."""

    points: np.ndarray
    seeds: np.ndarray
    values: Values
    policies: Values = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The labels of an experiment's results.

    Attributes:
        coordinates: Each grid axis's labels or, with `listed` points, each setting's label at every point.
        listed: How many points were listed; 0 for a grid of all combinations.
        step: The L logging points.
        probe: The K probed estimators.
        attrs: Notes for the `Dataset`.
    """

    coordinates: dict[str, list[Any]]
    listed: int
    step: list[int]
    probe: list[str]
    attrs: dict[str, Any]

    @property
    def sizes(self) -> dict[str, int]:
        """The grid's dimensions."""
        if self.listed:
            return {"point": self.listed}
        return {name: len(labels) for name, labels in self.coordinates.items()}

    def index(self, point: Mapping[str, Any] | int | None) -> int:
        """The number of the one point that has these labels. A number stands for itself."""
        size = math.prod(self.sizes.values())
        if point is not None and not isinstance(point, Mapping):
            return int(checks.number("point", checks.count("point", point, 0), 0, size - 1))
        matches = np.ones(size, bool)
        for given, wanted in (point or {}).items():
            name = checks.choice("grid axis", given, self.coordinates)
            found = np.array([label == wanted for label in self.coordinates[name]])
            if not found.any():
                raise InputError(f"{name} is never {wanted!r}. It is one of {self.coordinates[name]!r:.200}.")
            matches &= found[self._places(np.arange(size), name)]
        if matches.sum() != 1:
            example = {name: labels[0] for name, labels in self.coordinates.items()}
            raise InputError(f"{matches.sum()} points of the grid fit. Choose one, as in point={example}.")
        return int(np.argmax(matches))

    def labelled(self, values: Values, dims: tuple[str, ...], coords: dict[str, Any]) -> "xr.Dataset":
        """`values` whose leading dimensions are `dims`, followed by step and probe where they have them."""
        import xarray as xr

        variables = {name: ((*dims, "step", "probe")[: x.ndim], x) for name, x in sorted(values.items())}
        coords = coords | {"step": self.step} | ({"probe": self.probe} if self.probe else {})
        return xr.Dataset(variables, coords, self.attrs)

    def by_run(self, chunk: Chunk) -> "xr.Dataset":
        """One chunk along a `run` dimension, with each run's seed and settings as coordinates."""
        coords = {
            name: ("run", [labels[i] for i in self._places(chunk.points, name)])
            for name, labels in self.coordinates.items()
        }
        coords |= {"point": ("run", chunk.points.tolist()), "seed": ("run", chunk.seeds.tolist())}
        return self.labelled(chunk.values, ("run",), coords)

    def _places(self, points: np.ndarray, name: str) -> np.ndarray:
        """Where the labels of `points` are in `coordinates[name]`."""
        if self.listed:
            return points
        return np.unravel_index(points, tuple(self.sizes.values()))[list(self.sizes).index(name)]


class Table:
    """The results of every point and seed, filled in chunk by chunk."""

    def __init__(self, layout: Layout, seeds: np.ndarray) -> None:
        self.layout, self.seeds = layout, seeds
        self.finished = np.zeros((math.prod(layout.sizes.values()), len(seeds)), bool)
        self._order = np.argsort(seeds)
        self._sorted = seeds[self._order]
        self._values: Values = {}

    def places(
        self, points: np.ndarray, seeds: np.ndarray
    ) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
        """Where those of N runs whose seeds are wanted are in `finished`, and a mask [N] of them."""
        places = np.minimum(np.searchsorted(self._sorted, seeds), len(self.seeds) - 1)
        wanted = self._sorted[places] == seeds
        return (points[wanted], self._order[places[wanted]]), wanted

    def add(self, chunk: Chunk) -> None:
        """Takes the runs of `chunk` whose seeds are wanted."""
        where, wanted = self.places(chunk.points, chunk.seeds)
        for name, values in chunk.values.items():
            if name not in self._values:
                blank = np.nan if values.dtype.kind == "f" else 0
                self._values[name] = np.full(self.finished.shape + values.shape[1:], blank, values.dtype)
            self._values[name][where] = values[wanted]
        self.finished[where] = True

    def dataset(self) -> "xr.Dataset":
        """With dimensions (grid axes..., seed, step). While runs are missing, `finished` marks the others."""
        layout = self.layout
        values = self._values | ({} if self.finished.all() else {"finished": self.finished})
        values = {name: x.reshape(*layout.sizes.values(), *x.shape[1:]) for name, x in values.items()}
        coords: dict[str, Any] = {
            name: ("point" if layout.listed else name, labels) for name, labels in layout.coordinates.items()
        }
        coords |= {"point": np.arange(layout.listed)} if layout.listed else {}
        return layout.labelled(values, (*layout.sizes, "seed"), coords | {"seed": self.seeds})
