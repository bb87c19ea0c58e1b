"""`Battery`: fixed awkward cases, and then a seeded random search, in a few shapes that share compiles."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pg_jax._util.checks import InputError
from pg_jax.collect.listing import batches_of, law_after
from pg_jax.exact.histories import list_histories
from pg_jax.fingerprints import is_built_in
from pg_jax.types import Collector, CriticFunction
from pg_jax.verification.problems import battery_mdps
from pg_jax.verification.problems.battery_mdps import (
    EPISODES,
    GROUPS,
    LONG_PAIRS,
    LONG_SEGMENT,
    MORE_EPISODES,
    Entry,
)
from pg_jax.verification.problems.parameters import critic_function, perturbed
from pg_jax.verification.problems.remembering import HistoryWorld
from pg_jax.verification.problems.suite import Question
from pg_jax.verification.problems.table_critics import Outputs
from pg_jax.verification.problems.tabular import TableWorld
from pg_jax.verification.problems.world import Use, World

_LARGE = 8
# T for each B of the default verdict. Whole episodes and segments of one shape share a compile.
_ROWS = {1: 132, 2: 4, 3: 3, 8: 4, 16: 4, 64: 3}
_SHORT, _MOST_STEPS = 4, 256
# Each case with memory has a table of its own size, and so its own compile.
_REMEMBERING = 3
# Random cases for a budget of 1, and the most that are drawn to find some that meet a condition.
_SEARCHED, _MOST_FRESH = 12, 160
# Rows in all batches together: of a fixed case, and of a random one.
_FIXED_ROWS, _RANDOM_ROWS = 2**20, 2**16
# Random cases take these in turn, so that even a short search meets the extremes.
_RARITIES = 2.0**-20, 1.0, 2.0**-10, 1.0, 2.0**-17
_SPREADS = 1.0, 1e6, 0.25, 2.0**-20, 4.0, 32.0, 1e3
# Taken off one action's logit by the acting policy, which makes that action's ratio about 100.
_AVERSION = 5.0
# From this push on, the first action is taken so often in a row that the policy must not be moved far.
_CORRIDOR_PUSH = 4.0


class Shape(NamedTuple):
    """A collector, and the rows to which its batches are padded."""

    collector: Collector
    rows: int

    @property
    def size(self) -> tuple[int, int]:
        return self.rows, self.collector.num_envs


@dataclasses.dataclass(eq=False)
class BatteryWorld(TableWorld):
    """`padded_rows` gives several MDPs one shape. `seed` is that of the wrong critic."""

    padded_rows: int = 0
    seed: int = 0
    is_reused: bool = True

    chunk_rows = 2**13
    stands_in = True

    def most_rows(self, ordered: bool) -> int:
        return _FIXED_ROWS if not ordered else 2**18 if self.is_extra else 2**22

    def _rows_for(self, longest: int) -> int:
        return self.padded_rows

    def _spoiled(self, exact: Outputs) -> np.ndarray:
        # Each entry errs at its own scale, so that a rare large reward does not drown the others.
        sizes = np.abs(exact["q_values"]).max(axis=0) + np.abs(exact["value"]).max()
        rng = np.random.default_rng(self.seed)
        return rng.uniform(0.25, 1.25) * exact["q_values"] + sizes * rng.normal(0.2, 0.4, sizes.shape)


@dataclasses.dataclass(eq=False)
class _RememberingWorld(BatteryWorld, HistoryWorld):
    pass


class Battery:
    """The suite for a verdict with no MDP. `budget` multiplies the length of the search."""

    def __init__(self, question: Question, budget: float, seed: int) -> None:
        self._question, self._seed, self._searched = question, seed, math.ceil(budget * _SEARCHED)
        self._is_default = not question.collectors[0].num_envs
        self._critic = question.own_critic
        if self._critic is not None:
            self._critic = critic_function(self._critic, np.zeros(battery_mdps.NUM_FEATURES, np.float32))
        self._build = _kept_world if self._critic is None and is_built_in(question.use.objective) else _world
        self.skipped: list[str] = []
        self._fixed = [pair for collector in question.collectors for pair in self._fitting(collector)]
        self._fixed = list(dict.fromkeys(self._fixed))
        if question.with_memory:
            self._fixed += _for_memory(self._fixed)
        self._shapes = list(dict.fromkeys(shape for shape, _ in self._fixed))
        if missing := {each.kind for each in question.collectors} - {s.collector.kind for s in self._shapes}:
            raise InputError(
                f"The battery cannot list {min(missing)} in batches of {question.collectors[0].num_envs}. "
                "Use a smaller batch_size, or pass an mdp, where they can be sampled."
            )

    def groups(self) -> list[list[World]]:
        worlds = [world for shape, entry in self._fixed for world in self._worlds(shape, entry)]
        worlds += [world for index in range(self._searched) for world in self._random(0, index)]
        by_size: dict[tuple[int, int], list[World]] = {}
        for world in worlds:
            by_size.setdefault((world.listed_rows, world.batch_size), []).append(world)
        return list(by_size.values())

    def instead_of(self, refused: World) -> list[World]:
        assert isinstance(refused, BatteryWorld)
        size = refused.listed_rows, refused.batch_size
        self._shapes = [shape for shape in self._shapes if shape.size != size]
        collector = self._question.collectors[0]
        if not self._is_default or refused.batch_size > 1 or collector.resets:
            return []
        return [*self._worlds(_shape(collector, LONG_PAIRS.batch_size, _length(LONG_PAIRS)), LONG_PAIRS)]

    def fresh(self, least: int = 0) -> Iterator[World]:
        return (world for index in range(_MOST_FRESH) for world in self._random(1, index))

    def _fitting(self, collector: Collector) -> list[tuple[Shape, Entry]]:
        """The fixed cases of one kind that can be listed."""
        size, rows = collector.num_envs, collector.num_steps
        if not self._question.use.in_recipe:
            if (rows or 0) > _MOST_STEPS:
                raise InputError(f"The battery's segments have at most {_MOST_STEPS} rows. Pass an mdp.")
            found = _listable(self._plan(collector))
            if collector.group_size and not _has_enough_starts(found):
                self.skipped.append(
                    f"groups of {collector.group_size} at B = {size}, which are too many to list."
                )
                return []
            if found and collector.group_size and not _has_two_choices(found):
                found += _listable(self._plan(collector.resized(collector.group_size, rows)))
            if size > max(_ROWS) and not _has_two_choices(found):
                self.skipped.append(f"{collector.kind} with more than one choice, too many at B = {size}.")
            return found
        # A recipe is met as near to its own shape as can be listed. Long segments leave room for the
        # simplest MDPs alone, so short ones join them.
        lengths = [rows and min(rows, _MOST_STEPS), *[_SHORT] * (collector.resets and (rows or 0) > _SHORT)]
        found, unit = [], collector.group_size or 1
        for length in lengths:
            sizes = (size, *(unit << power for power in reversed(range((size // unit).bit_length()))))
            plans = (_listable(self._plan(collector.resized(each, length))) for each in sizes)
            found += next((plan for plan in plans if _has_enough_starts(plan)), [])
        if found and not _has_two_choices(found):
            smaller = collector.group_size or min(size, max(_ROWS))
            found += _listable(self._plan(collector.resized(smaller, lengths[-1])))
        nearest = found[0][0].collector if found else collector
        if nearest != collector:
            self.skipped.append(
                "the recipe's own batch, which is too large to list. In its place: "
                f"num_envs={nearest.num_envs}, num_steps={nearest.num_steps}. On an mdp it is sampled."
            )
        return found

    def _plan(self, collector: Collector) -> Iterator[tuple[Shape, Entry]]:
        """Every fixed case of one kind, whether or not it can be listed."""
        size, rows = collector.num_envs, collector.num_steps
        if not collector.resets:
            entries = [
                *GROUPS * bool(collector.group_size),
                *EPISODES,
                *MORE_EPISODES * (size > 1),
                *([battery_mdps.cut_episodes(rows)] if rows else []),
            ]
            for entry in entries:
                own, length = size or entry.batch_size, _length(entry)
                shared = _ROWS.get(own, _SHORT) if length <= _SHORT or own == 1 else length
                padded = max(shared, length)
                yield _shape(collector, own, min(padded, rows or padded)), entry
            return
        if size <= 1 and not rows:
            yield _shape(collector, 1, _ROWS[1]), LONG_SEGMENT
        for own in [size] if size else [each for each in _ROWS if rows or each > 1]:
            length = rows or min(_ROWS.get(own, _SHORT), _SHORT)
            for entry in battery_mdps.segments(length):
                # Where B is left open, an MDP is met at the one that suits it.
                if size or entry.batch_size == own or (rows and own == 1):
                    yield _shape(collector, own, length), entry

    def _random(self, stream: int, index: int) -> Iterator[BatteryWorld]:
        if self._shapes:
            shape = self._shapes[index % len(self._shapes)]
            seed = self._seed, stream, index
            yield from self._worlds(shape, _random_entry(shape, seed), seed)

    def _worlds(self, shape: Shape, entry: Entry, seed: tuple[int, ...] = ()) -> Iterator[BatteryWorld]:
        question = self._question
        entry = entry if question.gamma is None else entry._replace(gamma=question.gamma)
        is_large = self._is_default and shape.collector.num_envs >= _LARGE
        is_extra = bool(seed) or entry.rarity < 1 or is_large or question.is_aside
        for off_policy in question.acting:
            yield self._build(shape, entry, seed, question.use, off_policy, is_extra, self._critic)


def _listable(plan: Iterator[tuple[Shape, Entry]]) -> list[tuple[Shape, Entry]]:
    def most(shape: Shape, entry: Entry) -> int:
        # Beside the cases that are made for groups, the others only widen the search.
        return _RANDOM_ROWS if shape.collector.group_size and entry not in GROUPS else _FIXED_ROWS

    return [(shape, entry) for shape, entry in plan if _rows_listed(shape, entry) <= most(shape, entry)]


def _for_memory(cases: list[tuple[Shape, Entry]]) -> list[tuple[Shape, Entry]]:
    """A few of `cases` again, with memory. Each has a choice after its first step, where that can matter."""

    def suits(shape: Shape, entry: Entry) -> bool:
        is_late = any(len(moves) > 1 for moves in entry.moves[1:]) and entry.warmup != 0
        return is_late and entry.horizon is not None and entry.horizon <= 2 * shape.rows + 4

    by_rows = sorted((case for case in cases if suits(*case)), key=lambda case: case[0].rows)
    return [
        (shape, entry._replace(name=f"{entry.name}, with memory", remembers=True))
        for shape, entry in by_rows[:_REMEMBERING]
    ]


def _has_two_choices(cases: list[tuple[Shape, Entry]]) -> bool:
    """With one choice in an episode, a wrong weight for its time or its history looks like a mere scale."""
    names = battery_mdps.TWO_CHOICES, battery_mdps.TWO_CHOICES_TWO_STARTS
    return any(entry.name in names for _, entry in cases)


def _has_enough_starts(cases: list[tuple[Shape, Entry]]) -> bool:
    """With one start, a scale that depends on a group's difficulty does not change the direction."""
    return any(entry.starts > 1 or not shape.collector.group_size for shape, entry in cases)


