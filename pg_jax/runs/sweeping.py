from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from pg_jax.precision import float32
from pg_jax.runs.driver import Driver, Flight
from pg_jax.runs.experiment import LOG_POINTS, read_experiment
from pg_jax.runs.loop import compile_all, loop_of
from pg_jax.runs.placement import place, runs_per_chunk
from pg_jax.runs.results import Chunk, Table


@float32()
def sweep(
    algorithm: Any,
    env: Any,
    *,
    steps: Any,
    seeds: Any,
    grid: Any = None,
    env_params: Any = None,
    log_points: int = LOG_POINTS,
    eval_episodes: int = 0,
    eval_greedy: bool = True,
    probes: Any = None,
    chunk_size: int | None = None,
) -> Any:
    """Trains every point of `grid` on every seed."""
    experiment = read_experiment(
        algorithm,
        env,
        env_params=env_params,
        grid=grid,
        steps=steps,
        log_points=log_points,
        eval_episodes=eval_episodes,
        eval_greedy=eval_greedy,
        probes=probes,
        save_policies=False,
    )
    table, placement = Table(experiment.layout, experiment.read_seeds(seeds)), place(None)
    jobs, programs = [], []
    for group in experiment.groups:
        points, numbers = np.repeat(group.points, len(table.seeds)), np.tile(table.seeds, len(group.points))
        size = chunk_size or runs_per_chunk(placement, len(points), loop_of(group.structure).run_bytes)
        driver = Driver(experiment, group, size, placement)
        programs += driver.programs
        jobs += [(driver, points[i : i + size], numbers[i : i + size]) for i in range(0, len(points), size)]
    compile_all(programs)

    @float32()
    def work(job: Any) -> Chunk:
        flight = Flight(*job)
        list(flight.run())
        return Chunk(flight.points, flight.seeds, flight.values())

    with ThreadPoolExecutor(placement.workers) as pool:
        for chunk in pool.map(work, jobs):
            table.add(chunk)
    return table.dataset()
