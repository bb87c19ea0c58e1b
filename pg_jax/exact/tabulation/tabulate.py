"""`tabulate`: the exact `TabularMDP` of an environment, or a refusal that says why there is none."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pg_jax._util.checks import InputError, count
from pg_jax._util.precision import float32
from pg_jax._xla.tracing import keyed_on
from pg_jax.envs import make_env
from pg_jax.exact.models.mdp import TabularMDP
from pg_jax.exact.tabulation import toy_text
from pg_jax.exact.tabulation.deterministic import deterministic_law
from pg_jax.exact.tabulation.gymnax_laws import known_law
from pg_jax.exact.tabulation.search import explore
from pg_jax.fingerprints import env_code


def tabulate(env: Any, env_params: Any = None, *, max_states: int = 200_000) -> TabularMDP:
    """The table [S, A, K] of `env`, with its time limit and the observations [S, ...] that training shows.

    Args:
        env: Anything that `make_env` takes: one of gymnax's finite environments, or any deterministic one.
            Or a Gymnasium toy-text environment, or its name.
        env_params: gymnax parameters, or a dictionary of changes. For a Gymnasium name, keywords of `make`.
        max_states: The search gives up past this many states.

    Raises:
        InputError: If the table would not be exact. Probabilities are never estimated.
    """
    max_states = count("max_states", max_states)
    if isinstance(env, TabularMDP) and env_params is None:
        return env
    if isinstance(env, str) and (name := toy_text.toy_text_id(env)):
        with _refusing(name):
            if not isinstance(env_params, Mapping | None):
                raise InputError("for a Gymnasium name, env_params is a dictionary of keywords.")
            return toy_text.from_table(toy_text.make(name, env_params or {}))
    if hasattr(env, "unwrapped") and not hasattr(env, "default_params"):
        with _refusing(type(env.unwrapped).__name__):
            if env_params is not None:
                raise InputError(
                    "a Gymnasium environment takes its settings when it is made, not as env_params."
                )
            return toy_text.from_table(env)
    env = make_env(env, env_params)
    if isinstance(env.env, TabularMDP):
        return env.env if env.horizon == env.env.horizon else env.env.replace(horizon=env.horizon)
    with float32(), _refusing(env.name), keyed_on(env_code(env)):
        if env.num_actions is None:
            raise InputError(f"its actions are {env.actions.kind}.")
        law = known_law(env) or deterministic_law(env)
        return law if isinstance(law, TabularMDP) else explore(law, max_states)


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as reason:
        raise InputError(f"{name} cannot be tabulated: {reason}") from None
