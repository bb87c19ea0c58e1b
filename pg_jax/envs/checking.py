"""The check of a user's environment: what `reset` and `step` return, and then what its episodes do."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax._util.checks import InputError
from pg_jax._xla.jaxprs import made_bytes
from pg_jax._xla.tracing import fingerprint, keyed_on, new_key, same_code
from pg_jax.envs.adapter import Env
from pg_jax.envs.bridge import FINAL, StepResult
from pg_jax.envs.trials import Trials

_SAME_TYPES = "Its reset and its step must give states, and observations, of the same shapes and types."
# By the words of an error in the first step: what it most likely means.
_CAUSES = {
    "values to unpack": "In gymnax 1.1, `step` returns (obs, state, reward, terminated, truncated, info).",
    "attribute 'time'": "Give its state a field `time` that counts the steps, or write its own is_truncated.",
    "attribute 'max_steps_in_episode'": "Give its parameters that field, or give it its own is_truncated.",
    "'NoneType'": "If max_steps_in_episode is None, make it a number: 2**31 - 1 means no limit.",
    "hashable": "It must be hashable, as a plain class or a frozen dataclass is.",
    "lax.select": _SAME_TYPES,
    "select cases": _SAME_TYPES,
}
_NEEDS_VALUE = (TypeError, IndexError)
# Below this, a loop that draws only the needed starts costs more than it saves.
_COSTLY_BYTES = 2**16


@dataclasses.dataclass(frozen=True)
class _Program:
    """An environment, equal to any other that traces to the same program."""

    identity: Any
    env: Env = dataclasses.field(compare=False)


@same_code()
def checked(env: Env) -> Env:
    """`env` with the traits that its own code shows, or an `InputError`."""
    with explained(env.name):
        try:
            code = _code(env)
        except _NEEDS_VALUE:
            if not env.traits.plain_step:
                raise
            # It uses a count or a flag as a Python value, as in `range(params.substeps)`.
            code = _code(env := env.with_traits(traced_params=False))
        with keyed_on(new_key()):
            traits, trials = _examined(_Program((code, env.traits, env.layout), env))
    return env.with_traits(**traits, **trials.run(env.leaves))


def with_types(env: Env) -> Env:
    """`checked` for a suite's environment, whose adapter knows its endings. It compiles nothing."""
    if env.env.is_fixed:
        return env.with_traits(dtypes=_fixed_types(_Program((env.env, env.layout), env)))
    with explained(env.name), keyed_on(new_key()):
        return env.with_traits(dtypes=_common_types(env))


@functools.lru_cache(128)
def _fixed_types(program: _Program) -> tuple[Any, ...]:
    return _common_types(program.env)


@functools.lru_cache(128)
def _examined(program: _Program) -> tuple[dict[str, Any], Trials]:
    env = program.env.with_traits(dtypes=_common_types(program.env))
    return {"dtypes": env.traits.dtypes, "costly_reset": _has_costly_reset(env)}, Trials(env)


def _has_costly_reset(env: Env) -> bool:
    """Whether a reset writes much, and more than a step does, as one that builds a level would."""
    if not env.traits.plain_step:
        return False
    reset, (_, state) = jax.make_jaxpr(_start, return_shape=True)(env)
    if (cost := sum(made_bytes(reset.jaxpr))) < _COSTLY_BYTES:
        return False
    step = jax.make_jaxpr(_step)(env, state, jax.ShapeDtypeStruct(*env.action_type))
    return cost > sum(made_bytes(step.jaxpr))


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """A block that turns the usual errors of a first step into an `InputError` with their cause."""
    try:
        yield
    except (TypeError, ValueError, AttributeError) as error:
        cause = next((cause for words, cause in _CAUSES.items() if words in str(error)), None)
        if cause is None or isinstance(error, InputError):
            raise
        raise InputError(
            f"{name} cannot take a step: {str(error).splitlines()[0].rstrip('.')}. {cause}"
        ) from error


