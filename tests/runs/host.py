"""One process of a sweep: `python -m tests.runs.host OUT [PORT INDEX [die|stop]]`. It prints its runs."""

import collections
import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import jax

OPTIONS = {"steps": 200, "seeds": 7, "grid": {"drift": [1, 2, 3]}, "eval_episodes": 1, "save_policies": True}


def algorithms():
    import pg_jax as pg
    from tests.runs import toys

    real = pg.reinforce("reward_to_go", hidden=(), num_envs=2, num_steps=16)
    return {"walk": (toys.walk(), OPTIONS), "real": (real, {"steps": 128, "seeds": 11, "log_points": 2})}


def join(port, index):
    # Nothing may listen beyond loopback, and the CPU's collectives would.
    jax.config.update("jax_cpu_collectives_implementation", None)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, int(index), cluster_detection_method="deactivate", coordinator_bind_address=address
    )


def hide_new_files():
    """A stand-in for NFS, which goes on denying a file for a while."""
    looks, exists = collections.Counter(), Path.exists

    def exists_late(path, **options):
        looks[path] += 1
        return exists(path, **options) and (path.name != "experiment.json" or looks[path] > 3)

    Path.exists = exists_late


def share(out, dies):
    import pg_jax as pg
    from tests.runs import toys

    made = toys.Runs()

    def callback(chunk):
        made(chunk)
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)

    results = toys.sweep(out=out, callback=callback, **OPTIONS)
    try:
        toys.sweep(out=out, **OPTIONS | {"steps": 100})
    except pg.InputError as error:
        assert "steps was 200" in str(error)
        print(json.dumps({"made": made, "total": float(results["eval_return"].sum())}))


def stop_in_endless_sweeps(out):
    """Host 1 has an error in one, and gets SIGTERM in the next. Each would take hours."""
    from pg_jax.runs.driver import Flight
    from tests.runs import toys

    def fail():
        raise RuntimeError("out of order")

    for name, event in (("error", fail), ("signal", lambda: os.kill(os.getpid(), signal.SIGTERM))):
        save, events = Flight.save, [event] * jax.process_index()

        def save_then_stop(flight, save=save, events=events):
            save(flight)
            if events:
                events.pop()()

        with mock.patch.object(Flight, "save", save_then_stop):
            try:
                toys.sweep(out=f"{out}/{name}", steps=4e10, seeds=4, log_points=1, checkpoint_seconds=0.1)
            except (Exception, SystemExit) as error:
                print(repr(error))


def main(out, port=None, index=None, task=None):
    if port is None:
        jax.config.update("jax_num_cpu_devices", 8)
        import pg_jax as pg

        for name, (algorithm, options) in algorithms().items():
            pg.sweep(algorithm, "CartPole-v1", out=f"{out}/{name}", **options)
        return
    join(port, index)
    if index == "1":
        hide_new_files()
    stop_in_endless_sweeps(out) if task == "stop" else share(out, dies=task == "die")


if __name__ == "__main__":
    main(*sys.argv[1:])
