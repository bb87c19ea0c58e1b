import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "pg_jax"
# A module that is not named here belongs to the core.
LAYERS = [
    *(
        "_util",
        "_xla",
        "core",
        "collect",
        "objectives",
        "estimators",
        "exact",
        "verification",
        "testing",
        "algorithms",
    ),
    *("storage", "runs", "analysis", "cli", "__main__"),
]
INTERNALS = re.compile(r"jax\.(_src|extend|interpreters|experimental)\b")


def layer(name):
    return LAYERS.index(name if name in LAYERS else "core")


def names_used(source, package):
    """The dotted name of all that `source` imports, in any form of statement, or reaches by attribute."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package.split(".")[: package.count(".") + 2 - node.level] if node.level else []
            module = ".".join([*base, *filter(None, [node.module])])
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def upward(source, package, own):
    parts = [name.split(".")[1] for name in names_used(source, package) if name.startswith("pg_jax.")]
    return [part for part in parts if layer(part) > layer(own)]


def modules():
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        yield path, path.read_text(encoding="utf-8"), ".".join(parts[:-1]), parts[1]


def test_imports_point_one_way():
    # types.py names the classes of other layers, for the type checker alone.
    found = {path.name: upward(*module) for path, *module in modules() if upward(*module)}
    assert found == {"types.py": ["collect"] * len(found["types.py"])}


@pytest.mark.parametrize(
    "source",
    [
        "import pg_jax.runs.loop",
        "import os, pg_jax.runs as runs",
        "from pg_jax import runs",
        "from pg_jax.runs.loop import Loop",
        "from ..runs import loop",
        "from .. import runs",
        "import pg_jax\ndef late():\n    return pg_jax.runs.loop",
    ],
)
def test_an_upward_import_is_seen_in_every_form(source):
    assert set(upward(source, "pg_jax.exact", "exact")) == {"runs"}
    assert upward(source, "pg_jax.cli", "cli") == []


def test_only_one_folder_touches_the_internals_of_jax_and_the_options_of_xla():
    touching = {
        own
        for _, source, package, own in modules()
        if any(map(INTERNALS.match, names_used(source, package))) or re.search(r"[\"']-*xla_|XLA_", source)
    }
    assert touching == {"_xla"}


def test_the_maths_loads_no_plotting_storage_or_environments():
    heavy = ["xarray", "orbax", "tyro", "matplotlib", "gymnax"]
    code = f"import sys, pg_jax as pg; pg.verify, pg.exact, pg.ppo; print(set({heavy}) & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
