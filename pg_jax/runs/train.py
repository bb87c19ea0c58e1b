"""`train`: one run of the loop that sweeps use, with checkpoints."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax._util.precision import float32
from pg_jax.algorithms.base import Algorithm, State, steps_taken
from pg_jax.runs.driver import Driver, Flight
from pg_jax.runs.experiment import LOG_POINTS, read_experiment
from pg_jax.runs.loop import compile_all
from pg_jax.runs.placement import place_one
from pg_jax.runs.progress import progress_bar
from pg_jax.storage.checkpoints import Checkpoints
from pg_jax.storage.files import read_path
from pg_jax.storage.folder import Folder
from pg_jax.storage.policies import TrainedPolicy
from pg_jax.storage.results import Table

if TYPE_CHECKING:
    import xarray as xr


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Run(TrainedPolicy):
    """A finished run: its policy, with `params`, `act`, `evaluate` and `save`, and how it got there.

    Attributes:
        curves: `episode_return`, the other metrics and `steps_taken`, each [step], and `diverged`.
        state: The algorithm's whole state at the end.
    """

    curves: "xr.Dataset"
    state: State

    @property
    def steps(self) -> int:
        """The real environment steps that were taken."""
        return int(steps_taken(self.state.steps))

    def __repr__(self) -> str:
        end = self.curves.isel(step=-1)
        facts = [
            f"{name} {float(end[name]):.4g}" for name in ("episode_return", "eval_return") if name in end
        ]
        facts += ["diverged"] if end["diverged"] else []
        return f"Run({self.algorithm.name} on {self.env.name}, {self.steps:,} steps, {', '.join(facts)})"


@float32()
def train(
    algorithm: Algorithm,
    env: Any,
    *,
    steps: int | float,
    seed: int = 0,
    out: Any = None,
    env_params: Any = None,
    log_points: int = LOG_POINTS,
    eval_episodes: int = 0,
    eval_greedy: bool = True,
    probes: Any = None,
    callback: Callable[[dict[str, Any]], Any] | None = None,
    progress: bool | None = None,
    checkpoint_seconds: float = 30,
) -> Run:
    """Trains one seed. The `curves` of its `Run` are [step], with one entry for each logging point.

    Args:
        env: Anything that `make_env` takes, with `env_params`.
        steps: The budget in real environment steps. It is rounded down to whole updates; a run of whole
            episodes stops with the update that reaches it. `Run.steps` is the true count.
        seed: All of the run's randomness comes from this number.
        out: A folder for the curves, the policy and checkpoints. The same call again goes on from the last.
        log_points: How many evenly spaced points are logged, but no more than there are updates. Each holds
            the means since the point before, and the last is the end of training.
        eval_episodes: If positive, each point also has `eval_return`, the mean of this many fresh episodes.
        eval_greedy: Evaluate the likeliest action; if false, sampled ones.
        probes: A `Probe`, measured at each point. Neither it nor evaluation changes training.
        callback: Called at each point with {"step": ..., "episode_return": ..., ...}.
        progress: Whether to show a progress bar. By default, only on a terminal.
        checkpoint_seconds: With `out`, a checkpoint is made at the first point after this much time.
    """
    experiment = read_experiment(
        algorithm,
        env,
        env_params=env_params,
        grid=None,
        steps=steps,
        log_points=log_points,
        eval_episodes=eval_episodes,
        eval_greedy=eval_greedy,
        probes=probes,
        save_policies=out is not None,
    )
    period = checks.number("checkpoint_seconds", checkpoint_seconds, 0, finite=False)
    if callback is not None and not callable(callback):
        raise InputError(f"callback must be a function of one point's metrics, not {callback!r}.")
    table, placement = Table(experiment.layout, experiment.read_seeds([seed])), place_one()
    folder = None if out is None else Folder(read_path("out", out), experiment.identity("train"))
    driver, marks = Driver(experiment, experiment.groups[0], 1, placement), table.layout.step

    with contextlib.ExitStack() as stack:
        checkpoints = None
        if folder is not None:
            stack.enter_context(folder.writing())
            folder.begin(table.layout, table.seeds, placement.devices)
            checkpoints = Checkpoints(folder.path / "checkpoints" / f"seed-{table.seeds[0]}")
        bar = stack.enter_context(
            progress_bar(progress, f"{algorithm.name} on {experiment.env.name}", marks[-1])
        )
        compile_all(driver.programs)
        flight = Flight(driver, np.zeros(1, np.int64), table.seeds)
        if checkpoints is not None:
            flight.state, flight.rows = checkpoints.restore(flight.state)
        bar.start(done=[0, *marks][len(flight.rows)])
        saved_at, strides = time.monotonic(), np.diff(marks, prepend=0).tolist()

        def is_due() -> bool:
            return time.monotonic() - saved_at >= period or len(flight.rows) == len(marks)

        for row in flight.run(pause=lambda: checkpoints is not None and is_due()):
            point = len(flight.rows) - 1
            bar.advance(strides[point])
            if checkpoints is not None and is_due() and not flight.is_ahead:
                checkpoints.save(flight.state, flight.rows)
                saved_at = time.monotonic()
            if callback is not None:
                callback({"step": marks[point]} | {name: values[0].tolist() for name, values in row.items()})

        chunk = flight.chunk()
        table.add(chunk)
        if folder is not None:
            folder.write_chunk(chunk)
            folder.finish(table)
    return Run(algorithm, experiment.env, flight.state.agent, table.dataset().isel(seed=0), flight.state)
