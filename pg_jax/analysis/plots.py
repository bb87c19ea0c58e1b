"""Figures for a paper. Each returns a matplotlib `Figure`, or draws on the `ax` that it is given.

Nothing goes through pyplot or changes its settings. Save with `figure.savefig("name.pdf")`.
"""

import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax.analysis import stats
from pg_jax.analysis.score_table import by_point, point_names

MOST_LINES = 24

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
_DASHES = ("-", "--", ":")
_STATISTICS = {"mean": "mean", "median": "median", "iqm": "interquartile mean"}
# A relative bias below this is rounding.
NO_BIAS = 1e-10


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """Notebooks show a figure by themselves only once pyplot has been used."""
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def curves(
    results: Any, metric: str | None = None, *, statistic: str = "mean", ax: Axes | None = None
) -> Figure:
    """A learning curve for each point of results [..., seed, step], with its 95% bootstrap band."""
    values = stats.scores(results, metric)
    if "step" not in values.dims:
        raise InputError("curves needs whole curves, with their step dimension.")
    values = by_point(values)
    found = stats.aggregate(_few(values), statistic=statistic).transpose("point", "step")
    figure, ax = _axes(ax)
    lines, steps = [], found["step"].values
    for i in range(found.sizes["point"]):
        line = found.isel(point=i)
        known = np.isfinite(line["estimate"].values)
        marker = "o" if known.sum() == 1 else None
        lines += ax.plot(steps[known], line["estimate"][known], marker=marker, linewidth=1.5, **_style(i))
        _mark_infinite(ax, steps, line["estimate"].values, _style(i)["color"])
    for i, band in enumerate(zip(*_within_axes(ax, found))):
        ax.fill_between(steps, *band, color=_style(i)["color"], alpha=0.2, linewidth=0)
    ax.set_xlim(left=0)
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    _label(ax, "environment steps", str(values.name), _what(statistic, values))
    _legend(ax, lines, _with_losses(point_names(values), values))
    return figure


def sensitivity(
    results: Any, setting: str, metric: str | None = None, *, statistic: str = "mean", ax: Axes | None = None
) -> Figure:
    """The last score of results [..., seed, step] against one setting, with 95% intervals.

    Each value of the other axes gets a line.
    """
    values = stats.final(results, metric)
    axes = [
        str(name) for name, labels in values.coords.items() if labels.ndim == 1 and "seed" not in labels.dims
    ]
    setting = checks.choice("grid axis", setting, axes)
    labels, (along,) = values[setting].values, values[setting].dims
    is_number = labels.dtype.kind in "iuf" and not np.isinf(labels).any()
    places = labels if is_number else np.array([list(dict.fromkeys(labels)).index(x) for x in labels])
    order = np.argsort(places)
    values = values.drop_vars([name for name in axes if values[name].dims == (along,)]).rename({along: "x"})
    values = _few(by_point(values, keep="x"))
    found = stats.aggregate(values, statistic=statistic).transpose("point", "x")
    figure, ax = _axes(ax)
    lines = []
    for i, middle in enumerate(found["estimate"].values[:, order]):
        # Listed points differ in other settings too, so no line joins them.
        style: dict[str, Any] = _style(i) | ({} if is_number and along == setting else {"linestyle": "none"})
        x = places[order] + (0 if is_number else 0.4 * ((i + 0.5) / found.sizes["point"] - 0.5))
        lines += ax.plot(x, middle, marker="o", markersize=4, linewidth=1.5, **style)
        _mark_infinite(ax, x, middle, style["color"])
    for line, low, high in zip(lines, *_within_axes(ax, found)):
        ax.vlines(line.get_xdata(), low[order], high[order], color=line.get_color(), linewidth=1)
    if not is_number:
        ax.set_xticks(np.unique(places), list(map(str, dict.fromkeys(labels))), parse_math=False)
        ax.set_xlim(-0.5, places.max() + 0.5)
    elif np.nanmin(labels) > 0 and np.nanmax(labels) >= 10 * np.nanmin(labels):
        ax.set_xscale("log")
    _label(ax, setting, f"final {values.name}", _what(statistic, values))
    _legend(ax, lines, _with_losses(point_names(values), values))
    return figure


