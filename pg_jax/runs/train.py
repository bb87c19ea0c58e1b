"""`train`: one run of the loop that sweeps use, with checkpoints."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax._util.precision import float32
from pg_jax.algorithms.base import Algorithm, State, steps_taken
from pg_jax.runs.driver import Driver, Flight
from pg_jax.runs.placement import place_one
from pg_jax.runs.planning.experiment import CHECKPOINT_SECONDS, LOG_POINTS, read_experiment
from pg_jax.runs.programs import compile_all
from pg_jax.runs.progress import progress_bar
from pg_jax.storage.checkpoints import Checkpoints
from pg_jax.storage.files import read_path
from pg_jax.storage.folder import owning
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

    @property
    def final_scores(self) -> dict[str, float]:
        """`episode_return` at the last point where an episode ended, and the last `eval_return`."""
        curves = {
            name: self.curves[name] for name in ("episode_return", "eval_return") if name in self.curves
        }
        if not self.curves["diverged"] and "episode_return" in curves:
            curves["episode_return"] = curves["episode_return"].dropna("step")
        return {name: float(curve[-1]) if curve.size else np.nan for name, curve in curves.items()}

    def __repr__(self) -> str:
        facts = [f"{name} {score:.4g}" for name, score in self.final_scores.items()]
        facts += ["diverged"] if self.curves["diverged"] else []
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
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    same_code: bool = False,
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
        checkpoint_seconds: With `out`, the most training that a kill can lose.
        same_code: Go on in `out` where pg_jax cannot confirm that your code is what it was, as after an
            upgrade. It never overrides a difference that can be seen.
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
    driver, marks = Driver(experiment, 0, 1, placement), table.layout.step

    with contextlib.ExitStack() as stack:
        folder = checkpoints = last = None
        if out is not None:
            identity, vouched = experiment.identity("train"), checks.flag("same_code", same_code)
            folder = stack.enter_context(owning(read_path("out", out), identity, vouched))
            folder.begin(table, placement.devices)
            checkpoints = Checkpoints(folder)
            last = checkpoints.last_of_seed(int(table.seeds[0]))
        title = f"{algorithm.name} on {experiment.env.name}"
        bar = stack.enter_context(progress_bar(progress, title, marks[-1]))
        compile_all(driver.programs)
        flight = Flight(driver, np.zeros(1, np.int64), table.seeds, checkpoints, period)
        if last is not None:
            flight.restore(last)
        if folder is not None and not flight.is_finished:
            folder.require_writable()
        bar.start()
        bar.skip(shown := flight.steps)

        for rows in flight.run():
            bar.advance(flight.steps - shown)
            shown = flight.steps
            if flight.is_finished:
                flight.save()
            for step, row in zip(marks[len(flight.rows) - len(rows) : len(flight.rows)], rows):
                if callback is not None:
                    callback({"step": step} | {name: values[0].tolist() for name, values in row.items()})

        chunk = flight.chunk()
        table.add(chunk)
        if folder is not None and not folder.is_read_only:
            folder.write_chunk(chunk)
            folder.finish(table)
    return Run(algorithm, experiment.env, flight.state.agent, table.dataset().isel(seed=0), flight.state)