def _shape(collector: Collector, batch_size: int, rows: int) -> Shape:
    steps = rows if collector.resets else collector.num_steps
    return Shape(collector.resized(batch_size, steps), rows)


def _length(entry: Entry) -> int:
    """At least the steps of its longest episode, for an MDP of whole episodes."""
    return entry.horizon or len(entry.moves)


@functools.lru_cache(maxsize=4096)
def _batches(collector: Collector, moves: Any, horizon: int | None, starts: int, warmup: int) -> float:
    """In every order for a small B, and else as multisets."""
    mdp = battery_mdps.mdp_of(Entry("", moves, horizon, 1.0, 1, starts=starts), np.random.default_rng(0))
    allowed = np.ones((mdp.num_states, mdp.num_actions))
    for state, options in enumerate(moves):
        allowed[state, len(options) :] = 0
    start = law_after(mdp, allowed / allowed.sum(axis=1, keepdims=True), warmup)
    counted = collector.count(mdp, allowed, start, _FIXED_ROWS)
    return batches_of(collector, mdp, allowed, counted, ordered=collector.num_envs <= 3)


def _rows_listed(shape: Shape, entry: Entry) -> float:
    """In all batches of the entry's columns."""
    count = _batches(shape.collector, entry.moves, entry.horizon, entry.starts, entry.warmup or 0)
    return count * math.prod(shape.size)


