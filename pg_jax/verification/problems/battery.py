"""The awkward MDPs behind `verify(estimator)`.

They share one policy, one number of states and one shape [T, B] for each batch size, so that an estimator
compiles three times. Rewards and discounts are exact in float32, so that a cast loses next to nothing.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax.distributions import Categorical
from pg_jax.exact.models.mdp import TabularMDP
from pg_jax.verification.problems.tabular import TableWorld

TINY_REWARDS = "tiny rewards"

_END = 3
# For each live state and action: the next state, or two that can follow.
_LOOPS = [[1, (0, _END), _END], [(2, 0), _END, 1], [0, _END, (_END, _END)]]
_ENDLESS = [[1, 2, 0], [2, 0, 1], [0, 0, 2]]
_LADDER = [[1, (1, 2), _END], [2, (2, _END), _END], [_END, (_END, _END), _END]]
_THIN = [[1, _END, _END], [2, _END, _END], [0, _END, _END]]
_THINNER = [[1, _END], [2, _END], [0, _END]]
_FORK = [[1, 2, _END], [0, _END, 1], [_END, 0, _END]]
_BANDIT = [[(_END, _END), _END, (_END, _END)]] * 3

_FEATURES = np.array([[1.0, -0.5, 0.25], [-0.75, 1.0, 0.5], [0.25, 0.75, -1.25], [-0.5, -1.0, -0.25]])
_ROWS = {1: 132, 2: 4, 3: 3}


class Entry(NamedTuple):
    """One MDP of the battery. Rewards are `offset + spread * normal`; `push` favours the first action."""

    name: str
    moves: list[list[Any]]
    horizon: int | None
    gamma: float
    batch_size: int
    spread: float = 1.0
    offset: float = 0.0
    push: float = 0.0
    starts: int = 1
    aliased: bool = False


ENTRIES = (
    Entry("long corridor", _THIN, 132, 127 / 128, 1, offset=0.5, push=6.0),
    Entry("long corridor with costs", _THIN, 70, 1.0, 1, spread=30.0, offset=-60.0, push=5.0, aliased=True),
    Entry("loops, mostly padding", _LOOPS, 4, 0.625, 1, starts=2),
    Entry("loops", _LOOPS, 4, 0.875, 2),
    Entry("aliased states", _LOOPS, 3, 1.0, 2, starts=2, aliased=True),
    Entry("large rewards", _LOOPS, 3, 0.9375, 2, spread=1e6, starts=2),
    Entry(TINY_REWARDS, _LOOPS, 3, 0.5, 2, spread=1e-6),
    Entry("fixed length, negative rewards", _ENDLESS, 3, 0.75, 2, offset=-3.0, starts=2),
    Entry("no time limit, peaked policy", _LADDER, None, 0.8125, 2, spread=4.0, push=2.5),
    Entry("bandit", _BANDIT, None, 1.0, 3, offset=1.0, starts=2),
    Entry("fork", _FORK, 3, 0.75, 3, spread=0.375),
    Entry("fork with large rewards", _FORK, 2, 1.0, 3, spread=1e3, offset=500.0, starts=2),
)
# For an estimator that refuses B = 1. With three actions, pairs of long episodes would be too many.
LONG_PAIRS = Entry("long corridor, in pairs", _THINNER, 66, 63 / 64, 2, offset=0.5, push=4.5)


def bent_policy(params: dict[str, Array], obs: Array) -> Categorical:
    """A softmax over a small network: non-linear, and far from uniform at the battery's parameters."""
    hidden = obs @ params["hidden"]
    return Categorical((hidden * jax.lax.rsqrt(1 + jnp.square(hidden))) @ params["output"] + params["bias"])


def battery_world(
    entry: Entry, batch_size: int, gamma: float | None, own_critic: Any, **settings: bool
) -> TableWorld:
    """The world of `entry`, with `gamma` in place of its own unless that is None."""
    build = _kept_world if own_critic is None else _world
    return build(entry.name, batch_size, entry.gamma if gamma is None else gamma, own_critic, **settings)


def _world(name: str, batch_size: int, gamma: float, own_critic: Any, **settings: bool) -> TableWorld:
    seed, entry = next(pair for pair in enumerate((*ENTRIES, LONG_PAIRS)) if pair[1].name == name)
    rng = np.random.default_rng(seed)
    actions = len(entry.moves[0])
    params = {
        "hidden": rng.normal(size=(3, 3)),
        "output": 0.5 * rng.normal(size=(3, actions)),
        "bias": 0.3 * rng.normal(size=actions) + entry.push * (np.arange(actions) == 0),
    }
    shared = _ROWS.get(batch_size, 0)
    rows = max(shared, entry.horizon or 3)
    return TableWorld(
        name, _mdp(entry, rng), bent_policy, params, gamma, own_critic=own_critic, fixed_rows=rows, **settings
    )


_kept_world = functools.lru_cache(maxsize=128)(_world)


def _mdp(entry: Entry, rng: np.random.Generator) -> TabularMDP:
    moves = [*entry.moves, [_END] * len(entry.moves[0])]
    next_state = np.array([[np.broadcast_to(move, 2) for move in row] for row in moves])
    is_random = np.array([[isinstance(move, tuple) for move in row] for row in moves])
    first = np.where(is_random, rng.uniform(0.2, 0.8, is_random.shape), 1.0)
    reward = (entry.offset + entry.spread * rng.normal(size=next_state.shape)).astype(np.float32)
    return TabularMDP.from_outcomes(
        next_state,
        np.stack([first, 1 - first], axis=-1),
        reward,
        initial=[1, 0, 0, 0] if entry.starts == 1 else [0.625, 0, 0.375, 0],
        terminal=np.arange(4) == _END,
        observation=_FEATURES[[0, 0, 2, 3]] if entry.aliased else _FEATURES,
        horizon=entry.horizon,
    )
