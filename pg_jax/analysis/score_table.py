"""Any grid as one list of named points, and their final scores as text."""

from typing import Any

import numpy as np
import xarray as xr

from pg_jax.analysis import stats
from pg_jax.analysis.bootstrap import STATISTICS
from pg_jax.analysis.scoring import FLAGS


def by_point(results: xr.DataArray, keep: str = "") -> xr.DataArray:
    """With all dimensions but seed, step and `keep` made into one, `point`, labelled by settings."""
    dims = [dim for dim in results.dims if dim not in ("seed", "step", keep)]
    results = results.drop_vars("point", errors="ignore")
    if "point" in dims:
        results, dims = results.rename(point="listed"), ["listed" if dim == "point" else dim for dim in dims]
    results = results.stack(point=dims, create_index=False) if dims else results.expand_dims("point")
    # The flags of a run hold at all of its points, as where the only dimension was `probe`.
    flags = {name: results[name].variable for name in FLAGS if name in results.coords}
    size = {"point": results.sizes["point"]}
    return results.assign_coords({name: x.set_dims(size | dict(x.sizes)) for name, x in flags.items()})


def point_settings(results: xr.DataArray) -> dict[str, list[str]]:
    """Each setting as text, at every point of `by_point`. It is empty where a listed point left it out."""
    return {
        str(name): [
            (f"{x:.4g}" if x == x else "") if isinstance(x, float) else str(x) for x in labels.values.tolist()
        ]
        for name, labels in results.coords.items()
        if labels.dims == ("point",) and name != "point"
    }


def point_names(results: xr.DataArray) -> list[str]:
    """Such as "gae, learning_rate=0.01". Estimators and algorithms are known by their names alone."""
    columns = [
        [
            text if name in ("estimator", "algorithm", "probe") or not text else f"{name}={text}"
            for text in texts
        ]
        for name, texts in point_settings(results).items()
    ]
    return [", ".join(filter(None, (column[i] for column in columns))) for i in range(results.sizes["point"])]


def ranking(points: xr.DataArray) -> np.ndarray:
    """The points of `by_point`, from the highest final mean down. Those with most diverged runs are last."""
    final = stats.final(points)
    diverged = final["diverged"].sum("seed") if "diverged" in final.coords else np.zeros(final.sizes["point"])
    return np.lexsort((-final.where(np.isfinite(final)).mean("seed").fillna(-np.inf).values, diverged))


def final_table(scores: xr.DataArray, most: int) -> tuple[list[list[str]], int]:
    """`stats.summary` of the best `most` points as text under headings; and how many are left out."""
    points = by_point(stats.final(scores))
    left_out = max(points.sizes["point"] - most, 0)
    points = points.isel(point=ranking(points)[:most]) if left_out else points
    table, settings = stats.summary(points), point_settings(points)
    counts = [name for name in ("runs", "diverged", "missing") if name in table]
    rows = [
        [texts[i] for texts in settings.values()]
        + [with_interval(row[name], (row[f"{name}_low"], row[f"{name}_high"])) for name in STATISTICS]
        + [f"{row[name]:,}" for name in counts]
        for i, row in enumerate(table.to_dict("records"))
    ]
    return [[*settings, "mean", "median", "interquartile mean", *counts], *rows], left_out


def with_interval(figure: Any, interval: Any) -> str:
    """Such as "1.5 [1.2, 1.8]". Either may be None or NaN."""
    numbers = np.array([figure, *(interval or (None, None))], float)
    # Beside the others, an end that is only the rounding of a sum is 0.
    largest = np.max(np.abs(numbers), where=np.isfinite(numbers), initial=0)
    figure, low, high = np.where(np.abs(numbers) < 1e-12 * largest, 0, numbers)
    if np.isnan(figure):
        return "none"
    return f"{figure:.4g}" + ("" if np.isnan(low) else f" [{low:.4g}, {high:.4g}]")
