"""Kills a sweep of one long chunk at random moments, with SIGKILL and Ctrl-C in turn, and resumes it.

python experiments/kill_and_resume.py

It compares every bit with an undisturbed sweep, and reports how much training each kill lost.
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


def sweep(out, steps, period):
    """With one logging point, so that every checkpoint falls inside an interval."""
    options = {"seeds": 8, "chunk_size": 8, "log_points": 1, "checkpoint_seconds": period}
    return pg.sweep(pg.a2c(hidden=(8,)), "CartPole-v1", steps=steps, out=out, **options)


def be_killed(out, steps, period):
    """Compiles first, so that the kill lands between making the folder and writing results.nc."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sweep(None, 256, period)
    print(flush=True)
    try:
        sweep(out, steps, period)
    finally:
        print(flush=True)


def killed(out, steps, period, cache, delay, how):
    """The seconds of training that were lost, and those that the sweep took to stop."""
    command = [sys.executable, __file__, f"--steps={steps}", f"--period={period}", "--child", out, cache]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as child:
        if not child.stdout.readline():
            sys.exit("The child did not start.")
        started = time.time()
        time.sleep(delay)
        sent = time.time()
        child.send_signal(how)
        child.stdout.readline()
        stopped = time.time()
    saved = max([started, *(path.stat().st_mtime for path in out.glob("*/[0-9]*.npz"))])
    return max(sent - saved, 0), stopped - sent


def main(kills, steps, period, work):
    sweep(None, 256, period)
    started = time.perf_counter()
    expected = sweep(work / "undisturbed", steps, period)
    duration, moments, trial, found = time.perf_counter() - started, random.Random(0), 0, []
    while len(found) < kills:
        trial, how = trial + 1, (signal.SIGKILL, signal.SIGINT)[len(found) % 2]
        out, delay = work / str(trial), moments.uniform(0, duration)
        lost, waited = killed(out, steps, period, work / "cache", delay, how)
        if (out / "results.nc").exists():
            duration *= 0.8
            continue
        kept = max((int(path.stem.split("-")[-1]) for path in out.glob("checkpoints/*.npz")), default=0)
        results = sweep(out, steps, period)
        same = all(results[name].values.tobytes() == expected[name].values.tobytes() for name in expected)
        found.append((same, lost, waited))
        print(f"{how.name:7} at {delay:.2f} s: kept {kept:,} updates, lost {lost:.2f} s, identical: {same}")
    same, lost, waited = zip(*found)
    print(f"{sum(same)} of {kills} killed sweeps ended as the undisturbed one did.")
    print(f"The most lost was {max(lost):.2f} s, with checkpoint_seconds={period:g}.")
    print(f"The slowest stopped after {max(waited):.2f} s.")
    return all(same)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--steps", type=int, default=4_000_000)
    parser.add_argument("--period", type=float, default=1.0, help="checkpoint_seconds")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if arguments.child:
        jax.config.update("jax_compilation_cache_dir", arguments.child[1])
        be_killed(arguments.child[0], arguments.steps, arguments.period)
    else:
        with tempfile.TemporaryDirectory() as folder:
            jax.config.update("jax_compilation_cache_dir", f"{folder}/cache")
            sys.exit(0 if main(arguments.kills, arguments.steps, arguments.period, Path(folder)) else 1)
