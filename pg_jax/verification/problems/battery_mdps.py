"""The awkward MDPs behind `verify(estimator)`, and the one policy that acts in them.

Large batches and long segments can be listed only where a column has few outcomes. So most steps of those
MDPs leave no choice: the observation tells the policy which actions are allowed. Rewards and discounts are
exact in float32, so that a cast loses next to nothing.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax.distributions import Categorical
from pg_jax.exact.models.mdp import TabularMDP
from pg_jax.networks import Recurrent

TINY_REWARDS, TWO_CHOICES, RANDOM = "tiny rewards", "two choices", "random case"
TWO_CHOICES_TWO_STARTS = "two choices, from unequal starts"
NUM_ACTIONS, NUM_FEATURES = 3, 3

# For each live state and each action that it allows: the next state, or two that can follow.
Moves = tuple[tuple[Any, ...], ...]

_END, _STAY = -1, -2
_LOOPS = (1, (0, _END), _END), ((2, 0), _END, 1), (0, _END, (_END, _END))
_ENDLESS = (1, 2, 0), (2, 0, 1), (0, 0, 2)
_LADDER = (1, (1, 2), _END), (2, (2, _END), _END), (_END, (_END, _END), _END)
_THIN = (1, _END, _END), (2, _END, _END), (0, _END, _END)
_THINNER = (1, _END), (2, _END), (0, _END)
_FORK = (1, 2, _END), (0, _END, 1), (_END, 0, _END)
_BANDIT = (((_END, _END), _END, (_END, _END)),) * 3
_CYCLE = (1, _END), (2, (0, _END)), (0, _END)
_STEPS = (1, _END), (2, _END), (_END, _END)
_GAMBLE = (1, (_END, _END)), ((2, _END),), (_END, _END)
_TWO_STARTS = (1, _END), (_STAY,), (_END, 1)

# The last feature is above these where an action is not allowed.
_BARRED_ABOVE = np.array([np.inf, 4.0, 2.0])
# A barred action keeps a chance of about e^-60, so that an estimator may still divide by it.
_BAR = 60.0
# States are filled up to a multiple of this, so that the MDPs share the policy's compiled programs.
_STATES = 16


class Entry(NamedTuple):
    """One MDP of the battery, with its batch in the default verdict.

    Attributes:
        warmup: For segments, the steps taken before the batch; None for whole episodes.
        spread, offset: Rewards are `offset + spread * normal`.
        push: Added to the first action's logit.
        rarity: The second action's chance is about this much lower, and its rewards as much larger.
        winning: If there are any, these pairs of a state and an action pay 1, and nothing else pays.
        remembers: The policy has memory.
    """

    name: str
    moves: Moves
    horizon: int | None
    gamma: float
    batch_size: int
    warmup: int | None = None
    spread: float = 1.0
    offset: float = 0.0
    push: float = 0.0
    rarity: float = 1.0
    starts: int = 1
    aliased: bool = False
    winning: tuple[tuple[int, int], ...] = ()
    remembers: bool = False


def lanes(before: int, *branches: tuple[int, Any]) -> Moves:
    """One choice after `before` steps. A branch is (steps with no choice, the moves of a last state)."""
    rows: list[Any] = [*((state + 1,) for state in range(before)), []]
    for steps, last in branches:
        rows[before].append(len(rows) if last else _END)
        rows += [(len(rows) + step + 1,) for step in range(steps)] + [last] * bool(last)
    return tuple(map(tuple, rows))


def _branching_twice(before: int, by_chance: bool) -> Moves:
    """A choice after `before` steps. One way then branches again, by a choice or by chance: three in all."""
    second = _END, before + 1
    return lanes(before, _FOR_EVER, (0, (second,) if by_chance else second))


_AT_ONCE, _FOR_EVER = (0, ()), (0, (_STAY,))


def _ends_after(steps: int) -> tuple[int, Any]:
    return (steps - 1, (_END,)) if steps > 0 else _AT_ONCE


EPISODES = (
    Entry("long corridor", _THINNER, 132, 127 / 128, 1, offset=2.0, push=6.0),
    Entry("long corridor with costs", _THIN, 66, 1.0, 1, spread=30.0, offset=-60.0, push=5.0, aliased=True),
    Entry("loops, mostly padding", _LOOPS, 4, 0.625, 1, push=2.0, starts=2),
    Entry("loops", _LOOPS, 4, 0.875, 2),
    Entry("aliased states", _LOOPS, 3, 1.0, 2, starts=2, aliased=True),
    Entry("large rewards", _LOOPS, 3, 0.9375, 2, spread=1e6, starts=2),
    Entry(TINY_REWARDS, _FORK, 3, 0.5, 2, spread=1e-6, push=1.5),
    Entry("fixed length, negative rewards", _ENDLESS, 3, 0.75, 2, offset=-3.0, starts=2),
    Entry("no time limit, peaked policy", _LADDER, None, 0.8125, 2, spread=4.0, push=2.5),
    Entry("bandit", _BANDIT, None, 1.0, 3, offset=1.0, starts=2),
    Entry("fork", _FORK, 3, 0.75, 3, spread=0.375),
    Entry("fork with large rewards", _FORK, 2, 1.0, 3, spread=1e3, offset=500.0, starts=2),
    Entry("a rare action that pays", _STEPS, None, 0.875, 3, rarity=2.0**-20),
    Entry("three choices in a row", _STEPS, None, 0.75, 8, push=1.0),
    Entry("a gamble", _GAMBLE, None, 1.0, 8, spread=4.0, offset=2.0),
    Entry("three lanes", lanes(1, _ends_after(1), _AT_ONCE, _FOR_EVER), 4, 0.875, 16, push=1.5),
    Entry("two starts", _TWO_STARTS, 3, 0.9375, 8, spread=8.0, starts=2),
    Entry("two lanes", lanes(1, _FOR_EVER, _ends_after(1)), 4, 0.75, 16, push=2.0),
    Entry("a late choice", lanes(1, _ends_after(1), _AT_ONCE), None, 0.875, 64, push=3.0),
    Entry("an even choice", lanes(0, _FOR_EVER, _AT_ONCE), 3, 1.0, 64, offset=-1.0),
)
# For an estimator that refuses B = 1. With three actions, pairs of long episodes would be too many.
LONG_PAIRS = Entry("long corridor, in pairs", _THINNER, 66, 63 / 64, 2, offset=0.5, push=4.5)
# For a batch size that the caller picks, and for the random search.
MORE_EPISODES = (
    LONG_PAIRS,
    Entry(TWO_CHOICES, _branching_twice(0, by_chance=False), 3, 0.75, 64),
    Entry("a choice, then chance", _branching_twice(0, by_chance=True), 3, 0.875, 64),
    Entry("three arms", lanes(0, _AT_ONCE, _AT_ONCE, _ends_after(1)), None, 0.5, 64, push=1.0),
    Entry("long lane", lanes(0, _FOR_EVER, _ends_after(2)), 132, 127 / 128, 2, offset=0.5),
)


_ONE_TOKEN = (_END, _END), (_END,), (_END, _END)
_UNEQUAL_LENGTHS = (1, _END), (3,), (_END, 3), (_END,)
_TWO_TOKENS = (1, _END), (_END, _END), (1, _END)
_LUCK = ((_END, _END), _END), (_END,), (_END, _END, _END)
# For groups. Each has two starts, and the push makes what wins in one of them likelier than in the other.
GROUPS = tuple(
    entry._replace(starts=2)
    for entry in (
        Entry("an easy and a hard start", _ONE_TOKEN, None, 1.0, 8, push=1.5, winning=((0, 0), (2, 1))),
        Entry("answers of unequal length", _UNEQUAL_LENGTHS, None, 1.0, 8, push=1.0, winning=((3, 0),)),
        Entry("unequal starts and lengths", _UNEQUAL_LENGTHS, None, 0.875, 8, offset=1.0, push=-1.0),
        Entry("two choices, right or wrong", _TWO_TOKENS, None, 1.0, 8, push=1.0, winning=((1, 0), (2, 1))),
        Entry(TWO_CHOICES_TWO_STARTS, _TWO_TOKENS, None, 0.75, 8, spread=2.0, push=0.5),
        Entry("unequal starts, large rewards", _TWO_STARTS, 3, 1.0, 8, spread=1e3, push=2.0),
        Entry("unequal starts, and luck", _LUCK, None, 0.9375, 8, offset=-2.0),
    )
)


def cut_episodes(steps: int) -> Entry:
    """Episodes that go on after `steps` steps, and have a choice left there."""
    return Entry("a choice after the cut", lanes(0, (steps, (_END, _END)), _AT_ONCE), None, 1.0, 1)


@functools.cache
def segments(rows: int) -> tuple[Entry, ...]:
    """MDPs in which segments of `rows` rows meet resets of both kinds and cuts. B is the most that suits."""
    early, slow = min(1, rows - 1), 1 - 2.0 ** -max(2, rows.bit_length())
    late_choice = lanes(rows, _FOR_EVER, _AT_ONCE)
    merging = ((1, 1), *((state + 2,) for state in range(rows - 1)), (_END,))
    return (
        Entry("loops, through resets", _LOOPS, 3, 0.875, 1, warmup=2),
        Entry("both kinds of ending", _CYCLE, 3, 0.75, 2, warmup=2, spread=2.0, offset=1.0),
        Entry("short episodes", _THINNER, 2, 0.875, 3, warmup=1, aliased=True),
        Entry("no time limit, through resets", _THINNER, None, 0.625, 2, warmup=2, offset=-2.0),
        Entry("a reset or a cut", late_choice, 2 * rows + 2, slow, 64, warmup=rows - early, offset=1.0),
        Entry("a reset or a time limit", late_choice, rows + 2, slow, 64, warmup=rows, push=1.5),
        Entry(
            "a choice in the last row",
            lanes(rows, _FOR_EVER, _ends_after(2)),
            2 * rows + 4,
            slow,
            16,
            warmup=1,
        ),
        Entry("a choice after a reset", merging, None, slow, 16, warmup=rows - early, spread=4.0),
        Entry(TWO_CHOICES, _branching_twice(rows, by_chance=False), 2 * rows + 2, slow, 16, warmup=rows),
        Entry(
            "a choice, then chance", _branching_twice(rows, by_chance=True), rows + 3, slow, 8, warmup=rows
        ),
        Entry("a second choice", lanes(0, _ends_after(rows - 2), _FOR_EVER), rows + 1, slow, 8, warmup=0),
        Entry("three ends", lanes(rows, _FOR_EVER, _AT_ONCE, _ends_after(1)), rows + 3, 1.0, 8, warmup=rows),
    )


LONG_SEGMENT = Entry(
    "long segment", lanes(2, _FOR_EVER, _ends_after(11)), 120, 127 / 128, 1, warmup=30, offset=0.5
)


def bent_policy(params: dict[str, Array], obs: Array) -> Categorical:
    """A softmax over a small network: non-linear, and far from uniform at the battery's parameters."""
    return _bent_step(params, 0.0, obs)[1]


