"""Exact answers for a policy with memory, by listing every history of observations.

A history, with the state that it ends in, is a state of a larger MDP. There the policy needs no memory, so
whatever works on a table works on that one.
"""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from pg_jax._util.checks import InputError
from pg_jax._util.trees import take
from pg_jax.exact.chain import read_tail
from pg_jax.exact.models.mdp import TabularMDP, require_table
from pg_jax.networks.memory import Bound, Carry, has_memory, replay
from pg_jax.policy import as_function
from pg_jax.types import Observation, Params

MOST_HISTORIES = 2**17
_MOST_ENTRIES = 2**26
# A longer time limit that no episode reaches would only cost time.
_SHORT_LIMIT = 32


class History(struct.PyTreeNode):
    """The first `length` of observations [L, ...], as leaves, so that it is not taken for one with a mask."""

    leaves: tuple[Any, ...]
    length: Any
    structure: Any = struct.field(pytree_node=False)


class Histories(NamedTuple):
    """`mdp` has a state for each history, shown as a `History`. `state` [N] is where each one ends."""

    original: TabularMDP
    mdp: TabularMDP
    state: np.ndarray


@dataclasses.dataclass(frozen=True)
class AfterHistory:
    """A policy or critic of either kind, as a plain function of its parameters and a `History`."""

    function: Any

    def __call__(self, params: Params, history: History) -> Any:
        return output_after(functools.partial(self.function, params), history)


def output_after(act: Bound, history: History) -> Any:
    """The output at the history's last observation, by the `replay` that training uses."""
    return take(_replayed(act, history)[1], history.length - 1)


def carry_into(act: Bound, history: History) -> Carry:
    """The carry with which the history's last observation is read. At the first, `replay` ignores it."""
    return take(_replayed(act, history)[0], jnp.maximum(history.length - 2, 0))


def without_memory(mdp: Any, policy: Any, tail: Any = None) -> tuple[Any, Any, Any]:
    """An MDP, a policy with no memory and a tail that have the same episodes and returns as these."""
    if not has_memory(policy):
        return mdp, policy, tail
    histories = list_histories(mdp)
    tail = None if tail is None else read_tail(mdp, tail)[histories.state]
    return histories.mdp, AfterHistory(as_function(policy)), tail


@functools.lru_cache(maxsize=4)
def list_histories(mdp: TabularMDP) -> Histories:
    """Every history that any policy can meet, up to the observation at the time limit."""
    require_table(mdp)
    leaves, structure = jax.tree.flatten(mdp.observation)
    seen = np.column_stack([leaf.reshape(len(leaf), -1) for leaf in leaves])
    looks = np.unique(seen, axis=0, return_inverse=True)[1]
    # History 0 stands for all that have ended.
    starts = np.flatnonzero((mdp.initial > 0) & ~mdp.terminal)
    paths, history, count = starts[:, None], looks[starts], 1 + len(starts)
    layers, targets = [np.array([[mdp.terminal.argmax()]])], [np.zeros((1, *mdp.probability.shape[1:]), int)]
    for time in itertools.count():
        if not len(paths):
            break
        layers.append(paths)
        following = mdp.next_state[paths[:, -1]]
        goes_on = (mdp.probability[paths[:, -1]] > 0) & ~mdp.terminal[following] & (time != mdp.horizon)
        parent = np.nonzero(goes_on)[0]
        keys = np.column_stack([history[parent], following[goes_on]])
        keys, first, child = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        targets.append(np.zeros_like(following, int))
        targets[-1][goes_on] = count + child
        paths, count = np.column_stack([paths[parent[first]], keys[:, 1]]), count + len(keys)
        history = np.unique(np.column_stack([keys[:, 0], looks[keys[:, 1]]]), axis=0, return_inverse=True)[1]
        is_endless = mdp.horizon is None and time > mdp.num_states
        if is_endless or count > MOST_HISTORIES or count * (time + 1) * seen.shape[1] > _MOST_ENTRIES:
            raise InputError(
                f"A policy with memory needs every history listed, and {mdp!r} has too many. Give it a "
                "shorter horizon, as in mdp.replace(horizon=6)."
            )

    longest = layers[-1].shape[1]
    path = np.concatenate([np.pad(each, ((0, 0), (0, longest - each.shape[1])), "edge") for each in layers])
    length = np.concatenate([np.full(len(each), each.shape[1], np.int32) for each in layers])
    state, initial = path[:, -1], np.zeros(count)
    initial[0], initial[1 : 1 + len(starts)] = mdp.initial @ mdp.terminal, mdp.initial[starts]
    # No step is taken after the time limit, so nothing is known of what would follow.
    paid = mdp.outcome_reward[state] * (length <= (mdp.horizon or np.inf))[:, None, None]
    listed = TabularMDP.from_outcomes(
        np.concatenate(targets),
        mdp.probability[state],
        paid,
        initial,
        terminal=np.arange(count) == 0,
        observation=History(tuple(leaf[path] for leaf in leaves), length, structure),
        horizon=mdp.horizon and min(mdp.horizon, max(longest + 1, _SHORT_LIMIT)),
    )
    listed.original_state = state
    return Histories(mdp, listed, state)


def _replayed(act: Bound, history: History) -> tuple[Carry, Any]:
    obs: Observation = history.structure.unflatten([leaf[:, None] for leaf in history.leaves])
    time: Array = jnp.arange(len(history.leaves[0]))[:, None]
    return jax.tree.map(lambda x: x[:, 0], replay(act, obs, time))
