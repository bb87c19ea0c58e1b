"""From whatever names an environment to an `Env`, with what gymnax leaves unsaid about it."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax._util.precision import float32
from pg_jax._xla.tracing import keyed_on, new_key, same_code
from pg_jax.envs import legacy, protocol, suites
from pg_jax.envs.actions import read_actions
from pg_jax.envs.adapter import Env, Traits
from pg_jax.envs.bridge import ASSUMED_LIMIT, LIMIT
from pg_jax.envs.checking import checked, explained, with_types
from pg_jax.envs.protocol import Environment
from pg_jax.envs.spaces import read_classes
from pg_jax.envs.suites import Suite

_NO_LIMIT = np.iinfo(np.int32).max
_LIMIT_IS_END = ("DiscountingChain-bsuite", "BernoulliBandit-misc", "GaussianBandit-misc")


def make_env(env: Any, env_params: Any = None) -> Env:
    """An `Env` from a name, an environment (wrapped or your own), an (env, params) pair or an `Env`.

    A name is gymnax's, or begins with a suite: brax/, playground/, jumanji/, craftax/, navix/, xminigrid/ or
    pgx/. `env_params` is a whole parameter object, or a dictionary of the fields to change. An environment of
    your own is checked here: it then gives the steps that its own `step` does, or is refused.
    """
    with float32():
        if isinstance(env, Env) and env_params is None and _is_fixed(env.env):
            return env
        # Making an environment gives arrays that outlast the caller's trace.
        with jax.ensure_compile_time_eval():
            env, params = _environment_and_params(env)
            if isinstance(env_params, Mapping):
                params = _changed(params, env_params, _limit_name(env))
            elif env_params is not None:
                params = env_params
        if isinstance(env, Suite):
            env.check(params)
            return with_types(_unchecked(env, params))
        if protocol.is_built_in(env) and getattr(params, LIMIT, None) is not None:
            return _unchecked(env, params)
        return _own(env, params)


def name_to_remake(env: Env) -> str | None:
    """For a suite's environment that its name makes again: that name, with what it leaves open. Else None."""
    return f"{env.name} {env.env.physics}" if isinstance(env.env, Suite) and env.env.task else None


def _is_fixed(env: Any) -> bool:
    return env.is_fixed if isinstance(env, Suite) else protocol.is_built_in(env)


@same_code()
def _own(env: Any, params: Any) -> Env:
    """Checked as an environment of gymnax 1.1, or if it is none as one of 0.0.9."""

    def renewed() -> Any:
        with explained(protocol.name_of(env)), keyed_on(new_key()):
            return legacy.renewed(env, params)

    if legacy.may_be_old(env):
        env = renewed()
    try:
        made = checked(_unchecked(env, params))
    except InputError:
        if (new := renewed()) is env:
            raise
        made = checked(_unchecked(new, params))
    if made.horizon == 1:
        legacy.warn_of_inherited_limit(made.env, params)
    if made.horizon is None and legacy.is_renewed(made.env):
        return made.with_traits(horizon=max(ASSUMED_LIMIT, (_stated_limit(made.env, params) or 0) + 1))
    return made


def _unchecked(env: Any, params: Any) -> Env:
    leaves, tree = jax.tree.flatten(params)
    is_static = [isinstance(leaf, int | str) for leaf in leaves]
    with contextlib.nullcontext() if isinstance(env, Suite) else jax.ensure_compile_time_eval():
        traits = _traits(env, params)
    return Env(
        leaves=tuple(None if fixed else leaf for leaf, fixed in zip(leaves, is_static)),
        env=env,
        traits=traits,
        layout=(tree, tuple(leaf if fixed else None for leaf, fixed in zip(leaves, is_static))),
    )


def _environment_and_params(env: Any) -> tuple[Environment, Any]:
    if isinstance(env, Env):
        return env.env, env.params
    if isinstance(env, str) and "/" in env:
        return suites.by_name(env)
    if isinstance(env, str):
        protocol.gymnax_environments()
        import gymnax

        return _made(checks.choice("environment", env, gymnax.registered_envs))
    if isinstance(env, tuple) and len(env) == 2:
        return _environment_and_params(env[0])[0], env[1]
    env = suites.by_object(env) or env
    if not protocol.is_environment(env):
        library = type(env).__module__.partition(".")[0]
        raise InputError(
            f"An environment is a name, a TabularMDP, one of {', '.join(suites.PACKAGES)}, or an object with "
            f"gymnax's {', '.join(protocol.METHODS)}; not {env!r}, from {library}."
        )
    return env, protocol.default_params(env)


@functools.cache
def _made(name: str) -> tuple[Any, Any]:
    """One object for each name: environments hash by identity, so a second would compile again."""
    import gymnax

    return gymnax.make(name)


def _changed(params: Any, changes: Mapping[str, Any], limit_name: str) -> Any:
    """`params` with some fields changed. A number takes the type that its field has now."""
    is_dataclass, fields = dataclasses.is_dataclass(params), {}
    names = [f.name for f in dataclasses.fields(params)] if is_dataclass else getattr(params, "_fields", ())
    for given, value in changes.items():
        name = checks.choice("environment parameter", limit_name if given == LIMIT else given, names)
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


def _limit_name(env: Any) -> str:
    return getattr(env, "limit_name", LIMIT)


def _stated_limit(env: Any, params: Any) -> int | None:
    limit = getattr(params, _limit_name(env), None)
    return None if limit is None or limit >= _NO_LIMIT else checks.count(_limit_name(env), limit)


def _traits(env: Any, params: Any) -> Traits:
    """As the environment declares them."""
    name, horizon = protocol.name_of(env), _stated_limit(env, params)
    keeps_time = (
        env.is_stock if isinstance(env, Suite) else protocol.is_built_in(env) and not protocol.wrapped(env)
    )
    return Traits(
        name=name,
        horizon=horizon,
        actions=read_actions(name, env.action_space(params)),
        classes=read_classes(env, params),
        plain_step=protocol.has_plain_step(env),
        known_step=protocol.has_known_step(env),
        truncation_gap=(horizon or _NO_LIMIT) if keeps_time else 1,
        limit_is_end=name in _LIMIT_IS_END,
        costly_reset=isinstance(env, Suite),
    )
