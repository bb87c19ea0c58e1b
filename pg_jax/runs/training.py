import dataclasses
from typing import Any

import numpy as np

from pg_jax.precision import float32
from pg_jax.runs.driver import Driver, Flight
from pg_jax.runs.experiment import LOG_POINTS, read_experiment
from pg_jax.runs.loop import compile_all
from pg_jax.runs.placement import Placement, place
from pg_jax.runs.results import Chunk, Table


@dataclasses.dataclass
class Run:
    """One finished run."""

    curves: Any
    state: Any


@float32()
def train(
    algorithm: Any,
    env: Any,
    *,
    steps: Any,
    seed: int = 0,
    env_params: Any = None,
    log_points: int = LOG_POINTS,
    eval_episodes: int = 0,
    eval_greedy: bool = True,
    probes: Any = None,
) -> Run:
    """Trains one seed."""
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
        save_policies=False,
    )
    table = Table(experiment.layout, experiment.read_seeds([seed]))
    driver = Driver(experiment, experiment.groups[0], 1, Placement(place(None).devices[:1]))
    compile_all(driver.programs)
    flight = Flight(driver, np.zeros(1, int), table.seeds)
    list(flight.run())
    table.add(Chunk(flight.points, flight.seeds, flight.values()))
    return Run(table.dataset().isel(seed=0), flight.state)
