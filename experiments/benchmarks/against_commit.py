"""The time of verdicts and of training, here and at another commit, in turns: against_commit.py COMMIT

Each turn is a new process, so that its first verdict pays for importing and compiling.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import ratios, seconds, spread, table

ROOT, TURNS = Path(__file__).parents[2], 3


def measure():
    start = time.perf_counter()
    import pg_jax as pg

    def sound():
        return lambda batch: batch.step_weight * (pg.returns(batch) - batch.value)

    def biased(batch):
        return batch.step_weight * pg.backward_sum(batch.td_error, 0.9 * batch.discount * batch.continues)

    first = sound()
    pg.verify(first)
    times = {"`verify`, cold": time.perf_counter() - start}
    times["`verify`, a new function"] = seconds(lambda: pg.verify(sound()))
    times["`verify`, a new biased one"] = seconds(lambda: pg.verify(biased))

    def sweep(algorithm, steps):
        return lambda: pg.sweep(algorithm, "CartPole-v1", steps=steps, seeds=8)

    again = {
        "`verify`, the same function again": lambda: pg.verify(first),
        "`verify`, a built-in again": lambda: pg.verify("gae"),
        "REINFORCE, 8 seeds of 200k steps": sweep(pg.reinforce(), 2e5),
        "A2C, 8 seeds of 400k steps": sweep(pg.a2c(), 4e5),
        "PPO, 8 seeds of 200k steps": sweep(pg.ppo(), 2e5),
    }
    for name, call in again.items():
        call()
        times[name] = min(seconds(call) for _ in range(2))
    return times


def turn(root):
    command, env = [sys.executable, __file__], os.environ | {"PYTHONPATH": str(root)}
    return json.loads(subprocess.check_output(command, env=env))


if len(sys.argv) == 1:
    print(json.dumps(measure()))
else:
    with tempfile.TemporaryDirectory() as other:
        archive = subprocess.check_output(["git", "archive", sys.argv[1], "pg_jax"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", other], input=archive, check=True)
        turns = [(turn(ROOT), turn(other)) for _ in range(TURNS)]
    columns = {name: [[pair[side][name] for pair in turns] for side in (0, 1)] for name in turns[0][0]}
    rows = (
        [name, *map(spread, (ours, theirs, ratios(ours, theirs)))] for name, (ours, theirs) in columns.items()
    )
    table(["Seconds", "Here", sys.argv[1], "Ratio"], rows)
