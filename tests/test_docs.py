"""The manual is run: every Python block, every notebook, every link."""

import inspect
import re
import runpy
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import pg_jax as pg

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
@pytest.mark.slow
def test_the_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text(code_of(page), encoding="utf-8")
    assert "pg" in runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
@pytest.mark.slow
def test_the_notebooks_run_and_draw(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    if any("import torch" in cell.source for cell in notebook.cells):
        pytest.importorskip("torch")
    # Over local sockets, so that the kernel opens no port.
    client = NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}})
    client.km = client.create_kernel_manager()
    client.km.transport, client.km.ip = "ipc", str(tmp_path / "kernel")
    client.execute(cleanup_kc=True)
    assert any(
        "image/png" in out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", [])
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def public_names():
    yield from ((name, getattr(pg, name)) for name in pg.__all__)
    for module in (pg.exact, pg.estimators, pg.objectives):
        yield from ((name, getattr(module, name)) for name in module.__all__)


def functions_of(*modules):
    for module in modules:
        own = (pair for pair in vars(module).items() if getattr(pair[1], "__module__", "") == module.__name__)
        yield from ((name, value) for name, value in own if not name.startswith("_"))


def test_every_public_name_has_a_docstring_and_a_place_in_the_api_page():
    page = "".join(
        (ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("api.md", "which-estimator.md")
    )
    for name, value in public_names():
        assert re.search(rf"`(\w+\.)*{name}\b", page), name
        if callable(value) or inspect.ismodule(value):
            assert value.__doc__ and not value.__doc__.startswith(f"{name}("), name


# These take and give names, settings, paths, reports or other functions, and no array.
WITHOUT_ARRAYS = {
    *(
        "InputError",
        "same_code",
        "configure",
        "make_env",
        "preset",
        "running_mean",
        "load_policy",
        "report",
        "to_csv",
    ),
    *("Declaration", "as_estimator", "labelled", "variance", "bias_variance", "overview", "as_table"),
}


def test_every_docstring_of_something_with_arrays_gives_their_shapes():
    names = [*public_names(), *functions_of(pg.stats, pg.plots, pg.layouts)]
    has_arrays = [(name, value) for name, value in names if callable(value) and name not in WITHOUT_ARRAYS]
    shape = re.compile(r"\[[^]]+\]|pytrees?\s+like|scalar")
    assert [name for name, value in has_arrays if not shape.search(value.__doc__)] == []
    assert shape.search(pg.exact.theorem.__doc__) and all(
        f.__doc__ for _, f in functions_of(pg.exact.theorem)
    )
