"""PPO in `pg.sweep` against Rejax, on the same work, in turns. Needs the extra `peers`.

Both get the same environment, separate 64-64 tanh actor and critic, batch shapes, real steps and float32.
`pg.sweep` runs with its defaults, so it also logs 50 points and bootstraps at time limits; Rejax runs as its
README has it, `jit(vmap(train))`, with evaluation off. On a GPU the sweeps are made large enough to fill it.

    python experiments/benchmarks/against_rejax.py            # every workload
    python experiments/benchmarks/against_rejax.py A E --repeats 9
"""

import argparse
import json
import math
import os
import resource
import statistics
import subprocess
import sys
from typing import NamedTuple

# The first runs are timed in child processes, which need room on the same GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.wrappers import LegacyStepAPIWrapper
from timing import in_turns, on_every_core, ratios, seconds, spread, table

WIDTH = 64


class Workload(NamedTuple):
    env: str
    seeds: int
    num_envs: int
    num_steps: int
    epochs: int
    minibatches: int
    updates: int
    gpu_seeds: int

    @property
    def steps(self):
        return self.updates * self.num_envs * self.num_steps


# The code was profiled and tuned on A to K. L to N are held out: do not tune on them.
WORKLOADS = {
    "A": Workload("CartPole-v1", 32, 4, 128, 4, 4, 64, 2048),
    "B": Workload("CartPole-v1", 32, 16, 32, 1, 1, 200, 2048),
    "C": Workload("CartPole-v1", 16, 64, 64, 4, 4, 16, 512),
    "D": Workload("Breakout-MinAtar", 8, 64, 128, 4, 8, 6, 256),
    "E": Workload("CartPole-v1", 1, 4, 128, 4, 4, 1000, 1),
    "F": Workload("Pendulum-v1", 24, 16, 64, 5, 4, 32, 1024),
    "G": Workload("Acrobot-v1", 20, 12, 75, 3, 5, 60, 1024),
    "H": Workload("SpaceInvaders-MinAtar", 6, 32, 64, 2, 4, 24, 256),
    "I": Workload("Reacher-misc", 12, 8, 256, 6, 8, 24, 1024),
    "J": Workload("MountainCar-v0", 30, 10, 100, 4, 5, 32, 2048),
    "K": Workload("Asterix-MinAtar", 4, 48, 32, 3, 4, 32, 256),
    "L": Workload("PointRobot-misc", 16, 32, 32, 4, 4, 48, 1024),
    "M": Workload("Acrobot-v1", 14, 6, 150, 4, 3, 64, 1024),
    "N": Workload("Freeway-MinAtar", 4, 16, 128, 4, 4, 16, 256),
}


class ForRejax(LegacyStepAPIWrapper):
    def __deepcopy__(self, memo):
        return self  # Rejax copies its configuration, and a gymnax wrapper would recurse without end


def ours(work):
    import pg_jax as pg

    shapes = {name: getattr(work, name) for name in ("num_envs", "num_steps", "epochs", "minibatches")}
    algorithm = pg.ppo(learning_rate=3e-4, entropy_bonus=0.01, hidden=(WIDTH, WIDTH), **shapes)

    def run():
        results = pg.sweep(algorithm, work.env, steps=work.steps, seeds=work.seeds, progress=False)
        return int(results.steps_taken.isel(step=-1).sum())

    return run


def rejax(work, by_hand=False):
    env, params = gymnax.make(work.env)
    return vmapped(work, *rejax_ppo(work, ForRejax(env), params), by_hand)


def rejax_ppo(work, env, params):
    """Training for each of many keys, and what reads the steps taken from its result."""
    from rejax import PPO

    algorithm = PPO.create(
        env=env,
        env_params=params,
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (WIDTH, WIDTH)},
        num_envs=work.num_envs,
        num_steps=work.num_steps,
        num_epochs=work.epochs,
        num_minibatches=work.minibatches,
        learning_rate=3e-4,
        ent_coef=0.01,
        max_grad_norm=0.5,
        total_timesteps=work.steps,
        eval_freq=work.steps,
        skip_initial_evaluation=True,
    ).replace(eval_callback=lambda *_: ())
    return jax.jit(jax.vmap(algorithm.train)), lambda result: result[0].global_step


