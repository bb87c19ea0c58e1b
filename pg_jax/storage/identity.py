"""Describing any setting as JSON, so that two experiments can be compared and their difference named.

A function is described by what it does: its instructions, and the helpers and constants that it refers to.
Comments, docstrings, layout and the file that it is in play no part. Library code is known by its name.
"""

import argparse
import dataclasses
import dis
import functools
import hashlib
import importlib
import json
import math
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_LIBRARIES = ("pg_jax", "jax", "jaxlib", "flax", "optax", "chex", "gymnax", "numpy", "scipy")
# Objects of other libraries, such as a logger, hold state that has nothing to do with the results.
_WITH_SETTINGS = ("pg_jax", "gymnax", "flax", "optax")
_LOADS, _STORES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"), ("STORE_GLOBAL", "STORE_DEREF")
_MUTATORS = ("append", "extend", "add", "setdefault")


def describe(value: Any) -> Any:
    """`value` as JSON: plain values as they are; arrays, functions and objects with digests."""
    return _Describer().describe(value)


def digest(description: Any) -> str:
    """A short hash of a description."""
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:16]


def differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    """A sentence for each place where two descriptions differ."""
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict) and old.get("name") == new.get("name"):
        for key in old | new:
            if key == "code" and old.get(key) != new.get(key):
                yield f"{path}: the code of {old.get('name')} has changed"
            else:
                yield from differences(old.get(key), new.get(key), f"{path} > {key}" if path else key)
    elif (
        isinstance(old, list)
        and isinstance(new, list)
        and len(old) == len(new)
        and briefly(old) == briefly(new)
    ):
        for index, pair in enumerate(zip(old, new)):
            yield from differences(*pair, f"{path}[{index}]")
    else:
        yield f"{path} was {briefly(old)} and is now {briefly(new)}"


def briefly(description: Any) -> str:
    """A description in a few words."""
    if isinstance(description, dict):
        return str(description.get("name", "set"))
    if isinstance(description, list):
        more = f", ... ({len(description)} in all)" if len(description) > 8 else ""
        return f"[{', '.join(map(briefly, description[:8]))}{more}]"
    return "unset" if description is None else str(description)


