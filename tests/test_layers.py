import ast
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "pg_jax"
LAYERS = ["core", "estimators", "exact", "verification", "testing", "algorithms", "runs", "cli", "__main__"]


def layer(name):
    return LAYERS.index(name) if name in LAYERS else 0


def test_imports_point_one_way():
    upward = []
    for path in PACKAGE.rglob("*.py"):
        own = layer(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("pg_jax"):
                parts = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                upward += [(path.name, part) for part in parts if layer(part) > own]
    assert upward == []


def test_the_maths_loads_no_plotting_storage_or_environments():
    heavy = ["xarray", "orbax", "tyro", "matplotlib", "gymnax"]
    code = f"import sys, pg_jax as pg; pg.verify, pg.exact, pg.ppo; print(set({heavy}) & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
