"""Time and peak memory of sweeps of 10,000 and 100,000 short runs, each in a process of its own.

python experiments/benchmarks/large_sweep.py
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time

import numpy as np

SEEDS, STEPS = 100, 640


def measure(runs):
    import pg_jax as pg

    algorithm = pg.a2c(hidden=(8,), num_envs=4, num_steps=16)
    grid = {"learning_rate": np.geomspace(1e-4, 1e-1, runs // SEEDS)}
    ends = []
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        options = {"steps": STEPS, "seeds": SEEDS, "grid": grid, "out": out}
        results = pg.sweep(
            algorithm, "CartPole-v1", callback=lambda _: ends.append(time.perf_counter()), **options
        )
        finished = time.perf_counter()
    assert (results["steps_taken"].isel(step=-1) == STEPS).sum() == runs
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    times = f"{ends[0] - started:.1f} s | {finished - ends[0]:.1f} s"
    print(f"| {runs:,} | {times} | {peak / 1e6:.0f} MB | {results.nbytes / 1e6:.0f} MB |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, help="measure only this many, a multiple of 100")
    if runs := parser.parse_args().runs:
        measure(runs)
    else:
        print("| Runs | To the first chunk | From there to the end | Peak memory | Results |")
        print("|---|---|---|---|---|", flush=True)
        for runs in (10_000, 100_000):
            subprocess.run([sys.executable, __file__, "--runs", str(runs)], check=True)
