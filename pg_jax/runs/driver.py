"""Calling the loop's programs from the host, for one chunk of runs."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from pg_jax.algorithms.base import State, steps_taken
from pg_jax.runs.experiment import Experiment
from pg_jax.runs.groups import Group
from pg_jax.runs.loop import (
    MOST_INTERVALS,
    Batching,
    Interval,
    Program,
    evaluation_program,
    loop_of,
    probing_program,
    training_programs,
)
from pg_jax.runs.placement import Placement
from pg_jax.storage.identity import digest
from pg_jax.storage.policies import blueprint, packed
from pg_jax.storage.results import Chunk, Values

# Long enough to hide the host's work, and short enough for the progress bar and Ctrl-C.
_CALL_SECONDS = 0.5


class Driver:
    """Runs chunks of up to `size` runs of one group. Making it traces every program and compiles none."""

    def __init__(
        self, experiment: Experiment, group: Group, size: int, placement: Placement, one_core: bool = False
    ) -> None:
        self.experiment, self.group, self.size = experiment, group, size
        self.loop = loop_of(group)
        self.batching = Batching(self.loop, group.stacked, placement.filled(size), placement, one_core)
        self.spans = experiment.spans(group)
        self.pace = 1  # intervals in a call; it follows the clock, and changes no result
        self.init, self.advance = training_programs(self.batching)
        self.evaluate = self.probe = None
        if experiment.eval_episodes:
            self.evaluate = evaluation_program(
                self.batching, experiment.eval_episodes, experiment.eval_greedy
            )
        if experiment.probes is not None:
            experiment.probes.prepare(*group.one())
            self.probe = probing_program(
                self.batching, experiment.probes, digest(experiment.probes.describe())
            )

    @property
    def programs(self) -> list[Program]:
        """The slowest to compile comes first."""
        return [
            program for program in (self.advance, self.probe, self.init, self.evaluate) if program is not None
        ]


class Flight:
    """A chunk in training: its state, and one row of values [N] or [N, K] for each logging point so far."""

    def __init__(self, driver: Driver, points: np.ndarray, seeds: np.ndarray) -> None:
        self.driver, self.points, self.seeds = driver, points, seeds
        self.rows: list[Values] = []
        self.is_ahead = False
        self._fetched_at = time.perf_counter()
        batching, group = driver.batching, driver.group
        # A short chunk is filled up with copies of its last run, so that it needs no program of its own.
        lanes = np.minimum(np.arange(batching.size), len(seeds) - 1).reshape(batching.lead)
        leaves = [
            np.asarray(x, like.dtype) for x, like in zip(group.at(points[lanes]), group.structure.leaves)
        ]
        shared, each = batching.placement.sharding(False), batching.placement.sharding(True)
        self._leaves = jax.device_put(leaves, [each if stacked else shared for stacked in group.stacked])
        self._seeds = jax.device_put(np.asarray(seeds[lanes], np.uint32), each)
        self.state: State = driver.init(self._leaves, self._seeds)

    def run(self, pause: Callable[[], bool] = lambda: False) -> Iterator[Values]:
        """Trains on to the end, and yields each new row.

        A call starts before the rows of the last are fetched, so that the device never waits for the host,
        and `state` then `is_ahead` of the row that is yielded. Where `pause()` is true it does not.
        """
        driver, waiting, started = self.driver, None, len(self.rows)
        probed = driver.experiment.probes is not None
        while started < len(driver.spans):
            # Evaluating and probing need the state at every point.
            spans = driver.spans[
                started : started + (1 if probed or driver.evaluate or pause() else driver.pace)
            ]
            filled = np.zeros((MOST_INTERVALS, 3, 2), np.uint32)
            filled[: len(spans)] = spans
            self.state, reports = driver.advance(self._leaves, self.state, filled)
            score = driver.evaluate and driver.evaluate(self._leaves, self.state, self._seeds)
            started += len(spans)
            if waiting:
                yield from self._fetch(*waiting, is_latest=False)
            waiting = reports, len(spans), score
            if probed or pause() or started == len(driver.spans):
                yield from self._fetch(*waiting, is_latest=True)
                waiting = None

    def _fetch(self, reports: Interval, count: int, score: Any, is_latest: bool) -> Iterator[Values]:
        """The rows of one call."""
        found = Interval(*map(self.by_run, reports))
        now = time.perf_counter()
        fitting = int(count * _CALL_SECONDS / (now - self._fetched_at))
        self.driver.pace, self._fetched_at = max(1, min(fitting, 4 * count, MOST_INTERVALS)), now
        for index in range(count):
            self.is_ahead = not is_latest or index < count - 1
            yield self._log(Interval(*(part[:, index] for part in found)), score)

    def chunk(self) -> Chunk:
        """The rows as [N, L] or [N, L, K], `diverged` [N], and the policies if they are to be saved."""
        experiment = self.driver.experiment
        values = {name: np.stack([row[name] for row in self.rows], axis=1) for name in self.rows[0]}
        values["diverged"] = np.asarray(values["diverged"].any(axis=1))
        policies = {}
        if experiment.save_policies:
            setups = {point: self.driver.group.one(point) for point in set(self.points.tolist())}
            blueprints = {point: blueprint(*setup) for point, setup in setups.items()}
            policies = packed(
                jax.tree.map(self.by_run, self.state.agent), [blueprints[p] for p in self.points]
            )
        return Chunk(self.points, self.seeds, values, policies)

    def by_run(self, array: Any) -> np.ndarray:
        """An output of a program as [N, ...] on the host."""
        array = np.asarray(array)
        return array[: len(self.seeds)] if self.driver.batching.lead else array[None]

    def _log(self, interval: Interval, score: Any) -> Values:
        means, steps = interval.means.T.copy(), steps_taken(interval.steps)
        row = dict(zip(self.driver.loop.metrics, means))
        if self.rows:
            # One update of whole episodes can pass several logging points, and then counts for each.
            last = self.rows[-1]
            passed = steps == last["steps_taken"]
            row = {name: np.where(passed, last[name], x) for name, x in row.items()} if passed.any() else row
        row |= {"steps_taken": steps, "diverged": interval.diverged.copy()}
        if score is not None:
            row["eval_return"] = self.by_run(score).copy()
        if self.driver.experiment.probes is not None:
            row |= self._probed()
        self.rows.append(row)
        return row

    def _probed(self) -> Values:
        driver = self.driver
        assert driver.probe is not None
        found = driver.probe(self._leaves, self.state, self._seeds, np.uint32(len(self.rows)))
        points, setup_of = np.unique(self.points, return_inverse=True)
        setups = [driver.group.one(point) for point in points]
        return driver.experiment.probes.results(jax.tree.map(self.by_run, found), setups, setup_of)
