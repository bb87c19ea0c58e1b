"""Kills a sweep at random moments, with SIGKILL and Ctrl-C in turn, resumes it, and compares every bit.

python experiments/kill_and_resume.py
"""

import argparse
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax

import pg_jax as pg

ENV = "CartPole-v1"


def sweep(out, steps, callback=None):
    algorithm = pg.a2c(hidden=(8,))
    grid = {"learning_rate": [1e-3, 3e-3, 1e-2]}
    options = {"steps": steps, "seeds": 21, "grid": grid, "chunk_size": 4, "log_points": 10}
    return pg.sweep(algorithm, ENV, out=out, callback=callback, **options)


def runs_of(chunk):
    return [f"{point}/{seed}" for point, seed in zip(chunk["point"].values, chunk["seed"].values)]


def be_killed(out, steps):
    """Compiles first, so that the kill lands while it writes: from making the folder to results.nc."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sweep(None, 256)
    print(flush=True)
    sweep(out, steps, lambda chunk: print(*runs_of(chunk), flush=True))


def killed(out, steps, cache, delay, how):
    """The runs that a child had reported when it was killed; None if it got to the end first."""
    command = [sys.executable, __file__, "--steps", str(steps), "--child", out, cache]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as child:
        if not child.stdout.readline():
            sys.exit("The child did not start.")
        time.sleep(delay)
        child.send_signal(how)
        reported = child.stdout.read().split()
    return None if (out / "results.nc").exists() else reported


def main(kills, steps, work):
    sweep(None, 256)
    started = time.perf_counter()
    expected = sweep(work / "undisturbed", steps)
    duration, moments, good, trial = time.perf_counter() - started, random.Random(0), 0, 0
    for kill in range(kills):
        how, reported = (signal.SIGKILL, signal.SIGINT)[kill % 2], None
        while reported is None:
            trial, delay = trial + 1, moments.uniform(0, duration)
            reported = killed(work / str(trial), steps, work / "cache", delay, how)
            duration *= 0.8 if reported is None else 1
        made = []
        results = sweep(work / str(trial), steps, lambda chunk, made=made: made.extend(runs_of(chunk)))
        same = all(results[name].values.tobytes() == expected[name].values.tobytes() for name in expected)
        redone = len(set(made) & set(reported))
        good += same and not redone
        print(f"{how.name:7} at {delay:.2f} s: {len(made):2} runs left, {redone} redone, identical: {same}")
    print(f"{good} of {kills} killed sweeps ended as the undisturbed one did, with no finished run redone.")
    return good == kills


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if arguments.child:
        jax.config.update("jax_compilation_cache_dir", arguments.child[1])
        be_killed(arguments.child[0], arguments.steps)
    else:
        with tempfile.TemporaryDirectory() as folder:
            jax.config.update("jax_compilation_cache_dir", f"{folder}/cache")
            sys.exit(0 if main(arguments.kills, arguments.steps, Path(folder)) else 1)
