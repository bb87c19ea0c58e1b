"""From whatever names an environment to an `Env`, with what gymnax leaves unsaid about it."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax._util.precision import float32
from pg_jax.envs import protocol
from pg_jax.envs.actions import read_actions
from pg_jax.envs.adapter import Env, Traits
from pg_jax.envs.checking import checked
from pg_jax.envs.protocol import Environment
from pg_jax.envs.spaces import read_classes

_NO_LIMIT = np.iinfo(np.int32).max
_LIMIT_IS_END = ("DiscountingChain-bsuite", "BernoulliBandit-misc", "GaussianBandit-misc")


def make_env(env: Any, env_params: Any = None) -> Env:
    """An `Env` from a gymnax name, an environment (wrapped or your own), an (env, params) pair or an `Env`.

    `env_params` is a whole parameter object, or a dictionary of the fields to change. An environment of your
    own is checked here: it then gives the steps that its own `step` does, or is refused.
    """
    with float32():
        if isinstance(env, Env) and env_params is None and protocol.is_built_in(env.env):
            return env
        # Making an environment gives arrays that outlast the caller's trace.
        with jax.ensure_compile_time_eval():
            env, params = _environment_and_params(env)
            if isinstance(env_params, Mapping):
                params = _changed(params, env_params)
            elif env_params is not None:
                params = env_params
            traits = _traits(env, params)
        leaves, tree = jax.tree.flatten(params)
        is_static = [isinstance(leaf, int | str) for leaf in leaves]
        made = Env(
            leaves=tuple(None if fixed else leaf for leaf, fixed in zip(leaves, is_static)),
            env=env,
            traits=traits,
            layout=(tree, tuple(leaf if fixed else None for leaf, fixed in zip(leaves, is_static))),
        )
        has_limit = getattr(params, "max_steps_in_episode", None) is not None
        return made if protocol.is_built_in(env) and has_limit else checked(made)


def _environment_and_params(env: Any) -> tuple[Environment, Any]:
    if isinstance(env, Env):
        return env.env, env.params
    if isinstance(env, str):
        protocol.gymnax_environments()
        import gymnax

        return _made(checks.choice("environment", env, gymnax.registered_envs))
    if isinstance(env, tuple) and len(env) == 2:
        return _environment_and_params(env[0])[0], env[1]
    if not protocol.is_environment(env) or not hasattr(env, "default_params"):
        raise InputError(
            f"An environment is a gymnax name, a TabularMDP, or an object with default_params and gymnax's "
            f"{', '.join(protocol.METHODS)}; not {env!r}, from {type(env).__module__.partition('.')[0]}."
        )
    params = env.default_params
    return env, params() if inspect.isroutine(params) else params


@functools.cache
def _made(name: str) -> tuple[Any, Any]:
    """One object for each name: environments hash by identity, so a second would compile again."""
    import gymnax

    return gymnax.make(name)


def _changed(params: Any, changes: Mapping[str, Any]) -> Any:
    """`params` with some fields changed. A number takes the type that its field has now."""
    is_dataclass, fields = dataclasses.is_dataclass(params), {}
    names = [f.name for f in dataclasses.fields(params)] if is_dataclass else getattr(params, "_fields", ())
    for given, value in changes.items():
        name = checks.choice("environment parameter", given, names)
        current = getattr(params, name)
        if isinstance(current, bool):
            value = checks.flag(name, value)
        elif isinstance(current, int):
            value = checks.number(name, value, finite=False)
            value = int(value) if value.is_integer() else value
        elif isinstance(current, float):
            value = checks.number(name, value, finite=False)
        fields[name] = value
    if not fields:
        return params
    return dataclasses.replace(params, **fields) if is_dataclass else params._replace(**fields)


def _traits(env: Any, params: Any) -> Traits:
    """As the environment declares them."""
    name = getattr(env, "name", None)
    name = name if isinstance(name, str) else type(env).__name__
    limit = getattr(params, "max_steps_in_episode", None)
    horizon = None if limit is None or limit >= _NO_LIMIT else checks.count("max_steps_in_episode", limit)
    keeps_time = protocol.is_built_in(env) and not protocol.wrapped(env)
    return Traits(
        name=name,
        horizon=horizon,
        actions=read_actions(name, env.action_space(params)),
        classes=read_classes(env, params),
        plain_step=protocol.has_plain_step(env),
        known_step=protocol.has_known_step(env),
        truncation_gap=(horizon or _NO_LIMIT) if keeps_time else 1,
        limit_is_end=name in _LIMIT_IS_END,
    )
