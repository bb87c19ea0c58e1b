"""Optimal values: backward induction with a horizon, and policy iteration without."""

import numpy as np
from scipy import sparse

from pg_jax._util.checks import InputError, number
from pg_jax.exact.chain import Chain, mix, steps_from, steps_within, time_table
from pg_jax.exact.models.mdp import TabularMDP, require_table
from pg_jax.limits import MOST_HORIZON

_SWEEPS = 50  # of value iteration between two solves, to carry news of a distant reward


def optimal_values(mdp: TabularMDP, *, gamma: float, by_time: bool = False) -> np.ndarray:
    """V* [S] at time 0, or [H + 1, S] with `by_time`, for a policy that sees the state and the time.

    At gamma = 1 with no horizon it is the best among the policies that are certain to end, and NaN in
    states that have none.
    """
    require_table(mdp)
    gamma = number("gamma", gamma, 0, 1)
    if by_time:
        table = time_table(mdp)
        for time in reversed(range(len(table) - 1)):
            table[time] = mdp.q_values(table[time + 1], gamma).max(axis=1)
        return table
    if mdp.horizon is None:
        return _policy_iteration(mdp, gamma)
    if mdp.horizon > MOST_HORIZON:
        # It refuses at once where some episodes would last that long whatever the policy.
        Chain(mdp, np.full(mdp.mean_reward.shape, 1 / mdp.num_actions), gamma)
    values = np.zeros(mdp.num_states)
    for _ in steps_within(mdp.horizon):
        values, later = mdp.q_values(values, gamma).max(axis=1), values
        if np.array_equal(values, later):
            break
    return values


def _policy_iteration(mdp: TabularMDP, gamma: float) -> np.ndarray:
    allowed, actions = np.ones(mdp.mean_reward.shape, bool), mdp.mean_reward.argmax(axis=1)
    if gamma == 1:
        allowed, actions = _ways_to_end(mdp)
    defined = allowed.any(axis=1)
    mdp, states = mdp.replace(initial=defined / defined.sum()), np.arange(mdp.num_states)
    best = -np.inf
    while True:
        try:
            values = Chain(mdp, np.eye(mdp.num_actions)[actions], gamma).values()
        except InputError:
            raise InputError(
                "At gamma = 1 some episodes earn more the longer they last, and never end. "
                "Use gamma < 1, or give the MDP a horizon."
            ) from None
        # A tie must never switch an action: at gamma = 1 it could close a loop that pays nothing.
        margin = (1e-10 if gamma == 1 else 1e-13) * np.abs(values).max()
        ahead, before = values, actions
        for _ in range(_SWEEPS):
            q_values = np.where(allowed, mdp.q_values(ahead, gamma), -np.inf)
            better = q_values.max(axis=1) > q_values[states, actions] + margin
            actions = np.where(better, q_values.argmax(axis=1), actions)
            if np.array_equal(actions, before) or values.sum() <= best:
                return np.where(defined, values, np.nan)
            ahead = np.where(defined, q_values[states, actions], 0)
        best = values.sum()


def _ways_to_end(mdp: TabularMDP) -> tuple[np.ndarray, np.ndarray]:
    """The actions [S, A] after which an ending can still be made certain, and a policy [S] that does it."""
    allowed = np.ones(mdp.mean_reward.shape, bool)
    while True:
        distance = steps_from(sparse.csr_array(mix(mdp, allowed.astype(float)) > 0).T, mdp.terminal)
        safe = allowed & (np.vecdot(mdp.probability, np.isinf(distance)[mdp.next_state]) == 0)
        if np.array_equal(safe, allowed):
            break
        allowed = safe
    if np.isinf(distance[mdp.initial > 0]).any():
        raise InputError(
            "gamma = 1 needs certain termination, but under every policy some episodes never end. "
            "Use gamma < 1, give the MDP a horizon, or mark the states that end an episode in `terminal`."
        )
    progress = np.vecdot(mdp.probability, distance[mdp.next_state] < distance[:, None, None])
    return allowed, np.where(allowed, progress, -1).argmax(axis=1)