def _code(env: Env) -> str:
    action = jax.ShapeDtypeStruct(*env.action_type)
    return fingerprint(_first_step, env, action).code


def _first_step(env: Env, action: Array) -> tuple[Any, StepResult]:
    start = _start(env)
    return start, _step(env, jax.tree.map(jnp.asarray, start[1]), action)


def _start(env: Env) -> tuple[Any, Any]:
    start = env.env.reset(jax.random.key(0), env.params)
    if not isinstance(start, tuple) or len(start) != 2:
        raise InputError(f"{env.name}.reset must return (obs, state).")
    return _arrays(env, start)


def _step(env: Env, state: Any, action: Array) -> StepResult:
    result = env.own_step(jax.random.key(1), state, action)
    if len(result) != 6 or not hasattr(result[5], "keys") or FINAL not in result[5]:
        raise InputError(
            f"{env.name}.step must return (obs, state, reward, terminated, truncated, info) with "
            f"info[{FINAL!r}], as in gymnax 1.1."
        )
    obs, after, reward, terminated, truncated, final = _arrays(env, (*result[:5], result[5][FINAL]))
    for name, value in {"a reward": reward, "`terminated`": terminated, "`truncated`": truncated}.items():
        if getattr(value, "size", 0) != 1 or jnp.iscomplexobj(value):
            shapes = jax.tree.map(jnp.shape, value)
            raise InputError(f"{env.name} gives {name} of shape {shapes}; one number is needed.")
    return obs, after, reward, terminated, truncated, final


def _arrays(env: Env, tree: Any) -> Any:
    for leaf in jax.tree.leaves(tree):
        if not isinstance(leaf, Array | np.ndarray | np.generic | int | float):
            raise InputError(
                f"{env.name} returns a {type(leaf).__name__}, but observations and states must be pytrees of "
                "arrays. Use a dictionary, a NamedTuple or a flax.struct.dataclass."
            )
    return jax.tree.map(jnp.asarray, tree)


def _common_types(env: Env) -> tuple[Any, ...]:
    """For each leaf of (obs, state), a type that holds both what `reset` and what `step` put there."""
    tree: Any
    named, tree = jax.tree.flatten_with_path(jax.eval_shape(_start, env))
    held = [leaf for _, leaf in named]
    while True:
        _, state = jax.tree.unflatten(tree, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in held])
        after = jax.eval_shape(_step, env, state, jax.ShapeDtypeStruct(*env.action_type))[:2]
        if tree != jax.tree.structure(after):
            raise InputError(
                f"{env.name} starts with {tree}, but steps to {jax.tree.structure(after)}. {_SAME_TYPES}"
            )
        wider = [
            _wider(env.name, path, old, new)
            for (path, _), old, new in zip(named, held, jax.tree.leaves(after))
        ]
        if [x.dtype for x in wider] == [x.dtype for x in held]:
            return tuple(x.dtype for x in held)
        held = wider


def _wider(name: str, path: tuple[Any, ...], first: Any, later: Any) -> Any:
    if first.shape == later.shape:
        for wide, narrow in ((first, later), (later, first)):
            if _holds(wide.dtype, narrow):
                return wide
    part = ("observation", "state")[path[0].idx] + jax.tree_util.keystr(path[1:])
    raise InputError(
        f"{name}'s {part} is {first.dtype}{list(first.shape)} after a reset, but {later.dtype}"
        f"{list(later.shape)} after a step. {_SAME_TYPES}"
    )


def _holds(dtype: Any, value: Any) -> bool:
    """A weak integer is a literal, such as the 0 in `State(stock=0)`."""
    is_literal = value.weak_type and value.dtype == np.int32 and dtype == np.float32
    is_number = all(jnp.issubdtype(x, jnp.number) or x == np.bool_ for x in (dtype, value.dtype))
    return dtype == value.dtype or is_literal or (is_number and np.can_cast(value.dtype, dtype))
