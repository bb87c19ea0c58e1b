"""The time of a verdict in groups and of one on a NumPy loop, beside the default verdict, in turns.

Each is in a new process: the first call imports and compiles, and the second is on a new function.
"""

import json
import subprocess
import sys
import time

from timing import ratios, seconds, spread, table

TURNS = 3


def loop(batch):
    import numpy as np

    weights = np.zeros(batch.reward.shape)
    for column in range(weights.shape[1]):
        to_go = 0.0
        for row in reversed(range(len(weights))):
            later = to_go if batch.continues[row, column] else batch.next_value[row, column]
            to_go = batch.reward[row, column] + batch.discount[row, column] * later
            weights[row, column] = batch.step_weight[row, column] * (to_go - batch.value[row, column])
    return weights


def default(pg):
    return pg.verify(lambda batch: batch.step_weight * (pg.returns(batch) - batch.value))


def grpo(pg):
    return pg.verify(lambda batch: pg.estimators.group_normalized(batch, outcome=True), group_size=16)


def numpy_loop(pg):
    return pg.verify(pg.from_numpy(loop))


KINDS = {"default": default, "GRPO in groups of 16": grpo, "a NumPy loop over rows and columns": numpy_loop}

if len(sys.argv) > 1:
    start = time.perf_counter()
    import pg_jax

    verdict = KINDS[sys.argv[1]]
    assert {case.method for case in verdict(pg_jax).cases} == {"enumeration"}
    cold = time.perf_counter() - start
    print(json.dumps([cold, None if verdict is numpy_loop else seconds(lambda: verdict(pg_jax))]))
else:
    turns = [
        {name: json.loads(subprocess.check_output([sys.executable, __file__, name])) for name in KINDS}
        for _ in range(TURNS)
    ]

    def cells(name, call):
        own, usual = ([turn[each][call] for turn in turns] for each in (name, "default"))
        return ["", ""] if None in own else [spread(own), spread(ratios(own, usual))]

    table(
        ["Seconds", "Cold", "Ratio", "A new function", "Ratio"],
        ([name, *cells(name, 0), *cells(name, 1)] for name in KINDS),
    )