@functools.lru_cache(maxsize=4096)
def _random_entry(shape: Shape, seed: tuple[int, ...]) -> Entry:
    """One of the MDPs that fit the shape, with new rewards, policy, discount and start."""
    rng, collector = np.random.default_rng(seed), shape.collector
    if collector.resets:
        entries = [LONG_SEGMENT] if shape.size == (_ROWS[1], 1) else [*battery_mdps.segments(shape.rows)]
    else:
        cuts = collector.num_steps == shape.rows
        entries = [*EPISODES, *MORE_EPISODES]
        if collector.group_size and shape.rows <= _SHORT:
            entries = [*GROUPS]
        entries = [entry for entry in entries if cuts or _length(entry) <= shape.rows]
    by_work = sorted(entries, key=functools.partial(_rows_listed, shape))
    fitting = [entry for entry in by_work if _rows_listed(shape, entry) <= _RANDOM_ROWS] or by_work[:1]
    entry, spread = fitting[rng.integers(len(fitting))], _SPREADS[seed[-1] % len(_SPREADS)]
    name = f"{battery_mdps.RANDOM} {seed[-1]} ({entry.name})"
    if entry.winning:
        return entry._replace(name=name, push=float(rng.uniform(-1, 3)))
    is_corridor = entry.push >= _CORRIDOR_PUSH
    rarity = 1.0 if is_corridor or spread < 0.01 else _RARITIES[seed[-1] % len(_RARITIES)]
    if rarity < 1 and collector.resets and entry.horizon is None:
        # Its only way to end may be the rare action, and values a million times the gradient cost digits.
        entry = entry._replace(horizon=2 * (shape.rows + (entry.warmup or 0)))
    return entry._replace(
        name=name,
        gamma=float(
            rng.choice([1.0, 1.0, 63 / 64, 1 - 0.5 / _length(entry), int(rng.integers(56, 63)) / 64])
        ),
        spread=spread,
        offset=spread * float(rng.choice([0, 0, -2, 2])),
        push=entry.push if is_corridor else float(rng.uniform(-1, 3)),
        rarity=rarity,
    )


