"""What the benchmarks share: timing in turns, and spreading a peer's seeds over the cores by hand."""

import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def in_turns(contenders, repeats):
    """Steps a second for each contender, a function that returns its steps: one list entry for each turn.

    Timings taken apart differ a lot on a shared machine, so only those of one turn are compared.
    """
    for run in contenders.values():
        run()
    rates = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, run in contenders.items():
            start = time.perf_counter()
            steps = run()
            rates[name].append(steps / (time.perf_counter() - start))
    return rates


def ratios(ours, theirs):
    return [a / b for a, b in zip(ours, theirs)]


def spread(values, unit=1.0, digits=2):
    """The median, with the least and the greatest."""
    low, middle, high = (f(values) / unit for f in (min, statistics.median, max))
    return f"{middle:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def on_every_core(train, keys):
    """The results of `train` on one share of `keys` for each core, all at once."""
    import jax

    shares = [keys[i::CORES] for i in range(min(CORES, len(keys)))]
    with ThreadPoolExecutor(CORES) as pool:
        return list(pool.map(lambda share: jax.block_until_ready(train(share)), shares))


def table(header, rows):
    """Prints a Markdown table, row by row as they come."""
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