def _bent_step(params: dict[str, Array], carry: Any, obs: Array) -> tuple[Array, Categorical]:
    hidden = obs @ params["hidden"] + carry
    hidden *= jax.lax.rsqrt(1 + jnp.square(hidden))
    return hidden, Categorical(hidden @ params["output"] + params["bias"] - _BAR * (obs[-1] > _BARRED_ABOVE))


# The same network, whose hidden layer also gets its own last value.
REMEMBERING_POLICY = Recurrent(_bent_step, initial_carry=np.zeros(3))


def params_of(entry: Entry, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Random parameters of `bent_policy`."""
    return {
        "hidden": rng.normal(size=(NUM_FEATURES, 3)),
        "output": 0.5 * rng.normal(size=(3, NUM_ACTIONS)),
        "bias": 0.3 * rng.normal(size=NUM_ACTIONS) + np.array([entry.push, np.log(entry.rarity), 0]),
    }


def mdp_of(entry: Entry, rng: np.random.Generator) -> TabularMDP:
    """The entry's MDP, with random rewards, chances and features."""
    live = len(entry.moves)
    states = (live // _STATES + 1) * _STATES
    next_state, is_random = np.full((states, NUM_ACTIONS, 2), live), np.zeros((states, NUM_ACTIONS), bool)
    features = np.round(rng.uniform(-1.25, 1.25, (states, NUM_FEATURES)) * 64) / 64
    if entry.aliased:
        features[1] = features[0]
    for state, moves in enumerate(entry.moves):
        features[state, -1] += (0, 5.5, 3.25, 0)[len(moves)] - features[state, -1] * (len(moves) < 3) / 2
        for action, move in enumerate((*moves, *moves[:1] * (NUM_ACTIONS - len(moves)))):
            is_random[state, action] = isinstance(move, tuple)
            next_state[state, action] = move
        next_state[state, next_state[state] == _STAY] = state
    next_state[next_state == _END] = live
    first = np.where(is_random, rng.uniform(0.2, 0.8, is_random.shape), 1.0)
    reward = entry.offset + entry.spread * rng.normal(size=next_state.shape)
    reward[:, 1] /= entry.rarity
    if entry.winning:
        reward[:] = 0
        reward[tuple(zip(*entry.winning))] = 1
    allowed = np.array([len(moves) for moves in entry.moves] + [0] * (states - live))
    initial = np.zeros(states)
    initial[[0, 2]] = (1, 0) if entry.starts == 1 else (0.625, 0.375)
    return TabularMDP.from_outcomes(
        next_state,
        np.stack([first, 1 - first], axis=-1),
        (reward * (np.arange(NUM_ACTIONS) < allowed[:, None])[:, :, None]).astype(np.float32),
        initial=initial,
        terminal=allowed == 0,
        observation=features,
        horizon=entry.horizon,
    )
