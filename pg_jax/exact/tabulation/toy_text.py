"""Gymnasium's toy-text environments, whose table `P[s][a]` marks endings on transitions."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from pg_jax._util.checks import InputError
from pg_jax.exact.models.mdp import TabularMDP
from pg_jax.exact.tabulation.gymnax_laws import overrides
from pg_jax.exact.tabulation.search import outcome_lists

_NAMES = ("FrozenLake", "FrozenLake8x8", "CliffWalking", "CliffWalkingSlippery", "Taxi", "Blackjack")
_PASSIVE_WRAPPERS = ("OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics")


def toy_text_id(name: str) -> str | None:
    """Gymnasium's id for a name such as "taxi" or "FrozenLake-v1", or None if it is none of these."""
    for known in _NAMES:
        if match := re.fullmatch(rf"{known}(-v\d+)?", name.strip(), re.IGNORECASE):
            return known + (match[1] or "").lower()
    return None


def make(name: str, keywords: Mapping[str, Any]) -> Any:
    """The environment with this id, or the newest version if the id has none."""
    try:
        import gymnasium
    except ImportError:
        raise InputError("it is a Gymnasium environment: pip install gymnasium.") from None
    versions = [spec.version or 0 for spec in gymnasium.registry.values() if spec.name == name]
    try:
        return gymnasium.make(f"{name}-v{max(versions)}" if versions else name, **keywords)
    except (gymnasium.error.Error, TypeError) as error:
        raise InputError(str(error)) from None


def from_table(env: Any) -> TabularMDP:
    """The MDP of `env`. States keep their numbers; one that is both passed and ended in gets a copy."""
    horizon, base = _time_limit(env), env.unwrapped
    if not (hasattr(base, "P") and hasattr(base, "initial_state_distrib")):
        raise InputError("it has no transition table `P` with an `initial_state_distrib`.")
    if getattr(base, "fickle_passenger", False):
        raise InputError("fickle_passenger=True changes the destination outside its table.")
    for kind in type(base).__mro__:
        if kind.__module__.startswith("gymnasium.envs.") and (changed := overrides(base, kind)):
            raise InputError(f"it overrides {', '.join(changed)}, so its table may not be its law.")
    size = len(base.P)
    table = [
        [[entry for entry in base.P[state][action] if entry[0] != 0] for action in range(len(base.P[state]))]
        for state in range(size)
    ]
    live = frontier = set(np.flatnonzero(base.initial_state_distrib).tolist())
    while frontier:
        frontier = {
            to for state in frontier for row in table[state] for _, to, _, ends in row if not ends
        } - live
        live = live | frontier
    endings = {to for actions in table for row in actions for _, to, _, ends in row if ends}
    copies = {state: size + index for index, state in enumerate(sorted(endings & live))}
    rows = {
        state: [
            [(copies.get(to, to) if ends else to, p, reward) for p, to, reward, ends in row]
            for row in actions
        ]
        for state, actions in enumerate(table)
    }
    shown = np.array([*range(size), *copies])
    return TabularMDP.from_outcomes(
        *outcome_lists(rows, len(shown)),
        initial=np.pad(base.initial_state_distrib, (0, len(copies))),
        terminal=np.isin(np.arange(len(shown)), [copies.get(state, state) for state in endings]),
        observation=shown[:, None] == np.arange(size) if copies else None,
        horizon=horizon,
    )


def _time_limit(env: Any) -> int | None:
    limits = []
    while env is not env.unwrapped:
        wrapper = type(env).__name__
        if wrapper == "TimeLimit":
            limits.append(env._max_episode_steps)
        elif wrapper not in _PASSIVE_WRAPPERS:
            raise InputError(
                f"its table knows nothing of the wrapper {wrapper}. Pass it without that wrapper."
            )
        env = env.env
    return min(limits, default=None)
