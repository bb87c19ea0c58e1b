"""Breadth-first search from a law of motion to a `TabularMDP`."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pg_jax._util.checks import InputError
from pg_jax.exact.models import tables
from pg_jax.exact.models.mdp import TabularMDP

_PAST_LIMIT = 5_000  # further states to look at, in the hope of a table that holds at any horizon


class Move(NamedTuple):
    """One outcome of an action. `state` is anything hashable."""

    probability: float
    state: Any
    reward: float
    terminated: bool


@dataclasses.dataclass(frozen=True)
class Law:
    """How an environment moves.

    Attributes:
        starts: Equally likely first states.
        moves: For each of some states, the outcomes of each action.
        observe: A state's observation, as a policy sees it.
        stops_at_limit: `moves` knows nothing past the time limit.
    """

    starts: Iterable[Any]
    moves: Callable[[list[Any]], Iterable[Sequence[Sequence[Move]]]]
    observe: Callable[[Any], Any]
    horizon: int | None
    stops_at_limit: bool = False


def explore(law: Law, max_states: int) -> TabularMDP:
    """The table of every state that `law` can reach, numbered in the order of discovery."""
    numbers: dict[tuple[Any, bool], int] = {}
    nodes: list[tuple[Any, bool]] = []

    def number(state: Any, terminated: bool) -> int:
        if (state, terminated) not in numbers:
            if len(nodes) >= max_states and within_limit is None:
                raise InputError(
                    f"it has more than {max_states:,} states. If it is finite, raise max_states."
                )
            numbers[state, terminated] = len(nodes)
            nodes.append((state, terminated))
        return numbers[state, terminated]

    within_limit: tuple[int, int] | None = None  # states expanded and found when the time limit was reached
    starts = [number(state, False) for state in law.starts]
    width = sum(np.size(leaf) for leaf in jax.tree.leaves(law.observe(nodes[0][0])))
    rows: dict[int, list[list[tuple[int, float, float]]]] = {}
    done = depth = 0
    while fresh := [index for index in range(done, len(nodes)) if not nodes[index][1]]:
        if depth == law.horizon:
            within_limit = done, len(nodes)
        if within_limit and (law.stops_at_limit or len(nodes) > within_limit[1] + _PAST_LIMIT):
            # The state space may be finite only thanks to the limit, where no episode acts again.
            rows = {index: row for index, row in rows.items() if index < within_limit[0]}
            del nodes[within_limit[1] :]
            break
        if not within_limit and depth > max(max_states // 10, 1000):
            raise InputError(
                f"new states still appear after {depth - 1:,} steps. If they end, raise max_states."
            )
        done, depth = len(nodes), depth + 1
        for index, actions in zip(fresh, law.moves([nodes[index][0] for index in fresh])):
            rows[index] = [
                [
                    (number(state, bool(ends)), chance, reward)
                    for chance, state, reward, ends in moves
                    if chance > 0
                ]
                for moves in actions
            ]
            tables.check_size(
                "its observations", len(nodes) * width, "It is too large.", tables.MAX_ENTRIES // 4
            )
    observation = jax.tree.map(lambda *leaves: np.stack(leaves), *(law.observe(state) for state, _ in nodes))
    mdp = TabularMDP.from_outcomes(
        *outcome_lists(rows, len(nodes)),
        initial=np.bincount(starts, minlength=len(nodes)) / len(starts),
        terminal=[terminated for _, terminated in nodes],
        observation=observation,
        horizon=law.horizon,
    )
    mdp.max_horizon = law.horizon if fresh else None
    return mdp


def outcome_lists(
    rows: dict[int, list[list[tuple[int, float, float]]]], num_states: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Next state, probability and reward [S, A, K] from such triples in `rows[s][a]`. Others stay put."""
    width = max(len(outcomes) for row in rows.values() for outcomes in row)
    table = np.zeros((num_states, len(next(iter(rows.values()))), width, 3))
    table[..., 0], table[:, :, 0, 1] = np.arange(num_states)[:, None, None], 1
    for state, row in rows.items():
        table[state] = [outcomes + [(state, 0.0, 0.0)] * (width - len(outcomes)) for outcomes in row]
    return table[..., 0], table[..., 1], table[..., 2]
