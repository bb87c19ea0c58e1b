"""One process of a sweep: `python -m tests.runs.host OUT [PORT INDEX [die]]`. It prints its runs."""

import json
import os
import signal
import sys

import jax

OPTIONS = {"steps": 200, "seeds": 7, "grid": {"drift": [1, 2, 3]}, "eval_episodes": 1, "save_policies": True}


def algorithms():
    import pg_jax as pg
    from tests.runs import toys

    real = pg.reinforce("reward_to_go", hidden=(), num_envs=2, num_steps=16)
    return {"walk": (toys.walk(), OPTIONS), "real": (real, {"steps": 128, "seeds": 11, "log_points": 2})}


def main(out, port=None, index=None, dies=False):
    if port:
        # Nothing may listen beyond loopback, and the CPU's collectives would.
        jax.config.update("jax_cpu_collectives_implementation", None)
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address, 2, int(index), cluster_detection_method="deactivate", coordinator_bind_address=address
        )
    else:
        jax.config.update("jax_num_cpu_devices", 8)
    import pg_jax as pg
    from tests.runs import toys

    made = toys.Runs()

    def callback(chunk):
        made(chunk)
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)

    if port:
        results = toys.sweep(out=out, callback=callback, **OPTIONS)
        try:
            toys.sweep(out=out, **OPTIONS | {"steps": 100})
        except pg.InputError as error:
            assert "steps was 200" in str(error)
            print(json.dumps({"made": made, "total": float(results["eval_return"].sum())}))
    else:
        for name, (algorithm, options) in algorithms().items():
            pg.sweep(algorithm, toys.ENV, out=f"{out}/{name}", **options)


if __name__ == "__main__":
    main(*sys.argv[1:])
