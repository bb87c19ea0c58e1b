"""Plots, the report and tables."""

import csv
import html.parser
import io
import warnings

import matplotlib
import numpy as np
import pytest

import pg_jax as pg
from pg_jax.verification.reporting.estimator_table import Comparison, Row
from tests.runs.test_sweeping import Peek
from tests.runs.toys import ENV, sweep, walk

HOSTILE = {"<b>x</b>": 0.0, "=1+1": 0.5, r"$\nosuch{$": 1.0, '_hidden, "q"\n=2': 1.5}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("sweep")
    sweep(walk(fails_below=-1), grid={"drift": HOSTILE, "noise": [10, 0.1, 1]}, out=out)
    return out


def comparison(exact=True):
    rows = [
        Row(
            name,
            "sampling",
            bias if exact else None,
            None,
            1 + bias,
            (1, 2 + bias),
            None,
            None,
            1e-6,
            10,
            "formula",
        )
        for name, bias in HOSTILE.items()
    ]
    rows.append(Row("broken", "sampling", np.inf, None, np.inf, None, np.inf, None, 1e-6, 10, "sampling"))
    return Comparison("<i>env</i>", 0.9, 8, "zero", "terminal", 1.0 if exact else None, tuple(rows))


def legend(figure):
    figure.savefig(io.BytesIO(), format="pdf")
    return [text.get_text() for text in figure.axes[0].get_legend().get_texts()]


def test_curves_show_the_statistic_with_labels_as_text_and_diverged_runs(folder):
    results, before = pg.load(folder).sel(noise=1, drop=True), dict(matplotlib.rcParams)
    figure = pg.plots.curves(results, statistic="median")
    lost = results["diverged"].sum("seed").values
    assert lost[0] > 0
    assert legend(figure) == [
        f"drift={x}" + (f" ({n} of 8 diverged)" if n else "") for x, n in zip(HOSTILE, lost)
    ]
    wanted = results["episode_return"].isel(drift=2).fillna(-np.inf).median("seed")
    np.testing.assert_allclose(figure.axes[0].lines[2].get_ydata(), wanted, rtol=1e-6)
    assert figure.canvas.manager is None and dict(matplotlib.rcParams) == before


def test_diverged_runs_are_drawn_below_all_others(folder):
    results = pg.load(folder).isel(drift=2)
    lost = results["diverged"].any("seed").sortby("noise").values
    assert lost.tolist() == [False, True, True]
    (ax,) = pg.plots.sensitivity(results, "noise").axes
    np.testing.assert_array_equal(ax.lines[0].get_ydata() == -np.inf, lost)
    marks = ax.collections[0]
    assert marks.get_offsets().tolist() == [[1, 0], [10, 0]]
    assert marks.get_offset_transform() is ax.get_xaxis_transform() and ax.get_xlim()[1] > 10
    (ax,) = pg.plots.curves(results.sel(noise=10)).axes
    assert ax.collections[0].get_offsets()[-1].tolist() == [100, 0] and ax.get_xlim()[1] > 100


def test_sensitivity_sorts_a_numeric_axis_and_names_a_textual_one(folder):
    results = pg.load(folder)
    (ax,) = pg.plots.sensitivity(results, "noise").axes
    assert ax.get_xscale() == "log" and ax.lines[3].get_xdata().tolist() == [0.1, 1, 10]
    wanted = results["episode_return"].isel(drift=3, step=-1).sortby("noise").fillna(-np.inf).mean("seed")
    np.testing.assert_allclose(ax.lines[3].get_ydata(), wanted, rtol=1e-6)
    figure = pg.plots.sensitivity(results, "drift")
    assert len(legend(figure)) == 3
    assert [tick.get_text() for tick in figure.axes[0].get_xticklabels()] == list(HOSTILE)
    with pytest.raises(pg.InputError, match="Did you mean 'noise'"):
        pg.plots.sensitivity(results, "noice")


def test_probed_estimators_get_a_line_each():
    run = pg.train(walk(fails_below=np.inf), ENV, steps=20, probes=Peek())
    assert legend(pg.plots.curves(run, "both")) == ["a (1 of 1 diverged)", "b (1 of 1 diverged)"]
    listed = sweep(grid=[{"drift": 1}, {"drift": 2}], seeds=2, probes=Peek())
    assert legend(pg.plots.sensitivity(listed, "drift", "both")) == ["a", "b"]


def test_bias_and_variance_are_drawn_where_they_are_known():
    figure = pg.plots.bias_variance(comparison())
    assert legend(figure) == [*HOSTILE, "broken"]
    assert figure.axes[0].lines[1].get_xydata().tolist() == [[1.5, 0.5]]
    (ax,) = pg.plots.variance(comparison(exact=False)).axes
    assert [text.get_text() for text in ax.texts] == ["1", "1.5", "2", "2.5", "not finite"]
    with pytest.raises(pg.InputError, match="no exact gradient"):
        pg.plots.bias_variance(comparison(exact=False))


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_report_stands_alone_and_keeps_labels_as_text(folder):
    page = Page(pg.report(folder, comparison=comparison()))
    assert set(HOSTILE) < set(page.texts)
    assert not {"b", "i", "script", "link"} & set(page.tags)
    assert page.links and all(link.startswith("data:image/") for link in page.links)
    diverged = int(pg.load(folder)["diverged"].sum())
    assert any(text.startswith(f"{diverged} of the runs diverged") for text in page.texts)
    with pytest.raises(pg.InputError, match="not a page"):
        pg.report(folder, folder / "experiment.json")


@pytest.mark.parametrize(
    "make",
    [
        lambda: pg.train(walk(fails_below=np.inf), ENV, steps=10),
        lambda: sweep(grid=[{"drift": x} for x in range(120)] + [{"noise": 2}], seeds=2),
        lambda: sweep(grid={"drift": [1, 2]}, seeds=2, probes=Peek()),
    ],
    ids=["one diverged run", "many listed points", "probes"],
)
def test_any_results_can_be_reported(tmp_path, make):
    results = make()
    if not isinstance(results, pg.Run):
        results = results.drop_vars(["draw", "gravity", "progress"])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        page = Page(pg.report(results, tmp_path / "new" / "page.html"))
    assert "walk on CartPole-v1" in page.texts and "interquartile mean" in page.texts
    assert page.tags.count("tr") <= 101


def test_tables_have_a_row_for_each_run_and_point_and_no_formula(folder, tmp_path):
    results, frame = pg.load(folder), pg.to_pandas(folder)
    assert list(frame)[:4] == ["drift", "noise", "seed", "step"] and len(frame) == 4 * 3 * 8 * 10
    np.testing.assert_array_equal(frame["draw"], results["draw"].values.ravel())
    with pg.to_csv(results, tmp_path / "all.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert {row["drift"] for row in rows} == set(HOSTILE) - {"=1+1"} | {"'=1+1"}
    np.testing.assert_array_equal(np.float32([row["draw"] for row in rows]), frame["draw"])
    summary = pg.stats.summary(results)
    assert "'=1+1,10.0," in pg.to_csv(summary, tmp_path / "summary.csv").read_text()
    assert "=1+1" in summary.index
    assert len(pg.to_pandas(pg.train(walk(), ENV, steps=30))) == 3
