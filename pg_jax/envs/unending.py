"""Copies of an environment whose episodes do not end.

A wrapper that changes `obs` and passes `info` on leaves the wrong `info["final_observation"]`. The right one
is the `obs` that it would have given if the episode had gone on.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pg_jax._util.trees import where
from pg_jax.envs.bridge import FINAL, Bridge, StepResult, copy_with
from pg_jax.envs.protocol import wrapped

_MARKS = "pg_jax_marks"


def last_observation(env: Any, reported: Any, *arguments: Any) -> tuple[Any, Array]:
    """The observation before any reset in `env.step(*arguments)`, for which that `reported` one.

    Also two marks [layers, 2] for each wrapper and environment: its final observation is not its
    observation, and it truncated the episode by means that no copy can switch off.
    """
    obs, *_, info = _Unending(env).step(*arguments)
    marks = info[_MARKS]
    return _either(~jnp.any(marks[:, 0]), reported, obs), marks


def without_terminations(env: Any) -> Any:
    """A copy of `env` in which `step_env` never terminates."""
    return _copy(env, without_terminations, truncates=True)


class _Unending:
    """`env`, with a `step` that reports no ending, and shows the observation before any reset."""

    def __init__(self, env: Any) -> None:
        self._copy = _copy(env, _Unending, truncates=False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._copy, name)

    def step(self, *args: Any, **kwargs: Any) -> StepResult:
        obs, state, reward, terminated, truncated, info = self._copy.step(*args, **kwargs)
        ended, final = jnp.any(jnp.logical_or(terminated, truncated)), info.get(FINAL)
        is_stale = ~ended & ~_equal(final, obs) if _fits(final, obs) else True
        own = jnp.array([[is_stale, jnp.any(truncated)]], bool)
        marks = jnp.concatenate([jnp.reshape(info.get(_MARKS, own[:0]), (-1, 2)).astype(bool), own])
        obs, no = _either(ended, final, obs), jnp.zeros(jnp.shape(terminated), bool)
        return obs, state, reward, no, no, {**info, FINAL: obs, _MARKS: marks}


def _copy(env: Any, change: Callable[[Any], Any], truncates: bool) -> Any:
    """With `change` applied to the environments that `env` wraps, and its own terminations switched off."""
    # Empty slots do not count: on Python 3.11 every gymnax environment inherits those of `Generic`.
    has_slots = isinstance(env, tuple) or any(vars(kind).get("__slots__") for kind in type(env).__mro__)
    if not hasattr(env, "__dict__") or (has_slots and not vars(env)):
        return env
    copy = copy_with(env, **{name: change(part) for name, part in wrapped(env).items()})
    kind = type(copy)
    if isinstance(env, Bridge):

        def advance(*args: Any) -> StepResult:
            obs, state, reward, terminated, truncated, info = env.advance(*args)
            return obs, state, reward, jnp.zeros_like(terminated), truncated & truncates, info

        vars(copy)["advance"] = advance
    if hasattr(kind, "step_env"):
        step_env = copy.step_env

        def never_terminates(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
            obs, state, reward, terminated, *rest = step_env(*args, **kwargs)
            return obs, state, reward, jnp.zeros(jnp.shape(terminated), bool), *rest

        vars(copy)["step_env"] = never_terminates
    if hasattr(kind, "is_truncated") and not truncates:
        vars(copy)["is_truncated"] = lambda *args, **kwargs: jnp.bool_(False)
    return copy


def _either(condition: Array, final: Any, obs: Any) -> Any:
    if not _fits(final, obs):
        return obs
    return where(condition, *jax.tree.map(jnp.asarray, (final, obs)))


def _fits(final: Any, obs: Any) -> bool:
    def types(tree: Any) -> Any:
        return jax.tree.structure(tree), [(jnp.shape(x), jnp.result_type(x)) for x in jax.tree.leaves(tree)]

    return types(final) == types(obs)


def _equal(a: Any, b: Any) -> Array:
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b))
    return jnp.all(jnp.array([jnp.allclose(x, y, 1e-5, 0, equal_nan=True) for x, y in pairs], bool))
