"""The ways to collect a batch. Each is a `types.Collector`."""

import dataclasses
from typing import ClassVar, Self

import numpy as np
from jax import Array

from pg_jax._util.checks import InputError
from pg_jax.collect import listing, rollout
from pg_jax.collect.listing import Law, Listing
from pg_jax.collect.rollout import Position, Trajectory
from pg_jax.envs import Env
from pg_jax.types import Actor, Collector, FiniteMDP


@dataclasses.dataclass(frozen=True)
class Episodes:
    """One new episode in each column, and then padding. `num_steps` cuts it short, as a time limit would."""

    num_envs: int
    num_steps: int | None = None

    kind: ClassVar[str] = "whole episodes"
    resets: ClassVar[bool] = False

    @property
    def group_size(self) -> int | None:
        return None

    @property
    def loss_divisor(self) -> int:
        return self.num_envs

    def resized(self, num_envs: int, num_steps: int | None) -> Self:
        return dataclasses.replace(self, num_envs=num_envs, num_steps=num_steps)

    def rows(self, env: Env) -> int:
        return rollout.episode_limit(env, self.num_steps)

    def start(self, env: Env, key: Array) -> None:
        return None

    def draw(self, act: Actor, env: Env, position: Position | None, key: Array) -> tuple[None, Trajectory]:
        return None, rollout.episodes(act, env, key, self.num_envs, self.num_steps, self.group_size or 1)

    def count(self, mdp: FiniteMDP, probs: np.ndarray, start: Law, most: float) -> tuple[float, int]:
        return listing.count_episodes(mdp, probs, self._limit(mdp), most)

    def listing(self, mdp: FiniteMDP, probs: np.ndarray, start: Law, rows: int) -> Listing:
        return Listing(mdp, probs, start, rows, self._limit(mdp), self.resets)

    def _limit(self, mdp: FiniteMDP) -> int | None:
        return min(filter(None, (mdp.horizon, self.num_steps)), default=None)


@dataclasses.dataclass(frozen=True)
class Groups(Episodes):
    """Whole episodes, of which each run of `size` share a start and are independent from there on."""

    size: int = 1

    kind: ClassVar[str] = "groups"

    def __post_init__(self) -> None:
        if self.num_envs % self.size:
            raise InputError(
                f"group_size={self.size} does not divide the batch of {self.num_envs} episodes. Make "
                "num_envs or batch_size a multiple of it."
            )

    @property
    def group_size(self) -> int:
        return self.size


@dataclasses.dataclass(frozen=True)
class Segments:
    """The next `num_steps` steps of environments that reset by themselves, and run on between batches."""

    num_envs: int
    num_steps: int

    kind: ClassVar[str] = "segments"
    resets: ClassVar[bool] = True
    group_size: ClassVar[None] = None

    @property
    def loss_divisor(self) -> int:
        return self.num_envs * self.num_steps

    def resized(self, num_envs: int, num_steps: int | None) -> Self:
        return type(self)(num_envs, num_steps or 0)

    def rows(self, env: Env) -> int:
        return self.num_steps

    def start(self, env: Env, key: Array) -> Position:
        return rollout.start(env, key, self.num_envs)

    def draw(
        self, act: Actor, env: Env, position: Position | None, key: Array
    ) -> tuple[Position, Trajectory]:
        assert position is not None
        return rollout.segments(act, env, position, key, self.num_steps)

    def count(self, mdp: FiniteMDP, probs: np.ndarray, start: Law, most: float) -> tuple[float, int]:
        return listing.count_segments(mdp, probs, start, self.num_steps, most), self.num_steps

    def listing(self, mdp: FiniteMDP, probs: np.ndarray, start: Law, rows: int) -> Listing:
        return Listing(mdp, probs, start, self.num_steps, mdp.horizon, self.resets)


def in_groups(collector: Collector, group_size: int | None) -> Collector:
    """The same episodes in groups that share a start, or with None as they are."""
    if group_size is None:
        return collector
    if collector.resets:
        raise InputError(
            f"group_size needs whole episodes, but these batches are {collector.kind}, which have no common "
            "start. Use pg.reinforce or pg.grpo, or outside a recipe leave num_steps out."
        )
    return Groups(collector.num_envs, collector.num_steps, group_size)


def collector_for(num_envs: int, num_steps: int | None, group_size: int | None = None) -> Collector:
    """Whole episodes, or with `num_steps` segments: what these keywords mean outside a recipe."""
    return in_groups(Episodes(num_envs) if num_steps is None else Segments(num_envs, num_steps), group_size)