def _world(
    shape: Shape,
    entry: Entry,
    seed: tuple[int, ...],
    use: Use,
    off_policy: bool,
    is_extra: bool,
    critic: CriticFunction | None,
) -> BatteryWorld:
    rng = np.random.default_rng([zlib.crc32(entry.name.encode()), *seed])
    params = battery_mdps.params_of(entry, rng)
    mdp, policy = battery_mdps.mdp_of(entry, rng), battery_mdps.bent_policy
    kind: Callable[..., BatteryWorld] = BatteryWorld
    if entry.remembers:
        histories = list_histories(mdp)
        mdp, kind = histories.mdp, functools.partial(_RememberingWorld, histories=histories)
    return kind(
        entry.name,
        mdp,
        battery_mdps.REMEMBERING_POLICY if entry.remembers else policy,
        params,
        entry.gamma,
        shape.collector,
        warmup=entry.warmup or 0,
        use=use,
        behaviour=_behaviour(entry, params) if off_policy else None,
        own_critic=critic,
        is_extra=is_extra,
        padded_rows=shape.rows,
        seed=int(rng.integers(2**32)),
        is_reused=not seed or seed[-1] < _SEARCHED,
    )


_kept_world = functools.lru_cache(maxsize=512)(_world)


def _behaviour(entry: Entry, params: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """It takes a rare action often, or else shuns a usual one. In a long corridor it stays near."""
    behaviour = perturbed(params, 1, 0.3)
    if entry.rarity < 1:
        behaviour["bias"][1] += min(_AVERSION, -math.log(entry.rarity))
    elif entry.push < _CORRIDOR_PUSH:
        behaviour["bias"][1] -= _AVERSION
    return behaviour
