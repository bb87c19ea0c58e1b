"""An experiment: all that decides what a seed's results are, read and checked."""

import collections
import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax._util.configured import Configured
from pg_jax._xla.tracing import is_confirmed, keyed_on, same_code
from pg_jax.algorithms.base import Algorithm, read_algorithm
from pg_jax.envs import Env, make_env
from pg_jax.fingerprints import is_built_in
from pg_jax.limits import check_buffer, check_horizon
from pg_jax.runs.loop import Loop, loop_of
from pg_jax.runs.planning.grids import MOST_RUNS, Grid, read_grid
from pg_jax.runs.planning.groups import Group, grouped, spelling
from pg_jax.storage.identity import WHOLE, describe, digest
from pg_jax.storage.manifest import Identity
from pg_jax.storage.parts import evaluation_code
from pg_jax.storage.results import Layout

LOG_POINTS = 50
CHECKPOINT_SECONDS = 30

_SEEDS = 2**32
_MOST_UPDATES = 2**32 - 1
_MOST_LOG_POINTS = 1_000_000
# Runs times logging points. Each holds some 40 bytes of metrics.
_MOST_LOGGED = 500_000_000


class Traced(NamedTuple):
    """A group's loop, and the fingerprint of each part of the user's in it, its evaluation and its probes."""

    loop: Loop
    codes: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Experiment:
    """`marks` are the logging points in steps, before they are rounded down to whole updates."""

    algorithm: Algorithm
    env: Env
    grid: Grid
    groups: list[Group]
    marks: list[int]
    eval_episodes: int
    eval_greedy: bool
    probes: Any
    save_policies: bool
    traced: list[Traced]

    @functools.cached_property
    def layout(self) -> Layout:
        """`step` is the steps really taken where all runs agree on them, and else the marks."""
        units = {group.one()[0].steps_per_update() or 1 for group in self.groups}
        unit = units.pop() if len(units) == 1 else 1
        return Layout(
            coordinates=self.grid.coordinates(),
            listed=self.grid.size if self.grid.listed else 0,
            step=[mark // unit * unit for mark in self.marks],
            probe=[] if self.probes is None else list(self.probes.labels),
            attrs={
                "algorithm": ", ".join(dict.fromkeys(group.one()[0].name for group in self.groups)),
                "env": self.env.name,
                "budget": self.marks[-1],
            },
        )

    def identity(self, call: str) -> Identity:
        """All that a folder's results depend on, but for the seeds."""
        codes: dict[str, list[str]] = collections.defaultdict(list)
        for group, (loop, of_parts) in zip(self.groups, self.traced):
            for part, code in (of_parts | {WHOLE: loop.whole_code + digest(describe(group.leaves))}).items():
                codes[part].append(code)
        known = {part: digest(each) if all(map(is_confirmed, each)) else None for part, each in codes.items()}
        return Identity(self._configuration(call), known)

    def _configuration(self, call: str) -> dict[str, Any]:
        columns = self.grid.columns
        grid = {name: [_described(value) for value in column.values] for name, column in columns.items()}
        return {
            "call": call,
            "algorithm": self.algorithm.name,
            "settings": _described(self.algorithm),
            "env": {"name": self.env.name, "dynamics": describe(self.env.env)},
            "env_params": describe(self.env.params),
            "grid axes": list(columns),
            "grid": grid,
            "grid labels": {
                name: describe(c.labels) for name, c in columns.items() if c.labels is not c.values
            },
            "grid points": digest([c.index.tolist() for c in columns.values()])
            if self.grid.listed
            else "all",
            "steps": self.marks[-1],
            "log_points": len(self.marks),
            "eval_episodes": self.eval_episodes,
            "eval_greedy": self.eval_greedy if self.eval_episodes else None,
            "probes": None if self.probes is None else self.probes.describe(),
            "save_policies": self.save_policies,
        }

    def read_seeds(self, seeds: Any) -> np.ndarray:
        """Seed numbers [S] from a count or a sequence."""
        is_count = isinstance(seeds, str) or not hasattr(seeds, "__iter__") or getattr(seeds, "ndim", 1) == 0
        if is_count:
            seeds = range(min(checks.count("seeds", seeds), _SEEDS))
        elif not hasattr(seeds, "__len__"):
            seeds = list(seeds)
        runs = len(seeds) * self.grid.size
        if not runs:
            raise InputError("seeds is empty. Give a count, or at least one seed number.")
        if runs > MOST_RUNS or runs * len(self.marks) > _MOST_LOGGED:
            raise InputError(
                f"{runs:,} runs with {len(self.marks):,} logging points are too many: a sweep holds at most "
                f"{MOST_RUNS:,} runs and {_MOST_LOGGED:,} logged points. Split it, or lower log_points."
            )
        if is_count:
            return np.arange(len(seeds))
        numbers = [
            checks.count("A seed", seed, 0) for seed in (seeds.tolist() if hasattr(seeds, "ndim") else seeds)
        ]
        if max(numbers) >= _SEEDS:
            raise InputError(f"A seed must be below 2**32, but is {max(numbers)}.")
        seed, times = collections.Counter(numbers).most_common(1)[0]
        if times > 1:
            raise InputError(f"Seed {seed} is given {times} times, and would give the same run each time.")
        return np.array(numbers)


@same_code()
def read_experiment(
    algorithm: Any,
    env: Any,
    *,
    env_params: Any,
    grid: Any,
    steps: Any,
    log_points: Any,
    eval_episodes: Any,
    eval_greedy: Any,
    probes: Any,
    save_policies: Any,
) -> Experiment:
    """Checks what `train` and `sweep` were given, and traces it, which finds most mistakes."""
    algorithm, env = read_algorithm(algorithm), make_env(env, env_params)
    steps, log_points = checks.count("steps", steps), checks.count("log_points", log_points)
    if probes is not None and not hasattr(probes, "prepare"):
        raise InputError(f"probes must be a pg.Probe, not {probes!r:.100}.")
    grid = read_grid(grid, functools.partial(spelling, algorithm, env))
    groups = grouped(algorithm, env, grid)
    eval_episodes = checks.count("eval_episodes", eval_episodes, 0)
    eval_greedy = checks.flag("eval_greedy", eval_greedy)
    for group in groups:
        _check_limits(*group.one(), eval_episodes)
    log_points = min(log_points, *(_most_updates(*group.one(), steps) for group in groups))
    if log_points > _MOST_LOG_POINTS:
        raise InputError(f"log_points must be at most {_MOST_LOG_POINTS:,}, but is {log_points:,}.")
    return Experiment(
        algorithm,
        env,
        grid,
        groups,
        marks=[(point + 1) * steps // log_points for point in range(log_points)],
        eval_episodes=eval_episodes,
        eval_greedy=eval_greedy,
        probes=probes,
        save_policies=checks.flag("save_policies", save_policies),
        traced=[_traced(group, eval_episodes, eval_greedy, probes) for group in groups],
    )


def _traced(group: Group, eval_episodes: int, eval_greedy: bool, probes: Any) -> Traced:
    if probes is not None:
        probes.prepare(*group.one())
    loop = loop_of(group.structure)
    codes, shapes = dict(loop.codes), (loop.algorithm, loop.env)
    if eval_episodes and not is_built_in(type(loop.algorithm)):
        codes["evaluation"] = evaluation_code(*shapes, loop.state.agent, eval_episodes, eval_greedy)
    if probes is not None:
        with keyed_on(loop.key):
            codes["probes"] = probes.code(*shapes, loop.state) + probes.objective_code(*group.one())
    return Traced(loop, codes)


def _described(value: Any) -> Any:
    """An algorithm by the names of its settings, with whatever else a subclass of it holds."""
    if not isinstance(value, Algorithm):
        return describe(value)
    fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
    parts = {name: part for name, part in fields.items() if name not in ("name", "update", "schedule")}
    parts |= value.settings() | {"class": type(value), "recipe": value.name}
    if isinstance(parts.get("estimator"), Configured):
        parts["estimator"] = parts["estimator"].function
    return {name: describe(part) for name, part in parts.items()}


def _check_limits(algorithm: Algorithm, env: Env, eval_episodes: int) -> None:
    check_buffer(getattr(algorithm, "buffer_size", 0))
    if eval_episodes:
        check_horizon(env.horizon)
    if not algorithm.steps_per_update():
        check_horizon(min(filter(None, (env.horizon, algorithm.num_steps)), default=None))


def _most_updates(algorithm: Algorithm, env: Env, steps: int) -> int:
    least = algorithm.least_steps(env)
    if steps < least:
        raise InputError(
            f"steps={steps:,} is below one update of {algorithm.name}, which needs {least:,}. Raise steps, "
            "or lower num_envs or num_steps."
        )
    if steps // (algorithm.steps_per_update() or least) > _MOST_UPDATES:
        raise InputError(f"steps={steps:.3g} is more than the {_MOST_UPDATES:,} updates that a run can make.")
    return steps // (algorithm.steps_per_update() or algorithm.num_envs)
