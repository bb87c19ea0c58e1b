"""What an environment must be, and what its class alone says about it."""

import importlib.metadata
import inspect
from typing import Any, Protocol

import jax
from jax import Array

from pg_jax._util.checks import InputError
from pg_jax._util.precision import float32
from pg_jax.envs.bridge import Bridge, StepResult

METHODS = ("reset", "step", "action_space")


class Environment(Protocol):
    """gymnax 1.1's interface. The object is hashable, and its methods are pure and can be traced.

    Observations, states and parameters are pytrees. An `observation_space(params)` is optional.
    """

    @property
    def default_params(self) -> Any: ...

    def action_space(self, params: Any) -> Any:
        """A `Discrete`, a `MultiDiscrete` or a `Box`."""

    def reset(self, key: Array, params: Any) -> tuple[Any, Any]:
        """The first (obs, state) of an episode."""

    def step(self, key: Array, state: Any, action: Array, params: Any) -> StepResult:
        """One step. After an ending, `obs` and `state` begin the next episode.

        `info["final_observation"]` is the observation before any such reset.
        """


def gymnax_environments() -> Any:
    """`gymnax.environments`. Importing it makes arrays, which must not pick up a caller's trace or x64."""
    with float32(), jax.ensure_compile_time_eval():
        import gymnax

    base = getattr(getattr(getattr(gymnax, "environments", None), "environment", None), "Environment", None)
    if not hasattr(base, "is_truncated"):
        owners = " and ".join(sorted(set(importlib.metadata.packages_distributions().get("gymnax", []))))
        raise InputError(
            f"`import gymnax` gives {gymnax.__file__}, which is not gymnax 1.1. Installed under that name: "
            f"{owners or 'nothing'}. Remove the other package, and run pip install --force-reinstall gymnax."
        )
    return gymnax.environments


def is_environment(value: Any) -> bool:
    """Whether `value` has an environment's methods."""
    return not isinstance(value, type) and all(callable(getattr(value, name, None)) for name in METHODS)


def wrapped(env: Any) -> dict[str, Any]:
    """The environments that `env` holds, by attribute. What a bridge leads to has another interface."""
    if isinstance(env, Bridge):
        return {}
    return {name: part for name, part in _attributes(env).items() if is_environment(part) and part is not env}


def name_of(env: Any) -> str:
    """Its own name, or that of its class."""
    name = getattr(env, "name", None)
    return name if isinstance(name, str) else type(env).__name__


def default_params(env: Any) -> Any:
    """From a property or a method; None if it has neither."""
    params = getattr(env, "default_params", None)
    return params() if inspect.isroutine(params) else params


def has_own(env: Any, method: str) -> bool:
    """Whether `env` has this method, and not from gymnax or from us."""
    return hasattr(env, method) and not _is_library(_owner(env, method))


def has_plain_step(env: Any) -> bool:
    """Whether `step` is only `step_env`, `is_truncated` and `reset_env`, as in gymnax's base class."""
    base = gymnax_environments().environment.Environment
    owners = [_owner(env, name) for name in ("step", "reset")]
    return all(owner is base or (owner is not None and "plain_step" in vars(owner)) for owner in owners)


def has_known_step(env: Any) -> bool:
    """Whether `step` is plain or gymnax's own, through every wrapper."""
    is_known = all(_is_library(_owner(env, name)) for name in ("step", "reset"))
    return has_plain_step(env) or (is_known and all(map(has_known_step, wrapped(env).values())))


def is_built_in(env: Any) -> bool:
    """Whether `env` is gymnax's or ours all through, with no method replaced. The tests check those."""
    if isinstance(env, Bridge):
        return False
    replaced = any(callable(getattr(type(env), name, None)) for name in _attributes(env))
    is_current = not type(env).__module__.startswith("gymnax.wrappers.") or "purerl" in type(env).__module__
    return (
        _is_library(type(env))
        and is_current
        and not replaced
        and all(map(is_built_in, wrapped(env).values()))
    )


def _owner(env: Any, method: str) -> type | None:
    """The class that defines a method; None if the object holds it, or forwards it as a wrapper does."""
    owners = (kind for kind in type(env).__mro__ if method in vars(kind))
    return None if method in _attributes(env) else next(owners, None)


def _is_library(kind: type | None) -> bool:
    """The classes that stand in for a user's old code are no more to be trusted than that."""
    module = "" if kind is None else kind.__module__
    return module.startswith(("gymnax.", "pg_jax.")) and module != "pg_jax.envs.legacy"


def _attributes(env: Any) -> dict[str, Any]:
    return getattr(env, "__dict__", {})
