"""The fingerprint of a policy or critic, with or without memory."""

import functools
from typing import Any

from pg_jax._xla.tracing import fingerprint
from pg_jax.fingerprints import code_of, is_built_in, with_methods
from pg_jax.networks.memory import first_step, has_memory


def network_code(function: Any, *args: Any) -> str:
    """`code_of(function, params, obs)`, or with the parameters bound `code_of(function, obs)`."""
    if not has_memory(function):
        return code_of(function, *args)
    if isinstance(function, functools.partial):
        function, args = function.func, (*function.args, *args)
    return "" if is_built_in(function) else fingerprint(_of_params, *args, of=function).code


def traced_step(act: Any, obs: Any) -> Any:
    """All that a rollout or a loss can ask of `act`, whose parameters are bound."""
    carry, output = first_step(act, obs)
    return with_methods(output) if carry is None else (carry, with_methods(output))


def _of_params(params: Any, obs: Any, of: Any) -> Any:
    return traced_step(functools.partial(of, params), obs)
