"""The suites, by name and by object. Each has a module here, and is imported on first use.

A module has `task_named(text)`, the spelling of a task; `make(task)`, the suite's own object; and `Adapter`.
"""

import functools
import importlib
from types import ModuleType
from typing import Any

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax.envs.suites.base import Suite

# The prefix of a name, which is also the extra that installs the suite; and the package that it imports.
PACKAGES = {
    "brax": "brax",
    "playground": "mujoco_playground",
    "jumanji": "jumanji",
    "craftax": "craftax",
    "navix": "navix",
    "xminigrid": "xminigrid",
    "pgx": "pgx",
}


def by_name(name: str) -> tuple[Suite, Any]:
    """The environment and parameters that "suite/task" names. Equal names give one object."""
    prefix, _, task = name.partition("/")
    suite = checks.choice("suite", prefix, PACKAGES)
    return _made(suite, _module(suite).task_named(task))


def by_object(env: Any) -> Suite | None:
    """The adapter for an environment of a suite, or of a subclass of one; None for anything else."""
    packages = {kind.__module__.partition(".")[0] for kind in type(env).__mro__}
    for suite, package in PACKAGES.items():
        if package in packages and isinstance(env, (adapter := _module(suite).Adapter).takes):
            return adapter(env)
    return None


@functools.cache
def _made(suite: str, task: str) -> tuple[Suite, Any]:
    made = _module(suite).make(task)
    env, params = made if isinstance(made, tuple) else (made, None)
    adapter = _module(suite).Adapter(env, task)
    return adapter, adapter.default_params if params is None else params


def _module(suite: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__name__}.{suite}")
    except ModuleNotFoundError as error:
        raise InputError(
            f"{suite}/ environments need the module {error.name}, which is not installed. Run: pip install "
            f"{_REQUIREMENTS.get(suite, suite)}. That is the extra pg-jax[{suite}]."
        ) from error


_REQUIREMENTS = {"brax": 'brax "mujoco<4" "mujoco-mjx<4"', "jumanji": "jumanji dm-tree"}
