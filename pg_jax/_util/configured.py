"""A plain function with its keyword settings as a pytree, so that float settings sweep in one compile."""

import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import struct

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax._util.settings import Ceiling, Count, Fraction, Weight


class Configured(struct.PyTreeNode):
    """A function with settings. Floats and arrays are leaves; counts, flags and names are static."""

    leaves: dict[str, Any]
    function: Callable[..., Any] = struct.field(pytree_node=False)
    static: tuple[tuple[str, Any], ...] = struct.field(pytree_node=False)

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    @property
    def settings(self) -> dict[str, Any]:
        return {**self.leaves, **dict(self.static)}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.function(*args, **kwargs, **self.settings)
        except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
            raise InputError(
                f"{self.name} needs the value of a traced array, as `if`, float() and NumPy do. The batch "
                "and float settings are traced: use jnp and jnp.where, or make the setting an int or a bool."
            ) from error
        except (KeyError, AttributeError) as error:
            hint = _hint(error, kwargs.get("batch", args[0] if args else None))
            if hint is None:
                raise
            raise InputError(f"{self.name} does not fit here: {hint}") from error
        except InputError as error:
            if str(error).startswith(f"{self.name} "):
                raise
            raise InputError(f"{self.name} does not fit here: {error}") from error


def configure(function: Any, **settings: Any) -> Configured:
    """`function` with some keyword settings changed, as in `configure(pg.estimators.gae, lam=0.5)`.

    `functools.partial` with keywords means the same wherever pg_jax takes a function.
    """
    if isinstance(function, Configured):
        if not settings:
            return function
        function, current = function.function, function.settings
    elif isinstance(function, functools.partial) and not function.args:
        return configure(configure(function.func, **function.keywords), **settings)
    elif callable(function):
        current = dict(_keywords(function)[0])
    else:
        raise InputError(f"A function is needed, not {function!r}.")

    defaults, names, takes_any = _keywords(function)
    owner = getattr(function, "__name__", "the function")
    for given, value in settings.items():
        name = given if takes_any else checks.choice(f"setting of {owner}", given, names)
        current[name] = _like(name, value, dict(defaults).get(name))
        _check_range(function, name, current[name])
    leaves = {name: value for name, value in current.items() if _is_leaf(value)}
    static = {
        name: tuple(v) if isinstance(v, list) else v for name, v in current.items() if name not in leaves
    }
    return Configured(leaves, function, tuple(sorted(static.items())))


def _hint(error: KeyError | AttributeError, batch: Any) -> str | None:
    """What it most likely means that an estimator missed a part of the batch."""
    if isinstance(error, KeyError) and hasattr(batch, "critic"):
        return (
            f"it looks up {error}. If that is in batch.critic, which holds {sorted(batch.critic)}, pass the "
            "critic that returns it, as critic=pg.Critic(...)."
        )
    if isinstance(error, AttributeError) and hasattr(error.obj, "from_noise"):
        return (
            f"the policy is a {type(error.obj).__name__}, which has no {error.name}. Tables and the battery "
            "of verify have discrete actions; pg.LQG() has continuous ones."
        )
    return None


def _keywords(function: Callable[..., Any]) -> tuple[list[tuple[str, Any]], list[str], bool]:
    """The defaults of a function's settings, the names it takes after the first, and whether it takes any."""
    rest = list(inspect.signature(function).parameters.values())[1:]
    named = [p for p in rest if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)]
    defaults = [(p.name, p.default) for p in named if p.default is not p.empty]
    return defaults, [p.name for p in named], any(p.kind is p.VAR_KEYWORD for p in rest)


def _check_range(function: Callable[..., Any], name: str, value: Any) -> None:
    """Refuses a value that the annotation of its setting rules out, as `settings.Fraction` does -3."""
    annotation = getattr(inspect.signature(function).parameters.get(name), "annotation", None)
    if annotation in (Fraction, Ceiling, Weight, Count) and not isinstance(value, jax.core.Tracer):
        for entry in np.ravel(value).tolist():
            annotation.__metadata__[0](name, entry)


def _is_leaf(value: Any) -> bool:
    return isinstance(value, float | np.floating | np.ndarray | jax.Array)


def _like(name: str, value: Any, default: Any) -> Any:
    """A number, or one typed as text, in the type of the default: `lam=1` must not become static."""
    if not isinstance(value, numbers.Real | str | np.bool_):
        return value
    if isinstance(default, bool):
        return checks.flag(name, value)
    if isinstance(default, float):
        return checks.number(name, value, finite=False)
    if isinstance(default, int):
        number = checks.number(name, value, finite=False)
        return int(number) if number.is_integer() else number
    return value
