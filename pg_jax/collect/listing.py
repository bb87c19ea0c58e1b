"""Every column that a rollout can give in a finite MDP: counted, and listed with its probability."""

import math
from typing import Any, NamedTuple

import numpy as np

from pg_jax.collect.rollout import Steps, Trajectory
from pg_jax.types import Collector, FiniteMDP


class Law(NamedTuple):
    """The `mass` [L, S] of each state, at those `times` [L] since a reset that have any."""

    times: np.ndarray
    mass: np.ndarray


class Listing:
    """Every column of `rows` rows under `probs` [S, A], with its `probability` [E].

    A column begins at a (time, state) of law `start`. An episode is truncated at the time `limit`.
    After an ending the column `resets`, or else is padded.
    """

    def __init__(
        self, mdp: FiniteMDP, probs: np.ndarray, start: Law, rows: int, limit: int | None, resets: bool
    ) -> None:
        self._mdp, self._likeliest, self._limit = mdp, probs.argmax(axis=1), limit or 0
        chances = (probs[:, :, None] * mdp.probability).reshape(len(probs), -1)
        possible, firsts = chances > 0, np.flatnonzero(mdp.initial)
        place, state = np.nonzero(start.mass)
        time, probability = start.times[place], start.mass[place, state]
        # A row of `history` holds each step's place in the tables [S, A, K], or -1 on padding, and its time.
        history, finished = np.tile(np.array([-1, 0], np.int32), (len(state), rows, 1)), []
        for row in range(rows):
            parent, branch = np.nonzero(possible[state])
            place, time = state[parent] * chances.shape[1] + branch, time[parent]
            history, probability = history[parent], probability[parent] * chances.ravel()[place]
            history[:, row, 0], history[:, row, 1] = place, time
            time, state = time + 1, mdp.next_state[np.unravel_index(place, mdp.probability.shape)]
            ends = mdp.terminal[state] | (time == self._limit)
            is_complete = (ends & (not resets)) | (row + 1 == rows)
            finished.append((history[is_complete], probability[is_complete]))

            going, restarting = np.flatnonzero(~ends & ~is_complete), np.flatnonzero(ends & ~is_complete)
            parent, first = np.repeat(restarting, len(firsts)), np.tile(firsts, len(restarting))
            history = history[np.concatenate([going, parent])]
            probability = np.concatenate([probability[going], probability[parent] * mdp.initial[first]])
            time, state = np.concatenate([time[going], 0 * first]), np.concatenate([state[going], first])
        self._history, self.probability = (np.concatenate(part) for part in zip(*finished))

    @property
    def first_state(self) -> np.ndarray:
        """[E]."""
        return np.unravel_index(self._history[:, 0, 0], self._mdp.probability.shape)[0]

    def trajectory(self, columns: np.ndarray) -> Trajectory:
        """The columns numbered `columns` [C] as a rollout gives them, [T, C], with states as observations.

        The acting distribution and the running return are left out.
        """
        mdp, (place, time) = self._mdp, np.ascontiguousarray(self._history[columns].T)
        valid = place >= 0
        state, action, _ = step = np.unravel_index(np.where(valid, place, place[:1]), mdp.probability.shape)
        next_state = mdp.next_state[step]
        steps = Steps(
            obs=state,
            action=np.where(valid, action, self._likeliest[state]).astype(np.int32),
            distribution=None,
            reward=np.where(valid, mdp.outcome_reward[step], 0.0),
            terminated=valid & mdp.terminal[next_state],
            truncated=valid & (time + 1 == self._limit),
            valid=valid,
            time=time,
            episode_return=None,
        )
        return Trajectory.of_transitions(steps, next_state)


def one_step_on(law: Law, mdp: FiniteMDP, flow: Any, initial: np.ndarray) -> Law:
    """`law` one step on by `flow` [S, S], with resets to `initial` [S]."""
    arrived = (flow.T @ law.mass.T).T
    ends = mdp.terminal | (law.times + 1 == mdp.horizon)[:, None]
    mass = np.concatenate([arrived[ends].sum() * initial[None], arrived * ~ends])
    has_mass = mass.any(axis=1)
    return Law(np.append(0, law.times + 1)[has_mass], mass[has_mass])


