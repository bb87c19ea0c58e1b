"""Environments and wrappers written for gymnax 0.0.9, whose `step` gave (obs, state, reward, done, info).

Each layer gets the interface of gymnax 1.1, and keeps its own state. It is then checked like any other.
"""

import dataclasses
import inspect
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pg_jax._util.trees import where
from pg_jax._xla.tracing import fingerprint
from pg_jax.envs import protocol, suites
from pg_jax.envs.actions import read_actions
from pg_jax.envs.bridge import FINAL, LIMIT, Bridge, StepResult, copy_with
from pg_jax.envs.unending import without_terminations

_LIMIT_NAMES = (LIMIT, "max_timesteps")


def may_be_old(env: Any) -> bool:
    """Whether it ends episodes through an `is_terminal` of its own, as gymnax 1.1 would not notice."""
    if is_renewed(env):
        return False
    inner = _wrapped(env).values()
    return any(map(may_be_old, inner)) if inner else protocol.has_own(env, "is_terminal")


def warn_of_inherited_limit(env: Any, params: Any) -> None:
    """For an environment that shows no sign of being old, except that its episodes have one step."""
    if not is_renewed(env) and not protocol.has_own(env, "is_truncated") and not _is_meant(params):
        warnings.warn(
            f"{protocol.name_of(env)}'s episodes end after one step, by the {LIMIT} that its parameters "
            "inherit from gymnax. Declare that field in their class, with the limit that you mean.",
            stacklevel=2,
        )


def is_renewed(env: Any) -> bool:
    """Whether `env` came from `renewed`."""
    return isinstance(env, OldEnvironment | OldWrapper)


def renewed(env: Any, params: Any) -> Any:
    """`env` with the interface of gymnax 1.1; the same object if no layer of it is old."""
    if isinstance(env, Bridge | OldWrapper):
        return env
    if (suite := suites.by_object(env)) is not None:
        return suite
    parts = _wrapped(env)
    if len(parts) != 1:
        return OldEnvironment(env, params) if _is_old(env, params) else env
    ((name, part),) = parts.items()
    inner = renewed(part, params)
    wrapper = OldWrapper(env, name, inner, gets_five=False)
    try:
        values = _count_values(wrapper.rewrapped(), params)
    except ValueError as error:
        if "too many values to unpack" not in str(error):
            raise
        return OldWrapper(env, name, inner, gets_five=True)
    return env if inner is part and values != 5 else wrapper


class OldEnvironment(Bridge):
    """An ending is a truncation if it would not have come with a time limit one step longer."""

    def __init__(self, source: Any, params: Any) -> None:
        super().__init__(source)
        self.limit_name = next((name for name in _LIMIT_NAMES if hasattr(params, name)), LIMIT)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "source"), name)

    @property
    def name(self) -> str:
        return protocol.name_of(self.source)

    @property
    def default_params(self) -> Any:
        return protocol.default_params(self.source)

    def action_space(self, params: Any) -> Any:
        return self.source.action_space(params)

    def begin(self, key: Array, params: Any) -> tuple[Any, Any]:
        return self.source.reset(key, params)

    def advance(self, key: Array, state: Any, action: Array, params: Any) -> StepResult:
        is_plain = protocol.has_plain_step(self.source)
        step = self.source.step_env if is_plain else self.source.step
        obs, after, reward, done, info = step(key, state, action, params)
        info = dict(info or {})
        terminated = done = jnp.asarray(done, bool)
        if getattr(params, self.limit_name, None) is not None:
            # The compiler merges what these steps share.
            unhurried, _, _, ends, _ = step(key, state, action, _longer(params, self.limit_name))
            terminated = done & jnp.asarray(ends, bool)
            obs = obs if is_plain else where(jnp.any(done > terminated), *_arrays(unhurried, obs))
        if not is_plain and protocol.has_own(self.source, "step_env"):
            # Its own reset is then never chosen, and so never computed.
            obs, after, *_ = without_terminations(self.source).step(key, state, action, params)
        if FINAL in info and "truncated" in info:
            obs, terminated = info[FINAL], done & ~_is_cut(info)
        if is_plain and hasattr(after, "time") and getattr(params, LIMIT, None) is not None:
            done |= self.source.is_truncated(after, params) & _is_meant(params)
        return obs, after, reward, terminated, done & ~terminated, info


