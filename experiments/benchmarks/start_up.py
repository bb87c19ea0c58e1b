"""Seconds from starting a command until it trains, with an empty compilation cache and with a filled one."""

import os
import statistics
import subprocess
import sys
import tempfile

from timing import seconds, table

REPEATS = 3
# The real command line, which ends where its first run would begin.
CHILD = """
import os
from pg_jax import cli
from pg_jax.runs.driver import Flight

Flight.run = lambda *_, **__: os._exit(99)
cli.main()
"""


def until_training(command, cache):
    with tempfile.TemporaryDirectory() as folder:

        def run():
            env = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
            assert (
                subprocess.run([sys.executable, "-c", CHILD, *command], env=env, cwd=folder).returncode == 99
            )

        return seconds(run)


def row(command):
    turns = []
    for _ in range(REPEATS):
        with tempfile.TemporaryDirectory() as cache:
            turns.append([until_training(command.split(), cache) for _ in ("empty", "filled")])
    return [f"`pg-jax {command}`", *(f"{statistics.median(times):.1f}" for times in zip(*turns))]


header = ["Seconds until training starts", "Empty cache", "Filled cache"]
table(header, map(row, ["train ppo CartPole-v1", "sweep ppo CartPole-v1"]))