def flow_of(mdp: FiniteMDP, weights: np.ndarray) -> Any:
    """The sparse matrix [S, S] that adds up `weights` [S, A, K] by state and next state."""
    by_action, actions = mdp.weighted(weights), weights.shape[1]
    return type(by_action)(
        (by_action.data, by_action.indices, by_action.indptr[::actions]), shape=(len(weights), len(weights))
    )


def law_after(mdp: FiniteMDP, probs: np.ndarray, steps: int) -> Law:
    """Where a run under `probs` [S, A] stands after so many steps."""
    law, flow = Law(np.zeros(1, int), mdp.initial[None]), flow_of(mdp, probs[:, :, None] * mdp.probability)
    for _ in range(steps):
        law = one_step_on(law, mdp, flow, mdp.initial)
    return law


def count_episodes(mdp: FiniteMDP, probs: np.ndarray, limit: int | None, most: float) -> tuple[float, int]:
    """How many episodes `probs` [S, A] can give, and their greatest length. It gives up past `most` rows."""
    branches = _branches(mdp, probs).T
    running, ended, length = 1.0 * (mdp.initial > 0), 0.0, 0
    while running.any() and length != limit:
        arrived = branches @ running
        running, ended, length = arrived * ~mdp.terminal, ended + arrived[mdp.terminal].sum(), length + 1
        endless = limit is None and length > len(running)
        if endless or (ended + running.sum()) * length > most:
            return math.inf, length
    return ended + running.sum(), length


def count_segments(mdp: FiniteMDP, probs: np.ndarray, start: Law, rows: int, most: float) -> float:
    """How many segments of `rows` rows begin where `start` allows. It gives up past `most` rows."""
    branches, ways = _branches(mdp, probs), Law(start.times, 1.0 * (start.mass > 0))
    for _ in range(rows - 1):
        ways = one_step_on(ways, mdp, branches, 1.0 * (mdp.initial > 0))
        if ways.mass.sum() * rows > most:
            return math.inf
    # The start that follows an ending in the last row is no part of the segment.
    return float(np.sum(branches.T @ ways.mass.sum(axis=0)))


def count_batches(columns: float, batch_size: int, ordered: bool) -> float:
    """How many tuples, or else multisets, of `batch_size` columns there are. Past 2^62 it is inf."""
    if columns == math.inf:
        return math.inf
    items = round(columns)
    if min(items - 1, batch_size) > 62 or (ordered and items > 1 and batch_size > 62):
        return math.inf
    count = items**batch_size if ordered else math.comb(items + batch_size - 1, batch_size)
    return count if count < 2**62 else math.inf


def episodes_by_start(mdp: FiniteMDP, probs: np.ndarray, longest: int) -> np.ndarray:
    """How many episodes begin in each start [starts], where none has more than `longest` steps."""
    branches, ways = _branches(mdp, probs), np.ones(len(probs))
    for _ in range(longest):
        ways = np.minimum(branches @ np.where(mdp.terminal, 1, ways), 2.0**62)
    return ways[mdp.initial > 0]


def batches_of(
    collector: Collector, mdp: FiniteMDP, probs: np.ndarray, counted: tuple[float, int], ordered: bool
) -> float:
    """How many batches there are, from what the collector has `counted`. Groups are batches of their own."""
    (columns, longest), size = counted, collector.group_size
    if size is None or columns == math.inf:
        return count_batches(columns, collector.num_envs, ordered)
    groups = sum(count_batches(ways, size, ordered) for ways in episodes_by_start(mdp, probs, longest))
    return count_batches(groups, collector.num_envs // size, ordered)


def _branches(mdp: FiniteMDP, probs: np.ndarray) -> Any:
    return flow_of(mdp, 1.0 * (probs[:, :, None] * mdp.probability > 0))