def variance(comparison: Any, *, ax: Axes | None = None) -> Figure:
    """Each estimator's variance from `pg.compare`, with its relative bias written beside it."""
    table = as_table(comparison)
    rows = table["rows"]
    figure, ax = _axes(ax)
    ends = [_ends(row, "variance", "variance_interval") for row in rows]
    sizes = [middle for _, middle, _ in ends if middle > 0]
    if sizes and max(sizes) > 30 * min(sizes):
        ax.set_xscale("log")
        ax.set_xlim(left=min(sizes) / 3)
    for i, (row, (low, middle, high)) in enumerate(zip(rows, ends)):
        ax.barh(i, np.nan_to_num(middle), height=0.6, color=_style(i)["color"])
        ax.hlines(i, low, high, color="black", linewidth=1)
        note = "not finite" if math.isnan(middle) else f"{middle:.3g}{_bias_note(row)}"
        place = (high, i) if high > 0 else (ax.get_xlim()[0], i)
        ax.annotate(note, place, xytext=(4, 0), textcoords="offset points", va="center", fontsize=8)
    ax.set_yticks(range(len(rows)), [row["estimator"] for row in rows], parse_math=False)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    if sizes:
        ax.set_xlim(
            right=max(sizes) * (1.6 if ax.get_xscale() == "linear" else (max(sizes) / min(sizes)) ** 0.7)
        )
    ax.grid(False, axis="y")
    _label(ax, "variance of one batch's gradient estimate", "", _setting(table))
    return figure


def bias_variance(comparison: Any, *, ax: Axes | None = None) -> Figure:
    """Relative bias against variance from `pg.compare`, with intervals where they are sampled."""
    table = as_table(comparison)
    if table["gradient_norm"] is None:
        raise InputError(f"{table['env']} has no exact gradient, and so no bias to draw. Use plots.variance.")
    figure, ax = _axes(ax)
    marks, sizes = [], []
    for i, row in enumerate(table["rows"]):
        x, y = _ends(row, "variance", "variance_interval"), _ends(row, "relative_bias", "bias_interval")
        colour = _style(i)["color"]
        marks += ax.plot(x[1], y[1], "osD^v"[i % 5], color=colour, clip_on=False)
        ax.hlines(y[1], x[0], x[2], color=colour, linewidth=1)
        ax.vlines(x[1], y[0], y[2], color=colour, linewidth=1)
        sizes.append((x[1], y[2]))
    variances, biases = np.nan_to_num(sizes).T
    if variances.min() > 0 and variances.max() > 30 * variances.min():
        ax.set_xscale("log")
    top = 1.1 * max(biases.max(), 0.01)
    ax.set_ylim(-0.04 * top, top)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    _label(ax, "variance of one batch's gradient estimate", "relative bias", _setting(table))
    _legend(ax, marks, [row["estimator"] for row in table["rows"]])
    return figure


def overview(comparison: Any, results: Any, metric: str | None = None) -> Figure:
    """`variance` and `curves` side by side, for the same estimators in the same order."""
    figure = _Figure(figsize=(10, 3.8), dpi=150, layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(4, 5))
    variance(comparison, ax=left)
    curves(results, metric, ax=right)
    figure.suptitle(as_table(comparison)["env"], fontsize=11, parse_math=False)
    return figure


def _axes(ax: Axes | None) -> tuple[Any, Axes]:
    if ax is None:
        ax = _Figure(figsize=(5.5, 3.6), dpi=150, layout="constrained").add_subplot()
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color="0.92", linewidth=0.6)
    ax.set_axisbelow(True)
    ax.tick_params(labelsize=8)
    return ax.get_figure(root=True), ax


def _mark_infinite(ax: Axes, x: np.ndarray, y: np.ndarray, colour: str) -> None:
    """A triangle at the edge of the axes wherever `y` lies beyond it, as a diverged run's score does."""
    for value, edge, marker in ((-np.inf, 0, "v"), (np.inf, 1, "^")):
        if len(places := x[y == value]):
            on_edge = np.full(len(places), edge)
            ax.scatter(
                places, on_edge, 20, colour, marker=marker, transform=ax.get_xaxis_transform(), clip_on=False
            )
            ax.update_datalim(np.stack([places, on_edge], axis=1), updatey=False)


