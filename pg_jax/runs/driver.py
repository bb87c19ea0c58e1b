"""Calling the loop's programs from the host, for one chunk of runs, and checkpointing it."""

import math
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from pg_jax._util.checks import InputError
from pg_jax._xla.tracing import keyed_on
from pg_jax.algorithms.base import State, steps_taken
from pg_jax.limits import check_memory
from pg_jax.runs.loop import MOST_INTERVALS, Interval, stretch
from pg_jax.runs.placement import Placement
from pg_jax.runs.planning.experiment import Experiment
from pg_jax.runs.programs import (
    SMALLER,
    Batching,
    Program,
    evaluation_program,
    probing_program,
    training_programs,
)
from pg_jax.storage.checkpoints import ROWS, STATE, SUMS, Checkpoint, Checkpoints, runs_of
from pg_jax.storage.files import as_type
from pg_jax.storage.policies import blueprint, packed
from pg_jax.storage.results import Chunk, Values

# Long enough to hide the host's work, and short enough for the progress bar and Ctrl-C.
_CALL_SECONDS = 0.5
_FASTEST_GROWTH = 8


class Driver:
    """Runs chunks of up to `size` runs of one group. Making it traces every program and compiles none."""

    def __init__(
        self, experiment: Experiment, group: int, size: int, placement: Placement, one_core: bool = False
    ) -> None:
        self.experiment, self.group = experiment, experiment.groups[group]
        self.loop, codes = experiment.traced[group]
        self.batching = Batching(self.loop, self.group.stacked, placement.filled(size), placement, one_core)
        on_a_device = self.batching.size // len(placement.devices)
        self.chunk_bytes = on_a_device * self.loop.run_bytes
        what = "One run" if on_a_device == 1 else f"A chunk of {on_a_device:,} runs"
        check_memory(what, on_a_device * self.loop.least_bytes, placement.devices[0], SMALLER)
        self.unit = self.loop.algorithm.steps_per_update()
        self.ends = [mark // (self.unit or 1) for mark in experiment.marks]
        self.pace = 1  # updates or steps in a call; it follows the clock, and changes no result
        self.init, self.advance = training_programs(self.batching)
        self.evaluate = self.probe = None
        if experiment.eval_episodes:
            settings = experiment.eval_episodes, experiment.eval_greedy, codes.get("evaluation", "")
            self.evaluate = evaluation_program(self.batching, *settings)
        if experiment.probes is not None:
            self.probe = probing_program(self.batching, experiment.probes, codes["probes"])

    @property
    def programs(self) -> list[Program]:
        """The slowest to compile comes first."""
        return [
            program for program in (self.advance, self.probe, self.init, self.evaluate) if program is not None
        ]


class Flight:
    """A chunk in training: its state, and one row of values [N] or [N, K] for each logging point so far.

    With `checkpoints`, no more than `period` seconds of its training are ever unsaved.
    """

    def __init__(
        self,
        driver: Driver,
        points: np.ndarray,
        seeds: np.ndarray,
        checkpoints: Checkpoints | None = None,
        period: float = math.inf,
    ) -> None:
        self.driver, self.points, self.seeds = driver, points, seeds
        self.checkpoints, self.period = checkpoints, math.inf if checkpoints is None else period
        self.runs, self.has_checkpoint = runs_of(points, seeds), False
        self.rows: list[Values] = []
        self.done = 0  # updates, or for whole episodes steps
        batching, group = driver.batching, driver.group
        # A short chunk is filled up with copies of its last run, so that it needs no program of its own.
        self._lanes = lanes = np.minimum(np.arange(batching.size), len(seeds) - 1).reshape(batching.lead)
        leaves = [
            np.asarray(x, like.dtype) for x, like in zip(group.at(points[lanes]), group.structure.leaves)
        ]
        shared, self._each = batching.placement.sharding(False), batching.placement.sharding(True)
        self._leaves = jax.device_put(leaves, [self._each if each else shared for each in group.stacked])
        self._seeds = jax.device_put(np.asarray(seeds[lanes], np.uint32), self._each)
        self._sums: Any = np.zeros(batching.lead + driver.loop.sums.shape, np.float32)
        self.state: State = driver.init(self._leaves, self._seeds)
        self._saved = self._progress

    @property
    def is_finished(self) -> bool:
        return len(self.rows) == len(self.driver.ends)

    @property
    def steps(self) -> int:
        """Of the budget, how much each run has used."""
        return min(self.done, self.driver.ends[-1]) * (self.driver.unit or 1)

    def run(self) -> Iterator[list[Values]]:
        """Trains on to the end, and yields the new rows, if any, after each call of about half a second."""
        driver, saved_at = self.driver, time.monotonic()
        seconds = min(_CALL_SECONDS, self.period / 4 or _CALL_SECONDS)
        # Evaluating and probing need the state at every point, and so does a period of 0.
        most = 1 if driver.probe or driver.evaluate or not self.period else MOST_INTERVALS
        while not self.is_finished:
            rows = self._call(driver.ends[len(self.rows) : len(self.rows) + most], seconds)
            if time.monotonic() + seconds - saved_at >= self.period and not self.is_finished:
                self.save()
                saved_at = time.monotonic()
            yield rows

    def save(self) -> None:
        """Makes a checkpoint, if there is a place for one and anything new."""
        if self.checkpoints is None or self._saved == self._progress:
            return
        leaves = [jax.random.key_data(x) if _is_key(x) else x for x in jax.tree.leaves(self.state)]
        arrays = {f"{STATE}{index}": self.by_run(leaf) for index, leaf in enumerate(leaves) if leaf.size}
        arrays |= {ROWS + name: values for name, values in self._curves().items()}
        self.checkpoints.write(self.runs, Checkpoint(self.done, arrays | {SUMS: self.by_run(self._sums)}))
        self._saved, self.has_checkpoint = self._progress, True

    def restore(self, checkpoint: Checkpoint) -> None:
        """Goes on from a checkpoint of the same runs."""
        arrays = checkpoint.arrays
        leaves, tree = jax.tree.flatten(self.state)
        leaves = [self._like(x, arrays.get(f"{STATE}{i}")) if x.size else x for i, x in enumerate(leaves)]
        self.state = jax.tree.unflatten(tree, leaves)
        curves = {name.removeprefix(ROWS): x for name, x in arrays.items() if name.startswith(ROWS)}
        self.rows = [dict(zip(curves, row)) for row in zip(*(np.swapaxes(x, 0, 1) for x in curves.values()))]
        self.done = self.driver.ends[len(self.rows) - 1] if checkpoint.done is None else checkpoint.done
        self._sums = arrays[SUMS][self._lanes] if SUMS in arrays else self._sums
        self._saved, self.has_checkpoint = self._progress, True

    def chunk(self) -> Chunk:
        """The rows as [N, L] or [N, L, K], `diverged` [N], and the policies if they are to be saved."""
        values = self._curves()
        values["diverged"] = np.asarray(values["diverged"].any(axis=1))
        policies = {}
        if self.driver.experiment.save_policies:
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

    @property
    def _progress(self) -> tuple[int, int]:
        return self.done, len(self.rows)

    def _curves(self) -> Values:
        return {name: np.stack([row[name] for row in self.rows], axis=1) for name in [*self.rows, {}][0]}

    def _call(self, ends: list[int], seconds: float) -> list[Values]:
        """One call of about `seconds`, which goes no further than the last of `ends`."""
        driver, started = self.driver, time.perf_counter()
        stop = min(self.done + driver.pace, ends[-1])
        part = stretch(self.done, stop, ends, driver.ends[-1])
        self.state, self._sums, reports = driver.advance(self._leaves, self.state, self._sums, part)
        found = Interval(*map(self.by_run, reports))
        # An update of whole episodes runs past where it was asked to stop.
        done = stop if driver.unit else int(steps_taken(found.steps[:, -1]).min())
        if gained := done - self.done:
            fitting = int(gained * seconds / (time.perf_counter() - started))
            driver.pace = max(1, min(fitting, max(_FASTEST_GROWTH * gained, driver.pace)))
        self.done = done
        return [self._log(Interval(*(x[:, index] for x in found))) for index in range(part.complete)]

    def _log(self, interval: Interval) -> Values:
        driver, means, steps = self.driver, interval.means.T.copy(), steps_taken(interval.steps)
        row = dict(zip(driver.loop.metrics, means))
        if self.rows:
            # One update of whole episodes can pass several logging points, and then counts for each.
            last = self.rows[-1]
            passed = steps == last["steps_taken"]
            row = {name: np.where(passed, last[name], x) for name, x in row.items()} if passed.any() else row
        row |= {"steps_taken": steps, "diverged": interval.diverged.copy()}
        if driver.evaluate:
            row["eval_return"] = self.by_run(driver.evaluate(self._leaves, self.state, self._seeds)).copy()
        if driver.probe:
            row |= self._probed(
                driver.probe(self._leaves, self.state, self._seeds, np.uint32(len(self.rows)))
            )
        self.rows.append(row)
        return row

    def _probed(self, found: Any) -> Values:
        driver = self.driver
        points, setup_of = np.unique(self.points, return_inverse=True)
        setups = [driver.group.one(point) for point in points]
        with keyed_on(driver.loop.key):
            return driver.experiment.probes.results(jax.tree.map(self.by_run, found), setups, setup_of)

    def _like(self, leaf: Any, stored: np.ndarray | None) -> Any:
        like = jax.eval_shape(jax.random.key_data, leaf) if _is_key(leaf) else leaf
        if stored is None or self._lanes.shape + stored.shape[1:] != like.shape:
            raise InputError("The checkpoint holds another state than this code has. Choose another folder.")
        # A copy: the loop overwrites its state in place, and NumPy's memory is not JAX's to give away.
        array = jax.device_put(as_type(stored, like.dtype)[self._lanes, ...], self._each, may_alias=False)
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf)) if _is_key(leaf) else array


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
