"""The best of k returns from one start, from the exact law of the return."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax.types import FiniteMDP

# Edges times steps: what the gradient keeps in memory.
_MOST_ENTRIES = 2**25
# Sizes are rounded up to a power of 2 of at least this, so that small MDPs share one compiled program.
_LEAST_SIZE = 64


class BestOf(struct.PyTreeNode):
    """See `best_of`."""

    k: int = struct.field(pytree_node=False)

    needs_reference = False

    @property
    def name(self) -> str:
        return f"best_of({self.k})"

    @property
    def least_group(self) -> int:
        return self.k

    def on(self, mdp: FiniteMDP, gamma: float, support: np.ndarray) -> "ReturnGraph":
        return _graph(mdp, gamma, support, self.k)


def best_of(k: int) -> BestOf:
    """The scalar `E max(G_1, ..., G_k)` over k episodes from one start. With returns of 0 or 1: pass@k."""
    return BestOf(checks.count("k", k))


class ReturnGraph(struct.PyTreeNode):
    """Episodes, merged wherever they agree in start, time, state and return so far. Node 0 has no mass.

    Attributes:
        first: [N], 1 at the node of each start.
        source, target, state, action, chance: [edges]. `chance` is the environment's part of an edge.
        ends, returns: [starts, R], the nodes in which a start's episodes end, by rising return.
            Padding comes first.
        initial: [starts].
    """

    k: Any
    first: Any
    source: Any
    target: Any
    state: Any
    action: Any
    chance: Any
    ends: Any
    returns: Any
    initial: Any
    steps: int = struct.field(pytree_node=False)

    def __call__(self, log_probs: Array, reference_log_probs: Array | None) -> Array:
        flow = self.chance * jnp.exp(log_probs[self.state, self.action])

        def spread(_: int, mass: Array) -> Array:
            return jnp.asarray(self.first).at[self.target].add(mass[self.source] * flow)

        mass = jax.lax.fori_loop(0, self.steps, spread, jnp.asarray(self.first))[self.ends]
        # The best of k is at most a return where all k are.
        at_most = jnp.cumsum(mass[:, :-1], axis=1) ** self.k
        # Summed by parts, so that what all returns have in common costs the gradient no digits.
        best = self.returns[:, -1] - jnp.sum(at_most * jnp.diff(self.returns), axis=1)
        return jnp.sum(self.initial * best)


def _graph(mdp: FiniteMDP, gamma: float, support: np.ndarray, k: int) -> ReturnGraph:
    starts = np.flatnonzero(mdp.initial)
    possible = (support[:, :, None] & (mdp.probability > 0)).reshape(len(support), -1)
    origin, state = np.arange(len(starts)), starts
    node = 1 + origin
    paid: np.ndarray = np.zeros(len(starts))
    edges: list[tuple[np.ndarray, ...]] = []
    endings, count, size = [], 1 + len(starts), 0
    while len(node):
        size += np.sum(possible.sum(axis=1)[state])
        if size * len(edges) > _MOST_ENTRIES or (mdp.horizon is None and len(edges) > len(support)):
            raise InputError(
                f"best_of({k}) needs the exact law of the return, and here that has too many values. Give "
                "the MDP a shorter horizon, or use gamma=1, where more episodes have the same return."
            )
        parent, branch = np.nonzero(possible[state])
        step = state[parent], *np.unravel_index(branch, mdp.probability.shape[1:])
        is_over = mdp.terminal[mdp.next_state[step]] | (len(edges) + 1 == mdp.horizon)
        total = paid[parent] + gamma ** len(edges) * mdp.outcome_reward[step]
        keys = np.column_stack([origin[parent], np.where(is_over, -1, mdp.next_state[step]), total])
        keys, child = np.unique(keys, axis=0, return_inverse=True)
        edges.append((node[parent], count + child, *step[:2], mdp.probability[step]))
        node, count = count + np.arange(len(keys)), count + len(keys)
        columns, goes_on = (node, *keys[:, :2].T.astype(int), keys[:, 2]), keys[:, 1] >= 0
        endings.append([column[~goes_on] for column in columns])
        node, origin, state, paid = (column[goes_on] for column in columns)

    node, origin, _, paid = map(np.concatenate, zip(*endings))
    order, counts = np.lexsort((paid, origin)), np.bincount(origin)
    shape = _rounded_up(len(starts), 4), _rounded_up(counts.max(), 8)
    ends, returns = np.zeros(shape, int), np.zeros(shape)
    places = origin[order], np.arange(len(order)) - np.cumsum(counts)[origin[order]]
    ends[places], returns[places] = node[order], paid[order]
    first = _padded(np.isin(np.arange(count), 1 + np.arange(len(starts))).astype(float))
    source, target, state, action, chance = (_padded(np.concatenate(column)) for column in zip(*edges))
    initial = np.pad(mdp.initial[starts], (0, shape[0] - len(starts)))
    return ReturnGraph(
        float(k),
        first,
        source,
        target,
        state,
        action,
        chance,
        ends,
        returns,
        initial,
        _rounded_up(len(edges), 4),
    )


def _rounded_up(size: int, least: int) -> int:
    return max(1 << int(size - 1).bit_length(), least)


def _padded(values: np.ndarray) -> np.ndarray:
    return np.pad(values, (0, _rounded_up(len(values), _LEAST_SIZE) - len(values)))