def vmapped(work, train, steps_of, by_hand=False):
    keys = jax.random.split(jax.random.PRNGKey(0), work.seeds)

    def run():
        results = on_every_core(train, keys) if by_hand else [jax.block_until_ready(train(keys))]
        return sum(sum(steps_of(result).tolist()) for result in results)

    return run


def flops_per_step(work):
    """Of the matrix products alone: acting, the critic's pass, and each epoch's passes forward and back."""
    env, params = gymnax.make(work.env)
    first = 2 * math.prod(env.observation_space(params).shape) * WIDTH
    later = 2 * (2 * WIDTH * WIDTH + WIDTH * (env.num_actions + 1))
    return (2 * first + later) + work.epochs * (4 * first + 3 * later)


def matrix_rate():
    size = 2048 if jax.default_backend() == "cpu" else 8192
    x, square = jnp.ones((size, size)), jax.jit(lambda x: x @ x)
    return 2 * size**3 / min(seconds(lambda: square(x).block_until_ready()) for _ in range(10))


def first_run(contender, work):
    """In this new process: what a first call takes beyond a second, and the peak memory in GB."""
    run = {"ours": ours, "rejax": rejax}[contender](work._replace(updates=2))
    cold, warm = seconds(run), seconds(run)
    on_device = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return cold - warm, (on_device or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024) / 1e9


def first_runs(name, repeats):
    command = [sys.executable, __file__, name, "--first-run"]
    turns = [
        [json.loads(subprocess.check_output([*command, who])) for who in ("ours", "rejax")]
        for _ in range(repeats)
    ]
    compiles, memories = np.transpose(turns)
    return [name, *(spread(x, digits=1) for x in compiles), *(f"{max(x):.2f}" for x in memories)]


def race(name, work, repeats, peak, leads):
    contenders = {"ours": ours(work), "rejax": rejax(work)}
    if jax.default_backend() == "cpu" and work.seeds > 1:
        contenders["by hand"] = rejax(work, by_hand=True)
    rates = in_turns(contenders, repeats)
    lead = ratios(rates["ours"], rates["rejax"])
    leads[name] = statistics.median(lead)
    shape = f"{work.seeds}; {work.num_envs} x {work.num_steps}; {work.epochs} x {work.minibatches}"
    by_hand = (
        f"{statistics.median(ratios(rates['ours'], rates['by hand'])):.2f}" if "by hand" in rates else ""
    )
    share = f"{statistics.median(rates['ours']) * flops_per_step(work) / peak:.0%}"
    speeds = [spread(rates[who], 1e3, 0) for who in ("ours", "rejax")]
    return [f"{name}. {work.env}", shape, *speeds, spread(lead), by_hand, share]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["first-runs", "speeds"])
    parser.add_argument("--first-run", help=argparse.SUPPRESS)
    options = parser.parse_args()
    works = {name: WORKLOADS[name] for name in options.workloads}
    if jax.default_backend() != "cpu":
        works = {name: work._replace(seeds=work.gpu_seeds) for name, work in works.items()}
    if options.first_run:
        print(json.dumps(first_run(options.first_run, *works.values())))
        return

    if options.only != "speeds":
        header = ["Workload", "Compile, s: pg_jax", "Rejax", "Peak memory, GB: pg_jax", "Rejax"]
        table(header, (first_runs(name, options.repeats) for name in works))
    if options.only != "first-runs":
        peak, leads = matrix_rate(), {}
        print(f"\njax {jax.__version__} on {jax.devices()[0].device_kind}: {peak / 1e9:.0f} GFLOP/s\n")
        header = ["Workload", "Seeds; envs x steps; epochs x minibatches", "pg_jax, k steps/s", "Rejax"]
        header += ["Ratio", "Over Rejax on every core", "Share of matrix rate"]
        table(header, (race(name, work, options.repeats, peak, leads) for name, work in works.items()))
        for group in ("ABCD", "FGHIJK", "LMN"):
            if set(group) <= leads.keys():
                print(f"Geometric mean of {group}: {statistics.geometric_mean(leads[x] for x in group):.2f}")


if __name__ == "__main__":
    main()
