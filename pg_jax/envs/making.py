"""From whatever names an environment to an `Env`, with what gymnax leaves unsaid about it."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax._util.precision import float32
from pg_jax.envs.adapter import Env, Traits

_NO_LIMIT = np.iinfo(np.int32).max
_LIMIT_IS_END = ("DiscountingChain-bsuite", "BernoulliBandit-misc", "GaussianBandit-misc")


def make_env(env: Any, env_params: Any = None) -> Env:
    """An `Env` from a gymnax name, an environment (wrapped or your own), an (env, params) pair or an `Env`.

    `env_params` is a whole parameter object, or a dictionary of the fields to change.
    """
    with float32():
        if isinstance(env, Env) and env_params is None:
            return env
        env, params = _environment_and_params(env)
        if isinstance(env_params, Mapping):
            params = _changed(params, env_params)
        elif env_params is not None:
            params = env_params
        leaves, tree = jax.tree.flatten(params)
        traits = _traits(env, params)
        is_static = [isinstance(leaf, int | str) for leaf in leaves]
        return Env(
            leaves=tuple(None if fixed else leaf for leaf, fixed in zip(leaves, is_static)),
            env=env,
            traits=traits,
            layout=(tree, tuple(leaf if fixed else None for leaf, fixed in zip(leaves, is_static))),
        )


def _environment_and_params(env: Any) -> tuple[Any, Any]:
    if isinstance(env, Env):
        return env.env, env.params
    if isinstance(env, str):
        import gymnax

        return _made(checks.choice("environment", env, gymnax.registered_envs))
    if isinstance(env, tuple) and len(env) == 2:
        return _environment_and_params(env[0])[0], env[1]
    if isinstance(env, type) or not hasattr(env, "default_params"):
        raise InputError(
            f"An environment is a gymnax name, a gymnax environment object or a TabularMDP, not {env!r}."
        )
    return env, env.default_params


@functools.cache
def _made(name: str) -> tuple[Any, Any]:
    """One object for each name: environments hash by identity, so a second would compile again."""
    import gymnax

    return gymnax.make(name)


def _changed(params: Any, changes: Mapping[str, Any]) -> Any:
    """`params` with some fields changed. A number takes the type that its field has now."""
    fields = {}
    for given, value in changes.items():
        name = checks.choice("environment parameter", given, [f.name for f in dataclasses.fields(params)])
        current = getattr(params, name)
        if isinstance(current, bool):
            value = checks.flag(name, value)
        elif isinstance(current, int):
            value = checks.number(name, value)
            value = int(value) if value.is_integer() else value
        elif isinstance(current, float):
            value = checks.number(name, value)
        fields[name] = value
    return dataclasses.replace(params, **fields)


def _traits(env: Any, params: Any) -> Traits:
    from gymnax.environments import environment, spaces

    kind = type(env)
    name = str(getattr(env, "name", kind.__name__))
    actions = env.action_space(params)
    if not isinstance(actions, spaces.Discrete | spaces.Box):
        raise InputError(f"{name} has {type(actions).__name__} actions; Discrete or Box ones are needed.")
    limit = getattr(params, "max_steps_in_episode", _NO_LIMIT)
    horizon = None if limit >= _NO_LIMIT else checks.count("max_steps_in_episode", limit)

    # Looked up on the class: a wrapper forwards attributes, and `step_env` would skip the wrapper.
    ours = getattr(kind, "plain_step", False)
    base = environment.Environment
    plain_step = ours or all(getattr(kind, part, None) is getattr(base, part) for part in ("step", "reset"))
    keeps_time = ours or kind.__module__.startswith("gymnax.environments")
    return Traits(
        name=name,
        horizon=horizon,
        num_actions=int(actions.n) if isinstance(actions, spaces.Discrete) else None,
        action_shape=tuple(int(size) for size in actions.shape),
        classes=_classes(env.observation_space(params)),
        plain_step=plain_step,
        truncation_gap=(horizon or _NO_LIMIT) if keeps_time else 1,
        limit_is_end=name in _LIMIT_IS_END,
    )


def _classes(space: Any) -> Any:
    from gymnax.environments import spaces

    if isinstance(space, spaces.Dict):
        return tuple((key, _classes(part)) for key, part in space.spaces.items())
    return int(space.n) if isinstance(space, spaces.Discrete) else None
