"""Seconds for the battery on a new function: in a cold process, imports included, and in a warm one."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pg_jax as pg

REPEATS = 3
SOURCE = """
import pg_jax as pg

def mine(batch, *, lam=0.9):
    return batch.step_weight * pg.backward_sum(batch.td_error, lam * batch.discount * batch.continues)
"""


def cold(folder):
    (Path(folder) / "mine.py").write_text(SOURCE)
    command = [Path(sys.executable).with_name("pg-jax"), "verify", "mine.py:mine"]
    start = time.perf_counter()
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert "biased" in result.stdout, result.stderr
    return time.perf_counter() - start


def warm():
    namespace = {}
    exec(SOURCE, namespace)
    start = time.perf_counter()
    str(pg.verify(namespace["mine"]))
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(f"pg-jax verify, cold: {statistics.median(cold(folder) for _ in range(REPEATS)):.1f} s")
    pg.verify("reward_to_go")
    print(f"a further function:  {statistics.median(warm() for _ in range(REPEATS)):.1f} s")
