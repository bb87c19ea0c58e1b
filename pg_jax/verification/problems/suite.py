"""`Suite`: the worlds that one verdict rests on, and more of their kind to try a diagnosis on."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from pg_jax._util.trees import flatten
from pg_jax.types import Collector, Params
from pg_jax.verification.problems.reading import Subject
from pg_jax.verification.problems.tabular import TableWorld, can_list
from pg_jax.verification.problems.world import Use, World

# The probability ratio that a distant acting policy must reach, so that any usual clip bites.
FAR_RATIO = 50
_FRESH = 2
# The most steps that a run is followed for, to find a segment in which episodes end.
_LATEST = 2000


@dataclasses.dataclass(frozen=True)
class Question:
    """What is asked, apart from the estimator and the environment. None leaves a choice to the suite.

    Attributes:
        collectors: The kinds of batch. A `num_envs` or, for segments, a `num_steps` of 0 is left open.
        acting: For each set of cases, whether another policy acts.
        is_aside: It is asked for a note, and gets only the settings that count and a small budget.
        with_memory: The battery is to have cases with a policy that has memory.
    """

    collectors: tuple[Collector, ...]
    gamma: float | None
    use: Use
    acting: tuple[bool, ...]
    own_critic: Any
    is_aside: bool = False
    with_memory: bool = False


class Suite(Protocol):
    """Worlds in groups, each of one shape [T, B]. An estimator may refuse a shape."""

    skipped: list[str]  # what was asked for, and is in no group

    def groups(self) -> list[list[World]]:
        """Those to check first."""

    def instead_of(self, refused: World) -> list[World]:
        """A group to check if the estimator refuses the shape of `refused`."""

    def fresh(self, least: int = 0) -> Iterator[World]:
        """Worlds that no group has, in the same shapes: those of at `least` so many policies."""


class OwnProblem:
    """The caller's environment and policy. `first` is the world of a recipe's first update."""

    def __init__(self, subject: Subject, question: Question, behaviour: Params, first: World | None) -> None:
        self._subject, self._question, self._behaviour = subject, question, behaviour
        (self._collector,) = question.collectors
        self.skipped: list[str] = []
        self._sizes = [self._collector.num_envs] if self._collector.num_envs else [2, 1, 3]
        self._worlds = list(self._worlds_at(subject, question.is_aside))
        if len(self._sizes) > 1 and can_list(self._worlds[0].resized(1)) and not can_list(self._worlds[0]):
            self._sizes = [1, 2, 3]
        if first is not None:
            self._worlds = [first, *(world for world in self._worlds if not _is_same(world, first))]

    def groups(self) -> list[list[World]]:
        return [[world.resized(self._sizes[0]) for world in self._worlds]]

    def instead_of(self, refused: World) -> list[World]:
        self._sizes.remove(refused.batch_size)
        return self.groups()[0] if self._sizes else []

    def fresh(self, least: int = 0) -> Iterator[World]:
        for seed in range(max(_FRESH, least)):
            subject = self._subject._replace(params=self._subject.nearby(2 + seed, 0.5))
            yield from (
                world.resized(self._sizes[0]) for world in self._worlds_at(subject, self._question.is_aside)
            )

    def _worlds_at(self, subject: Subject, is_extra: bool) -> Iterator[World]:
        question, collector = self._question, self._collector

        def acted_by(behaviour: Params, is_extra: bool = is_extra, segments: int = 1) -> World:
            return subject.world(
                gamma=question.gamma,
                collector=collector.resized(self._sizes[0], collector.num_steps),
                warmup=segments * (collector.num_steps or 0) if collector.resets else 0,
                use=question.use,
                behaviour=behaviour,
                own_critic=question.own_critic,
                is_extra=is_extra,
            )

        if False in question.acting:
            yield (usual := acted_by(None))
            if question.use.in_recipe and collector.resets:
                yield from (acted_by(None, segments=number) for number in _segments_with_endings(usual))
        if True in question.acting and self._behaviour is not None:
            yield acted_by(self._behaviour)
        elif True in question.acting:
            yield (near := acted_by(subject.nearby(1, 0.3)))
            if isinstance(near, TableWorld):
                distant = (acted_by(subject.nearby(1, 1.5**power), True) for power in range(12))
                far = next((world for world in distant if world.ratio_range[1] >= FAR_RATIO), None)
                yield from [far] if far else []


def _segments_with_endings(world: World) -> list[int]:
    """Those after a run's second where its first episode is likeliest to terminate, and is truncated."""
    horizon, times = world.mdp.horizon, []
    if isinstance(world, TableWorld):
        running = list(itertools.islice(world.chain.visits_by_time(1.0), _LATEST))
        ending = world.chain.matrix @ (1.0 * world.mdp.terminal)
        times.append(int(np.argmax([visits @ ending for visits in running] or [0])))
        horizon = horizon if len(running) == horizon else None
    if horizon is not None and horizon <= _LATEST and "exact" in world.critics:
        times.append(horizon - 1)
    return sorted({time // world.rows for time in times} - {0, 1})


def _is_same(one: World, other: World) -> bool:
    parts = ("params", "behaviour", "own_critic")
    is_alike = one.warmup == other.warmup and all(
        getattr(one, part) is getattr(other, part) for part in parts
    )
    return is_alike and np.array_equal(flatten(one.reference), flatten(other.reference))
