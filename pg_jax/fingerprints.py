"""The fingerprints of a user's environment, policy and functions. `_xla/tracing.py` says how to use them.

A built-in part is not traced, and its code is "": it cannot change while the process lives.
"""

import dataclasses
import functools
import numbers
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pg_jax._util.precision import float32
from pg_jax._xla.tracing import fingerprint
from pg_jax.distributions import Distribution
from pg_jax.envs import Env
from pg_jax.envs.suites import Suite

_LIBRARIES = ("pg_jax", "optax", "gymnax")
_DEEPEST = 12


def is_built_in(part: Any, depth: int = 0) -> bool:
    """Whether `part` is library code with plain settings, and holds no function or object of the user's."""
    if part is None or isinstance(part, str | numbers.Number | jax.ShapeDtypeStruct):
        return True
    if isinstance(part, type):
        return _is_library(part.__module__)
    if isinstance(part, types.FunctionType) and _is_library(part.__globals__.get("__name__", "")):
        held = [cell.cell_contents for cell in part.__closure__ or ()]
    elif isinstance(part, tuple) and (type(part) is tuple or is_built_in(type(part))):
        held = list(part)
    elif dataclasses.is_dataclass(part) and is_built_in(type(part)):
        # Pytree leaves, such as an estimator's float settings, are arguments of a program.
        held = [getattr(part, field.name) for field in dataclasses.fields(part) if field.name != "leaves"]
    else:
        return False
    return depth < _DEEPEST and all(is_built_in(each, depth + 1) for each in held)


def code_of(function: Any, *args: Any) -> str:
    """Of `function(*args)`, such as an estimator on a batch, or a policy on parameters and an observation.

    `args` may be shapes. The methods of a distribution of the user's that it returns count too.
    """
    if is_built_in(function):
        return ""
    is_tree = not jax.tree_util.all_leaves([function])
    return (
        fingerprint(_call, function, *args) if is_tree else fingerprint(_call_static, *args, of=function)
    ).code


@float32()
def env_code(env: Env, used: Callable[[Env], Any] | None = None) -> str:
    """Of the environment's reset, step and action bounds, or only of what is `used`, with its attributes."""
    if isinstance(env.env, Suite) and env.env.is_fixed:
        return _fixed_code(used or one_step, *_shapes(env))
    return fingerprint(_attributes if _is_from_gymnax(env.env) else used or one_step, env).code


def one_step(env: Env) -> Any:
    """All that is ever asked of an environment, to be traced."""
    reset_key, action_key, step_key = (jax.random.key(seed) for seed in range(3))
    obs, state = env.reset(reset_key)
    action, bounds = jax.random.bits(action_key, env.actions.shape), env.bounds
    return obs, state, env.step(step_key, state, action.astype(int if bounds is None else float)), bounds


def with_methods(result: Any) -> Any:
    """`result`, and if it is a distribution of the user's, what each of its methods gives."""
    if not isinstance(result, Distribution) or is_built_in(type(result)):
        return result
    action, other = result.sample(jax.random.key(0)), jax.tree.map(jnp.flip, result)
    with_arguments = {"log_prob": (action,), "for_env": (action,), "kl": (other,)}
    answers = {}
    for name, args in ({"mode": (), "certain": (), "entropy": ()} | with_arguments).items():
        try:
            answers[name] = getattr(result, name)(*args)
        except NotImplementedError:
            answers[name] = None
    return result, action, answers


def _shapes(env: Env) -> tuple[Any, tuple[Any, ...]]:
    leaves, tree = jax.tree.flatten(env)
    return tree, tuple(jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)) for x in leaves)


@functools.lru_cache(128)
def _fixed_code(used: Callable[[Env], Any], tree: Any, shapes: tuple[Any, ...]) -> str:
    """Hashing a physics engine takes a while, so it is done once."""
    return fingerprint(used, jax.tree.unflatten(tree, shapes)).code


def _call(function: Any, *args: Any) -> Any:
    return with_methods(function(*args))


def _call_static(*args: Any, of: Any) -> Any:
    return _call(of, *args)


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _is_from_gymnax(env: Any) -> bool:
    """With no method replaced, and nothing but numbers as attributes, so that those say all about it."""
    methods = (
        x for kind in type(env).__mro__[:-2] for x in vars(kind).values() if type(x) is types.FunctionType
    )
    return (
        type(env).__module__.startswith("gymnax.")
        and all(map(is_built_in, methods))
        and all(isinstance(x, numbers.Number | np.ndarray | jax.Array) for x in jax.tree.leaves(vars(env)))
    )


def _attributes(env: Env) -> Any:
    return vars(env.env)