def _within_axes(ax: Axes, found: xr.Dataset) -> np.ndarray:
    """The ends [2, ...] of the intervals about finite estimates. An infinite end is put at the axes' edge."""
    ends = np.where(
        np.isfinite(found["estimate"].values), [found["low"].values, found["high"].values], np.nan
    )
    if not np.isinf(ends).any():
        return ends
    ax.update_datalim([(0, end) for end in ends[np.isfinite(ends)]], updatex=False)
    ax.autoscale_view()
    return np.clip(ends, *ax.set_ylim(ax.get_ylim()))


def _style(index: int) -> dict[str, Any]:
    return {
        "color": _COLOURS[index % len(_COLOURS)],
        "linestyle": _DASHES[index // len(_COLOURS) % len(_DASHES)],
    }


def _label(ax: Axes, x: str, y: str, note: str) -> None:
    ax.set_xlabel(x, fontsize=9, parse_math=False)
    ax.set_ylabel(y.replace("_", " "), fontsize=9, parse_math=False)
    ax.set_title(note, loc="left", fontsize=8, color="0.35", parse_math=False)


def _legend(ax: Axes, lines: list[Any], names: list[str]) -> None:
    if not any(names):
        return
    is_large = len(names) > 5 or max(map(len, names)) > 36
    place: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.17)} if is_large else {}
    columns = 2 if is_large and max(map(len, names)) < 42 else 1
    # Text is measured as the legend is made, so a label with $ in it is put in only afterwards.
    legend = ax.legend(lines, [" "] * len(names), frameon=False, fontsize=8, ncols=columns, **place)
    for text, name in zip(legend.get_texts(), names):
        text.set(text=name, parse_math=False)
    figure = ax.get_figure(root=True)
    if is_large and isinstance(figure, _Figure):
        figure.set_figheight(figure.get_figheight() + 0.18 * math.ceil(len(names) / columns))


def _few(values: xr.DataArray) -> xr.DataArray:
    if values.sizes["point"] > MOST_LINES:
        raise InputError(
            f"That would be {values.sizes['point']:,} lines, and at most {MOST_LINES} can be told apart. "
            "Choose some with results.sel(...)."
        )
    return values


def _what(statistic: str, values: xr.DataArray) -> str:
    seeds, name = values.sizes["seed"], _STATISTICS[checks.choice("statistic", statistic, _STATISTICS)]
    return f"{name} of {seeds:,} seeds, with 95% intervals" if seeds > 1 else "one seed"


def _with_losses(names: list[str], values: xr.DataArray) -> list[str]:
    """Each line's name, with how many of its runs diverged or are not finished."""
    notes: list[list[str]] = [[] for _ in names]
    for flag, wanted, words in (("diverged", True, "diverged"), ("finished", False, "not finished")):
        if flag in values.coords:
            runs = (values[flag] == wanted).transpose("point", ...).values.reshape(len(names), -1)
            for note, row in zip(notes, runs):
                note += [f"{row.sum():,} of {row.size:,} {words}"] if row.any() else []
    return [f"{name} ({', '.join(note)})".strip() if note else name for name, note in zip(names, notes)]


def as_table(comparison: Any) -> Mapping[str, Any]:
    """The plain data of a `Comparison`, from one or from that data."""
    table = comparison.to_dict() if hasattr(comparison, "to_dict") else comparison
    if not isinstance(table, Mapping) or "rows" not in table:
        raise InputError(f"The result of pg.compare is needed, not a {type(comparison).__name__}.")
    return table


def _ends(row: Mapping[str, Any], figure: str, interval: str) -> tuple[float, float, float]:
    """Low, middle and high; NaN where there is nothing finite to draw."""
    low, high = row[interval] or (row[figure], row[figure])
    ends = np.array([low, row[figure], high], float)
    return tuple(np.where(np.isfinite(ends), ends, np.nan).tolist())


def _bias_note(row: Mapping[str, Any]) -> str:
    low, bias, high = _ends(row, "relative_bias", "bias_interval")
    if math.isnan(bias):
        return ""
    if high < NO_BIAS:
        return ", unbiased"
    return f", bias {100 * bias:.3g}%" if low > 0 else f", bias < {100 * high:.2g}%"


def _setting(table: Mapping[str, Any]) -> str:
    return f"at one policy: {table['batch_size']} episodes a batch, {table['critic']} critic"
