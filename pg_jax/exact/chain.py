"""The Markov chain that a policy makes of an MDP: values backward and visits forward, in NumPy."""

import math
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from pg_jax._util.checks import InputError
from pg_jax.exact.models import tables
from pg_jax.exact.models.mdp import TabularMDP
from pg_jax.exact.solving import TOO_RARE, Resolvent
from pg_jax.limits import MOST_HORIZON, check_horizon

_UNDERFLOW = 1e-300
_LONGEST_MEAN_EPISODE = 1e12


class Chain:
    """`mdp` under action probabilities `probs` [S, A], discounted by `gamma`, with `tail` [S] at the horizon.

    Attributes:
        live: [S], the states in which the policy acts.
        probs: [S, A], 0 outside `live`.
        matrix: [S, S], the law of the next state, with rows of 0 outside `live`.
        undefined: [S], states that the policy never visits and that have no value at gamma = 1.
    """

    def __init__(self, mdp: TabularMDP, probs: np.ndarray, gamma: float, tail: Any = None) -> None:
        self.mdp, self.gamma, self.horizon = mdp, gamma, mdp.horizon
        self.tail = read_tail(mdp, tail)
        self.undefined = np.zeros(mdp.num_states, bool)
        self._restrict(probs, ~mdp.terminal)
        if gamma == 1:
            self.require_ending("gamma = 1")
        if (self.horizon or 0) > MOST_HORIZON and not self._fades():
            check_horizon(self.horizon)

    def _fades(self) -> bool:
        """Whether discounting or endings leave nothing to add up, well before the longest horizon."""
        if self.gamma**MOST_HORIZON < _UNDERFLOW:
            return True
        return bool(reached(sparse.csr_array(self.matrix > 0).T, ~self.live).all())

    def _restrict(self, probs: np.ndarray, live: np.ndarray) -> None:
        self.live, self.probs = live, np.where(live[:, None], probs, 0)
        self.reward = np.vecdot(self.probs, self.mdp.mean_reward)
        self.matrix = mix(self.mdp, self.probs)
        self._resolvents: dict[float, Resolvent] = {}

    def require_ending(self, need: str) -> None:
        """Refuse unless every episode ends, and set aside the unvisited states from which some would not."""
        if self.horizon is not None:
            return
        graph = sparse.csr_array(self.matrix > 0)
        stuck = ~reached(graph.T, ~self.live)
        if stuck.any():
            self._set_aside(graph, stuck, need)
        # A solve loses about as many digits as the mean length of an episode has.
        length = self.mdp.initial @ self.solve(np.ones(self.mdp.num_states), 1.0)
        if not 0 < length < _LONGEST_MEAN_EPISODE:
            raise InputError(TOO_RARE)

    def _set_aside(self, graph: Any, stuck: np.ndarray, need: str) -> None:
        if (met := stuck & reached(graph, self.mdp.initial > 0)).any():
            raise InputError(
                f"{need} needs certain termination, but some episodes never end: the policy reaches state "
                f"{met.argmax()}, and no terminal state from there. Use gamma < 1, give the MDP a horizon, "
                "or mark the states that end an episode in `terminal`."
            )
        unpaid = ~reached(graph.T, self.reward != 0)
        self.undefined = reached(graph.T, ~reached(graph.T, unpaid))
        self._restrict(self.probs, self.live & ~self.undefined & ~(stuck & unpaid))

    def solve(self, source: np.ndarray, rate: float, transpose: bool = False) -> np.ndarray:
        """x [S, ...] with `x = source + rate * matrix @ x`, or the same for the transposed matrix."""
        resolvent = self._resolvents.setdefault(rate, Resolvent(self.matrix, rate))
        return resolvent.solve(source, transpose)

    def q_values(self, next_values: np.ndarray) -> np.ndarray:
        """Q [S, A] from the values [S] one step later."""
        return self.mdp.q_values(next_values, self.gamma)

    def backup(self, next_values: np.ndarray) -> np.ndarray:
        """V [S] from the values [S] one step later."""
        return self.reward + self.gamma * (self.matrix @ next_values)

    def values(self, time: int = 0) -> np.ndarray:
        """V [S] at `time`."""
        if self.horizon is None:
            return np.where(self.live, self.solve(self.reward, self.gamma), 0)
        values = self.tail
        for _ in steps_within(self.horizon - time):
            values, later = self.backup(values), values
            if np.array_equal(values, later):
                break
        return values

    def values_by_time(self) -> np.ndarray:
        """V [H + 1, S]."""
        table = time_table(self.mdp)
        table[-1] = self.tail
        for time in reversed(range(len(table) - 1)):
            table[time] = self.backup(table[time + 1])
        return table

    def visits_by_time(self, rate: float, first: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """`rate^t P(s_t = s)` [S] over live states for t = 0, 1, ..., until the horizon or all are 0."""
        visits = self.live * (self.mdp.initial if first is None else first)
        forward = self.matrix.T
        for _ in count() if self.horizon is None else steps_within(self.horizon):
            if not visits.max() > _UNDERFLOW:
                return
            yield visits
            visits = rate * (forward @ visits) * self.live

    def visits(self, rate: float) -> np.ndarray:
        """`sum_t rate^t P(s_t = s)` [S] over live states."""
        if self.horizon is None:
            return self.live * np.maximum(self.solve(self.mdp.initial, rate, transpose=True), 0)
        return sum(self.visits_by_time(rate), np.zeros(self.mdp.num_states))

    def weighted_q(self, rate: float) -> np.ndarray:
        """`sum_t rate^t P(s_t = s) Q_t(s, a)` [S, A]."""
        if self.horizon is None:
            return self.visits(rate)[:, None] * self.q_values(self.values())
        # Visits run forward and values backward. Keeping every sqrt(H)-th row bounds the memory.
        stride, checkpoints, length = math.isqrt(self.horizon), [], 0
        for length, visits in enumerate(self.visits_by_time(rate), start=1):
            if (length - 1) % stride == 0:
                checkpoints.append(visits)
        values, total = self.values(length), np.zeros_like(self.probs)
        for index in reversed(range(len(checkpoints))):
            steps = min(stride, length - index * stride)
            for visits in reversed(list(islice(self.visits_by_time(rate, checkpoints[index]), steps))):
                q_values = self.q_values(values)
                total += visits[:, None] * q_values
                values = np.vecdot(self.probs, q_values)
        return total

    def logit_gradient(self, rate: float) -> np.ndarray:
        """`sum_t rate^t P(s_t = s) pi(a|s) (Q_t - V_t)` [S, A]: at `rate = gamma`, dJ / dlogits."""
        weighted = self.weighted_q(rate)
        # Measured from the likeliest action, so that a nearly certain policy loses no digits.
        weighted = weighted - np.take_along_axis(weighted, self.probs.argmax(axis=1)[:, None], axis=1)
        return self.probs * (weighted - np.vecdot(self.probs, weighted)[:, None])


def steps_within(horizon: int) -> Iterator[int]:
    """`range(horizon)` for a loop that may stop early. One that goes on past the limit is refused."""
    yield from range(min(horizon, MOST_HORIZON))
    check_horizon(horizon)


def mix(mdp: TabularMDP, probs: np.ndarray) -> Any:
    """`sum_a probs[s, a] P(s'|s, a)` [S, S], sparse if `mdp.matrix` is."""
    if not sparse.issparse(mdp.matrix):
        return (probs[:, None] @ mdp.matrix.reshape(*probs.shape, -1))[:, 0]
    starts = np.arange(0, probs.size + 1, mdp.num_actions, dtype=np.int32)
    return sparse.csr_array((probs.ravel(), np.arange(probs.size, dtype=np.int32), starts)) @ mdp.matrix


def steps_from(graph: Any, sources: np.ndarray) -> np.ndarray:
    """The fewest edges of the sparse `graph` [S, S] from the mask `sources` to each state: inf if no path."""
    return csgraph.dijkstra(graph, indices=np.flatnonzero(sources), unweighted=True, min_only=True)


def reached(graph: Any, sources: np.ndarray) -> np.ndarray:
    """The mask [S] of states that some path from the mask `sources` reaches, the sources among them."""
    return np.isfinite(steps_from(graph, sources))


def read_tail(mdp: TabularMDP, tail: Any) -> np.ndarray:
    """The values [S] paid at the time limit: 0 by default, and always 0 in terminal states."""
    if tail is None:
        return np.zeros(mdp.num_states)
    if mdp.horizon is None:
        raise InputError("tail is the value at the time limit, but this MDP has no horizon.")
    return tables.finite("tail", np.where(mdp.terminal, 0, tables.array("tail", tail, (mdp.num_states,))))


def time_table(mdp: TabularMDP, *trailing: int) -> np.ndarray:
    """Zeros [H + 1, S, *trailing]."""
    if mdp.horizon is None:
        raise InputError("by_time=True needs a horizon. Without one, nothing depends on the time.")
    shape = (mdp.horizon + 1, mdp.num_states, *trailing)
    tables.check_size("A table over time", math.prod(shape), "Leave by_time out, or shorten the horizon.")
    return np.zeros(shape)
