"""Statistics over seeds, with bootstrap intervals.

Each takes results (a `Dataset` with a `metric`, one of its variables, a folder, or an array whose first axis
is the seed) and keeps every dimension but `seed`. The metric is by default `eval_return`, or else
`episode_return`. Each returns a `Dataset` of `estimate`, `low` and `high`, and counts of the seeds: `runs` in
all, `missing` with no value (NaN), which are left out, and `diverged`, which count with the worst score.
"""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax.analysis import bootstrap
from pg_jax.analysis.scoring import FLAGS, final, scores

_RESAMPLES = 2000


def mean(results: Any, metric: str | None = None, *, confidence: float = 0.95) -> xr.Dataset:
    """The mean of results [..., seed, step] over seeds: `estimate`, `low` and `high` [..., step]."""
    return aggregate(results, metric, statistic="mean", confidence=confidence)


def median(results: Any, metric: str | None = None, *, confidence: float = 0.95) -> xr.Dataset:
    """The median of results [..., seed, step] over seeds: `estimate`, `low` and `high` [..., step]."""
    return aggregate(results, metric, statistic="median", confidence=confidence)


def iqm(results: Any, metric: str | None = None, *, confidence: float = 0.95) -> xr.Dataset:
    """`mean` [..., step] without the lowest and the highest quarter of the seeds: the interquartile mean."""
    return aggregate(results, metric, statistic="iqm", confidence=confidence)


def aggregate(
    results: Any, metric: str | None = None, *, statistic: str = "mean", confidence: float = 0.95
) -> xr.Dataset:
    """`mean`, `median` or `iqm` [..., step], by name."""
    return _over_seeds(scores(results, metric), statistic, confidence)


def paired_difference(
    a: Any, b: Any, metric: str | None = None, *, statistic: str = "mean", confidence: float = 0.95
) -> xr.Dataset:
    """A statistic [..., step] of `a - b`, seed by seed.

    A pair has diverged if either run has. The difference is then infinite, or 0 if both have.
    """
    first, second = _comparable(a, b, metric)
    if not _share_seeds(first, second):
        raise InputError("A paired difference needs the same seeds on both sides.")
    second = second.sel(seed=first["seed"]) if "seed" in first.coords and "seed" in second.coords else second
    difference = (first - second).where(first != second, 0).drop_vars(FLAGS, errors="ignore")
    if "diverged" in first.coords and "diverged" in second.coords:
        difference.coords["diverged"] = first["diverged"].variable | second["diverged"].variable
    return _over_seeds(difference, statistic, confidence)


def probability_of_improvement(
    a: Any, b: Any, metric: str | None = None, *, confidence: float = 0.95
) -> xr.Dataset:
    """The chance [..., step] that a run of `a` scores higher than one of `b`. Counts are of both sides.

    A tie is half, and a diverged run loses to every other.
    """
    sides = [
        side.where(~(np.isinf(side) & side.coords.get("diverged", False)), -np.inf)
        for side in _comparable(a, b, metric)
    ]
    paired = _share_seeds(*sides)
    first, second = (side.transpose(..., "seed") for side in xr.broadcast(*sides, exclude=["seed"]))
    if paired and "seed" in first.coords and "seed" in second.coords:
        second = second.sel(seed=first["seed"])
    rows = zip(*(side.values.reshape(-1, side.sizes["seed"]) for side in (first, second)))
    found = [bootstrap.improvement(x, y, paired, _read_confidence(confidence), _RESAMPLES) for x, y in rows]
    return _labelled(np.transpose(found), first, second)


def steps_to_threshold(results: Any, threshold: float, metric: str | None = None) -> xr.DataArray:
    """Each run's first logged step [..., seed] with the metric at `threshold` or above; infinite if none.

    It is infinite too for a run that diverged, however well that did before.
    Pass it to `median`, which stays finite while over half of the runs get there.
    """
    values = scores(results, metric)
    if "step" not in values.dims:
        raise InputError("steps_to_threshold needs whole curves, with their step dimension.")
    reached = xr.where(values >= checks.number("threshold", threshold), values["step"], np.inf).min("step")
    reached = xr.where(values.coords.get("diverged", False), np.inf, reached).transpose(*reached.dims)
    return reached.where(values.coords.get("finished", True)).rename("steps_to_threshold")


def summary(results: Any, metric: str | None = None, *, confidence: float = 0.95) -> pd.DataFrame:
    """A table [points of the grid, columns]: the three statistics at the end of training, and counts."""
    values = final(results, metric)
    columns: dict[str, xr.DataArray] = {}
    for statistic in bootstrap.STATISTICS:
        found = _over_seeds(values, statistic, confidence)
        columns |= {statistic: found["estimate"]} | {
            f"{statistic}_{end}": found[end] for end in ("low", "high")
        }
    table = xr.Dataset(
        columns | {name: found[name] for name in ("runs", "diverged", "missing") if name in found}
    )
    frame = (
        table.to_dataframe(list(found["estimate"].dims))
        if table.dims
        else table.expand_dims("point").to_dataframe()
    )
    frame = frame[[*(name for name in frame if name not in table.data_vars), *table.data_vars]]
    frame.attrs["metric"] = values.name
    return frame


def _over_seeds(values: xr.DataArray, statistic: str, confidence: float) -> xr.Dataset:
    values = values.transpose(..., "seed")
    statistic = checks.choice("statistic", statistic, bootstrap.STATISTICS)
    flat = values.values.reshape(-1, values.sizes["seed"])
    return _labelled(bootstrap.interval(flat, statistic, _read_confidence(confidence), _RESAMPLES), values)


def _comparable(a: Any, b: Any, metric: str | None) -> tuple[xr.DataArray, xr.DataArray]:
    first = scores(a, metric)
    second = scores(b, metric)
    if isinstance(a, xr.Dataset) and isinstance(b, xr.Dataset) and first.name != second.name:
        raise InputError(f"One side has {first.name} and the other {second.name}. Name the metric.")
    try:
        return xr.align(first, second, join="exact", exclude=["seed"])
    except ValueError as error:
        raise InputError(
            "The two sides differ in their steps or grid. Select what they share, as in .isel(step=-1)."
        ) from error


def _share_seeds(a: xr.DataArray, b: xr.DataArray) -> bool:
    return np.array_equal(np.sort(a["seed"]), np.sort(b["seed"]))


def _labelled(found: np.ndarray, *sides: xr.DataArray) -> xr.Dataset:
    """`found` [3, C] with the labels of the sides' other dimensions, and their counts."""
    missing = sum(side.isnull().sum("seed").variable for side in sides)
    like = sides[0].isel(seed=0, drop=True).drop_vars(FLAGS, errors="ignore")
    variables: dict[str, Any] = {
        name: (like.dims, row.reshape(like.shape)) for name, row in zip(("estimate", "low", "high"), found)
    }
    variables["runs"] = like.dims, np.full(like.shape, sum(side.sizes["seed"] for side in sides))
    if all("diverged" in side.coords for side in sides):
        variables["diverged"] = 0 * missing + sum(side["diverged"].variable.sum("seed") for side in sides)
    return xr.Dataset(variables | {"missing": missing}, like.coords)


def _read_confidence(confidence: Any) -> float:
    return checks.number("confidence", confidence, 0, 1)