class _Describer:
    def __init__(self) -> None:
        self.seen: dict[int, Any] = {}
        # The first package that is met, beyond the known libraries, is the user's even if it is installed.
        self.home: str | None = None

    def describe(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else str(value)
        if hasattr(type(value), "__array__") and hasattr(value, "dtype"):
            return self._array(value)
        if isinstance(value, tuple):
            return [self.describe(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted((describe(item) for item in value), key=digest)
        if id(value) in self.seen:
            return getattr(value, "__name__", type(value).__name__)
        self.seen[id(value)] = value
        if isinstance(value, list):
            return [self.describe(item) for item in value]
        if isinstance(value, Mapping):
            return {
                k if isinstance(k, str) else digest(describe(k)): self.describe(v) for k, v in value.items()
            }
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        return self._object(value)

    def _array(self, value: Any) -> Any:
        import jax

        if isinstance(value, jax.core.Tracer):
            return "traced"
        is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(value) if is_key else value)
        if array.ndim == 0 or array.dtype == object:
            return self.describe(array.tolist())
        return f"{array.dtype}{list(array.shape)} {hashlib.sha256(array.tobytes()).hexdigest()[:16]}"

    def _function(self, function: Any) -> Any:
        module, code = function.__globals__.get("__name__") or "", function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        known = {name: cell.cell_contents for name, cell in cells.items() if "empty>" not in repr(cell)}
        if self._is_library(module):
            # What it closes over are its settings, as in optax.adam(1e-3).
            return _entry(function.__name__, self.describe(known))
        steps = list(_instructions(code))
        words = {word for _, word in steps if isinstance(word, str)}
        scopes = {"LOAD_GLOBAL": function.__globals__, "LOAD_NAME": function.__globals__, "LOAD_DEREF": known}
        used = {name: scopes[op][name] for op, name in steps if op in scopes and name in scopes[op]}
        used |= {name: _imported(name) for op, name in steps if op == "IMPORT_NAME"}
        for name in _changed_names(steps):
            if name in used and not callable(used[name]) and not isinstance(used[name], types.ModuleType):
                del used[name]
        if function.__defaults__ or function.__kwdefaults__:
            used["defaults"] = function.__defaults__, function.__kwdefaults__
        parts = {name: self._used(value, words) for name, value in used.items()}
        marks = {"gradient_estimator": True} if getattr(function, "returns_gradient", False) else {}
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        return _entry(function.__name__, parts | marks) | {"code": digest([names, describe(steps)])}

    def _used(self, value: Any, words: set[str], within: tuple[Any, ...] = ()) -> Any:
        """Of a module of the user's, only the parts that the code names count."""
        if not isinstance(value, types.ModuleType) or self._is_library(value.__name__) or value in within:
            return self.describe(value)
        named = sorted(words & vars(value).keys())
        return _entry("module", {n: self._used(vars(value)[n], words, (*within, value)) for n in named})

    def _class(self, kind: type) -> Any:
        own = [base for base in reversed(kind.__mro__) if not self._is_library(base.__module__)]
        parts = {
            name: part
            for base in own
            for name, part in vars(base).items()
            if not name.startswith(("__", "_abc_"))
            or name in ("__call__", "__post_init__", "__getattr__")
            or (name == "__init__" and not dataclasses.is_dataclass(base))
        }
        return _entry(kind.__name__, self.describe(parts))

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, functools.partial):
            return _entry("partial", self.describe({"of": value.func, "args": value.args, **value.keywords}))
        if isinstance(value, types.MethodType):
            return self.describe((value.__func__, value.__self__))
        if isinstance(value, property | functools.cached_property):
            return self.describe(value.fget if isinstance(value, property) else value.func)
        if isinstance(value, staticmethod | classmethod):
            return self.describe(value.__func__)
        state = getattr(value, "__dict__", {})
        if "__wrapped__" in state:
            return self.describe(state["__wrapped__"])
        if dataclasses.is_dataclass(value):
            # A linen module's parent says where it was made, not what it does.
            state = {
                f.name: getattr(value, f.name, None) for f in dataclasses.fields(value) if f.name != "parent"
            }
        elif not (
            isinstance(value, types.SimpleNamespace | argparse.Namespace)
            or kind.__module__.partition(".")[0] in _WITH_SETTINGS
            or not self._is_library(kind.__module__)
        ):
            return kind.__name__ if isinstance(value, Iterator) or " 0x" in repr(value) else repr(value)
        lasting = {
            k: v for k, v in state.items() if not isinstance(getattr(kind, k, 0), functools.cached_property)
        }
        own = {} if self._is_library(kind.__module__) else {"class": kind}
        return _entry(kind.__name__, self.describe(own | lasting))

    def _is_library(self, module: str) -> bool:
        package = module.partition(".")[0]
        if package in _LIBRARIES or package in sys.builtin_module_names:
            return not module.startswith("pg_jax.estimators")
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        if "site-packages" in file or "dist-packages" in file:
            self.home = self.home or package
            return package != self.home
        if package in sys.stdlib_module_names and file.startswith(sysconfig.get_path("stdlib")):
            return True
        self.home = self.home or package
        return False


def _entry(name: str, parts: dict[str, Any]) -> dict[str, Any]:
    """`parts` under a name. The keys "name" and "code" are the entry's own."""
    return {"name": name} | {f"{k} " if k in ("name", "code") else k: v for k, v in parts.items()}


def _instructions(code: types.CodeType) -> Iterator[tuple[str, Any]]:
    """Of `code` and the functions in it. A jump counts instructions, since layout can move offsets."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG")]
    offsets = np.array([step.offset for step in steps])
    for step in steps:
        if isinstance(step.argval, types.CodeType):
            yield from _instructions(step.argval)
        elif step.opcode in dis.hasjrel:
            yield step.opname, int(np.searchsorted(offsets, step.argval))
        else:
            # In Python 3.11 the names of keyword arguments are not looked up for us.
            yield step.opname, code.co_consts[step.arg or 0] if step.opname == "KW_NAMES" else step.argval


def _changed_names(steps: list[tuple[str, Any]]) -> Iterator[str]:
    """What the code itself changes, such as a count of its calls, is no constant."""
    for (op, name), (second, word), (third, _) in zip(steps, steps[1:], [*steps[2:], ("", None)]):
        calls_mutator = second in ("LOAD_ATTR", "LOAD_METHOD") and word in _MUTATORS
        assigns_item = second == "LOAD_CONST" and third in ("COPY", "STORE_SUBSCR")
        assigns_attribute = second == "COPY" and third == "LOAD_ATTR"
        if op in _STORES or (op in _LOADS and (calls_mutator or assigns_item or assigns_attribute)):
            yield name


def _imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except (ImportError, ValueError):
        return None