class OldWrapper:
    """A wrapper, run around the renewed `inner`. Which kind an ending is passes through it in `info`."""

    def __init__(self, source: Any, inner_name: str, inner: Any, gets_five: bool) -> None:
        self.inner, self._wrapper = inner, (source, inner_name, gets_five)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OldWrapper) and (self.inner, self._wrapper) == (other.inner, other._wrapper)

    def __hash__(self) -> int:
        return hash((self.inner, self._wrapper))

    def __getattr__(self, name: str) -> Any:
        object.__getattribute__(self, "inner")
        return getattr(self.rewrapped(), name)

    def rewrapped(self) -> Any:
        source, inner_name, gets_five = self._wrapper
        return copy_with(source, **{inner_name: _FiveValues(self.inner) if gets_five else self.inner})

    def step(self, key: Array, state: Any, action: Array, params: Any = None) -> StepResult:
        result = self.rewrapped().step(key, state, action, params)
        if len(result) != 5:
            return result
        obs, state, reward, done, info = result
        done, info = jnp.asarray(done, bool), {FINAL: obs, **(info or {})}
        truncated = done & _is_cut(info)
        return obs, state, reward, done & ~truncated, truncated, info


class _FiveValues:
    def __init__(self, env: Any) -> None:
        self._env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_env"), name)

    def step(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        obs, state, reward, terminated, truncated, info = self._env.step(*args, **kwargs)
        info = {**info, "terminated": terminated, "truncated": truncated}
        return obs, state, reward, jnp.logical_or(terminated, truncated), info


def _wrapped(env: Any) -> dict[str, Any]:
    """One that leaves `step` to gymnax's base class is no wrapper, whatever it holds."""
    return {} if protocol.has_plain_step(env) else protocol.wrapped(env)


def _is_old(env: Any, params: Any) -> bool:
    if not protocol.has_plain_step(env):
        return _count_values(env, params) == 5
    if protocol.has_own(env, "is_truncated") or protocol.is_built_in(env):
        return False
    _, state = jax.eval_shape(lambda: env.reset(jax.random.key(0), params))
    if not hasattr(state, "time") or not hasattr(params, LIMIT):
        return True
    if not protocol.has_own(env, "is_terminal") or getattr(params, LIMIT) is None:
        return False

    def ending(params: Any) -> str:
        return fingerprint(lambda state: env.step_env(*_step_inputs(env, state, params))[3], state).code

    return not _is_meant(params) or ending(params) != ending(_longer(params, LIMIT))


def _count_values(env: Any, params: Any) -> int:
    def first_step() -> list[None]:
        state = jax.tree.map(jnp.asarray, env.reset(jax.random.key(0), params)[1])
        return [None for _ in env.step(*_step_inputs(env, state, params))]

    return len(jax.eval_shape(first_step))


def _step_inputs(env: Any, state: Any, params: Any) -> tuple[Any, ...]:
    with jax.ensure_compile_time_eval():
        actions = read_actions(protocol.name_of(env), env.action_space(params))
    shape = getattr(actions, "native_shape", ())
    return jax.random.key(0), state, jnp.zeros(shape, getattr(actions, "native_dtype", jnp.int32)), params


def _is_meant(params: Any) -> Any:
    """Whether the limit is more than the 1 of gymnax's base class, which 0.0.9 never applied."""
    owner = next((kind for kind in type(params).__mro__ if LIMIT in inspect.get_annotations(kind)), object)
    return getattr(params, LIMIT) != 1 if owner.__module__.startswith("gymnax.") else True


def _longer(params: Any, name: str) -> Any:
    change = {name: getattr(params, name) + 1}
    return params._replace(**change) if hasattr(params, "_replace") else dataclasses.replace(params, **change)


def _is_cut(info: Any) -> Array:
    return jnp.logical_and(info.get("truncated", False), jnp.logical_not(info.get("terminated", False)))


def _arrays(*trees: Any) -> Any:
    return jax.tree.map(jnp.asarray, trees)
