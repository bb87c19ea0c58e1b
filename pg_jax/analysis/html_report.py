"""`report`: results as one HTML page that needs no other file, no script and no network."""

import base64
import io
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from pg_jax._util.checks import InputError
from pg_jax.analysis import plots, stats
from pg_jax.analysis.score_table import by_point, final_table, ranking, with_interval
from pg_jax.storage import files
from pg_jax.storage.folder import COMPARISON, MANIFEST, as_results, read_manifest
from pg_jax.storage.identity import briefly

_MOST_ROWS, _MOST_CURVES, _MOST_MARKS = 100, 8, 2000

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 72rem;
  margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.6rem; margin-bottom: 0; } h2 { font-size: 1.15rem; margin: 2rem 0 .3rem; }
p { margin: .3rem 0; color: #555; } .warning { color: #8a2b00; background: #fff2e8; padding: .5rem .8rem; }
.scroll { overflow-x: auto; } table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .25rem 1.2rem .25rem 0; border-bottom: 1px solid #e4e4e4; }
td { white-space: nowrap; } summary { cursor: pointer; margin-top: 2rem; font-weight: 600; }
.figures { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(28rem, 100%), 1fr));
  gap: 1rem; align-items: start; margin-top: 1rem; } img { width: 100%; }
"""


def report(results: Any, out: Any = None, *, metric: str | None = None, comparison: Any = None) -> Path:
    """Writes a page with the final scores, curves, sensitivities and settings, and returns its path.

    Args:
        results: A results folder, a `Dataset` from `sweep`, or a `Run`.
        out: The page's file, or a folder for report.html. By default the results folder, or the current one.
        metric: The score. By default `eval_return`, or else `episode_return`.
        comparison: A table from `compare`, to show as well. By default the folder's own, if it has one.
    """
    dataset = as_results(results)
    folder = Path(results).expanduser() if isinstance(results, str | Path) else None
    folder = folder if folder is not None and (folder / MANIFEST).is_file() else None
    path = (folder or Path()) if out is None else files.read_path("out", out)
    path = path / "report.html" if path.is_dir() or not path.suffix else path
    if path.exists() and path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path} exists and is not a page. Choose a name that ends in .html.")
    if comparison is None and folder is not None and (folder / COMPARISON).is_file():
        comparison = json.loads((folder / COMPARISON).read_bytes())

    title = escape(
        " on ".join(str(dataset.attrs[k]) for k in ("algorithm", "env") if k in dataset.attrs) or "Results"
    )
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>{_STYLE}</style></head><body><h1>{title}</h1>",
        *_results(dataset, stats.scores(dataset, metric), comparison),
        *(() if folder is None else _settings(read_manifest(folder))),
        "</body></html>",
    ]
    with files.replacing(path) as file:
        file.write("\n".join(parts).encode())
    return path


def _results(dataset: xr.Dataset, scores: xr.DataArray, comparison: Any) -> Iterator[str]:
    name, points = str(scores.name), by_point(scores)
    count, seeds = points.sizes["point"], points.sizes["seed"]
    steps = f", {int(points['step'][-1]):,} steps each" if "step" in points.dims else ""
    runs = f"{_several(count * seeds, 'run')}: {_several(seeds, 'seed')} at {_several(count, 'point')}"
    yield f"<p>{runs}{steps}.</p>"
    if diverged := int(np.sum(dataset.get("diverged", 0))):
        yield (
            f'<p class="warning">{diverged:,} of the runs diverged: their parameters are not finite. They '
            "count with the worst score, -inf, which a triangle at the edge of a figure stands for.</p>"
        )
    if unfinished := int(np.sum(np.logical_not(dataset.get("finished", True)))):
        yield f'<p class="warning">{unfinished:,} of the runs are not finished, and count as missing.</p>'
    if comparison is not None:
        yield from _comparison(plots.as_table(comparison))

    ranked, (table, left_out) = ranking(points), final_table(scores, _MOST_ROWS)
    yield f"<h2>Final {escape(name)}</h2><p>Brackets are 95% bootstrap intervals over seeds.</p>"
    if left_out:
        yield f"<p>These are the {_MOST_ROWS} points with the highest mean, of {count:,}.</p>"
    yield _table(table[0], table[1:])

    if "step" in points.dims:
        yield "<h2>Curves</h2>"
        if count > _MOST_CURVES:
            yield f"<p>These are the {_MOST_CURVES} points with the highest final mean.</p>"
        # A probed score has a point for each estimator, which the other metrics have not.
        best = list(dict.fromkeys((ranked // scores.sizes.get("probe", 1)).tolist()))
        yield _figures(_curves(dataset, name, best[:_MOST_CURVES]))
    if figures := list(_sensitivities(scores, ranked[0])):
        yield "<h2>Sensitivity</h2>"
        if scores.ndim > 3:
            yield "<p>Where the other axes have too many values to draw, they are held at the best point.</p>"
        yield _figures(figures)


def _curves(dataset: xr.Dataset, first: str, best: list[int]) -> Iterator[tuple[str, Any]]:
    for name in dict.fromkeys([first, *map(str, dataset.data_vars)]):
        if name == "steps_taken" or "step" not in dataset[name].dims:
            continue
        values = by_point(stats.scores(dataset, name), keep="probe")
        room = max(plots.MOST_LINES // values.sizes.get("probe", 1), 1)
        values = values.isel(point=sorted(best[:room]), probe=slice(plots.MOST_LINES), missing_dims="ignore")
        if np.isfinite(values).any() or (name == first and values.notnull().any()):
            # A ratio with no lower bound: one run whose targets hardly vary would decide the mean.
            statistic = "median" if name == "explained_variance" else "mean"
            yield f"{name} against environment steps", plots.curves(values, statistic=statistic)


def _sensitivities(scores: xr.DataArray, best: int) -> Iterator[tuple[str, Any]]:
    sizes = {str(dim): size for dim, size in scores.sizes.items() if dim not in ("seed", "step")}
    at_best = dict(zip(sizes, np.unravel_index(best, tuple(sizes.values())))) if sizes else {}
    for name, labels in scores.coords.items():
        along = labels.dims[0] if labels.ndim == 1 else None
        if along not in sizes or name == "point" or labels.dtype.kind not in "iuf" or labels.size < 2:
            continue
        values = scores.isel({along: slice(None, None, math.ceil(labels.size / _MOST_MARKS))})
        if math.prod(sizes.values()) // labels.size > _MOST_CURVES:
            values = values.isel({dim: [place] for dim, place in at_best.items() if dim != along})
        yield f"The final score against {name}", plots.sensitivity(values, str(name))


def _comparison(table: Mapping[str, Any]) -> Iterator[str]:
    columns = {"relative_bias": "bias_interval", "variance": "variance_interval", "mse": "mse_interval"}
    rows = [
        [
            row["estimator"],
            *(with_interval(row[name], row[ends]) for name, ends in columns.items()),
            "; bias by ".join(dict.fromkeys([row["method"], row.get("bias_method", row["method"])])),
        ]
        for row in map(_without_rounding, table["rows"])
    ]
    yield "<h2>Bias and variance at one policy</h2>"
    figures = [("The variance of each estimator", plots.variance(table))]
    if table["gradient_norm"] is None:
        yield "<p>There is no exact gradient here, and so no bias: these are sampled variances.</p>"
    else:
        yield "<p>Figures without brackets are exact. Brackets are 95% intervals.</p>"
        figures.append(("Bias against variance", plots.bias_variance(table)))
    yield _table(["estimator", "relative bias", "variance", "mean squared error", "method"], rows)
    yield _figures(figures)


def _without_rounding(row: Mapping[str, Any]) -> Mapping[str, Any]:
    bias = row["relative_bias"]
    return {**row, "relative_bias": 0} if isinstance(bias, float) and bias < plots.NO_BIAS else row


def _settings(manifest: Mapping[str, Any]) -> Iterator[str]:
    given = manifest["configuration"]
    of_env = given["env_params"] if isinstance(given["env_params"], dict) else {}
    settings = given["settings"] | {f"env.{name}": value for name, value in of_env.items() if name != "name"}
    settings |= dict.fromkeys(given["grid axes"], "varied by the grid")
    settings |= {name: given[name] for name in ("steps", "log_points", "eval_episodes", "eval_greedy")}
    yield "<details><summary>Settings, versions and devices</summary>"
    yield _table(["setting", "value"], [[name, briefly(value)] for name, value in settings.items()])
    machines = manifest["machines"]
    yield _table(list(machines[0]), [machine.values() for machine in machines])
    yield "</details>"


def _table(heads: Iterable[Any], rows: Iterable[Iterable[Any]]) -> str:
    def line(cells: Iterable[Any], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    lines = line(heads, "th") + "".join(line(row, "td") for row in rows)
    return f'<div class="scroll"><table>{lines}</table></div>'


def _figures(figures: Iterable[tuple[str, Any]]) -> str:
    images = []
    for words, figure in figures:
        drawing = io.BytesIO()
        figure.savefig(drawing, format="svg")
        data = base64.b64encode(drawing.getvalue()).decode()
        images.append(f'<img alt="{escape(words)}" src="data:image/svg+xml;base64,{data}">')
    return f'<div class="figures">{"".join(images)}</div>'


def _several(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
