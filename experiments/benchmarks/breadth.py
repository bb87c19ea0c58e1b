"""Every feature, timed cold and warm at a small size and at ten times that, to find the slow corners.

Python rows run in this process: "cold" is the first call, which compiles, and "warm" the second. Command-line
rows are new processes with an empty and then a filled compilation cache.

    python experiments/benchmarks/breadth.py [algorithms estimators exact checking results commands]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from timing import seconds, table

import pg_jax as pg
from pg_jax.algorithms.recipes import RECIPES

SCRATCH = tempfile.TemporaryDirectory()
MINE = "def mine(batch):\n    return batch.step_weight * (pg.returns(batch) - batch.value / 2)\n"


def new_folder():
    return Path(tempfile.mkdtemp(dir=SCRATCH.name))


def row(name, make):
    """`make(scale)` prepares a job and returns it."""
    return [name, *(f"{seconds(job):.2f}" for job in map(make, (1, 10)) for _ in ("cold", "warm"))]


def one_size(name, job):
    return [name, f"{seconds(job):.2f}", f"{seconds(job):.2f}", "", ""]


def sweeps(algorithm, **options):
    return lambda scale: lambda: pg.sweep(algorithm, "CartPole-v1", steps=2e4 * scale, seeds=4, **options)


def algorithms():
    yield from (row(f"`{name}`, 4 seeds of 20k steps", sweeps(recipe())) for name, recipe in RECIPES.items())
    yield row(
        "`train` with PPO, 20k steps", lambda n: lambda: pg.train(pg.ppo(), "CartPole-v1", steps=2e4 * n)
    )
    yield row("PPO with 16 evaluation episodes", sweeps(pg.ppo(), eval_episodes=16))
    yield row(
        "REINFORCE with 2 probes at 5 points",
        sweeps(pg.reinforce(), probes=pg.Probe(["baseline", "gae"]), log_points=5),
    )


def estimators():
    yield from (
        row(f"REINFORCE with `{name}`", sweeps(pg.reinforce(name))) for name in pg.estimators.CATALOGUE
    )


def exact():
    def problem(scale):
        mdp = pg.exact.random_mdp(num_states=100 * scale, num_outcomes=4, num_features=8, horizon=50)
        policy = pg.SoftmaxPolicy(3, hidden=(16,))
        return mdp, policy, policy.init(jax.random.key(0), np.zeros(8))

    def routine(name):
        def make(scale):
            at = problem(scale)[: 1 if name == "optimal_values" else 3]
            options = {"learning_rate": 0.1, "updates": 20} if name == "ascend" else {}
            return lambda: getattr(pg.exact, name)(*at, gamma=0.95, **options)

        return make

    names = "objective gradient values q_values occupancy optimal_values hessian fisher natural_gradient"
    for name in f"{names} moments variance_parts optimal_baseline ascend".split():
        yield row(f"`exact.{name}`, 100 states", routine(name))

    def catch(scale):
        import gymnax

        env = gymnax.make("Catch-bsuite", rows=10 * scale)
        return lambda: pg.tabulate(env)

    yield row("`tabulate` Catch, 10 rows", catch)


def checking():
    scope = {"pg": pg}
    exec(MINE, scope)
    mine, lake = scope["mine"], pg.tabulate("FrozenLake-misc")
    yield one_size("`verify`, the battery", lambda: pg.verify(mine))
    yield one_size("The same, of a randomised estimator", lambda: pg.verify("geometric_horizon"))
    yield row(
        "`verify` by recursion, 100 steps", lambda n: lambda: pg.verify("gae", lake.replace(horizon=100 * n))
    )
    sampled = {"method": "sampling", "critic": "exact", "tolerance": 1e-3}
    yield row(
        "`verify` by sampling, 20k episodes",
        lambda n: lambda: pg.verify(mine, lake, episodes=2e4 * n, **sampled),
    )
    for env in ("FrozenLake-misc", "CartPole-v1"):
        rivals = ["reward_to_go", "leave_one_out", mine]
        yield row(
            f"`compare` 3 on {env}, 2k episodes",
            lambda n, e=env, r=rivals: lambda: pg.compare(r, e, episodes=2e3 * n),
        )


def stored_sweep(scale):
    out = new_folder()
    grid = {"learning_rate": [1e-3, 3e-3, 1e-2, 3e-2]}
    pg.sweep(pg.a2c(hidden=()), "CartPole-v1", steps=12_800, seeds=64 * scale, grid=grid, out=out)
    return out


def results():
    folders = {scale: stored_sweep(scale) for scale in (1, 10)}
    yield row("`load`, 256 runs", lambda n: lambda: pg.load(folders[n]))
    yield row("`stats.iqm` of their curves", lambda n: lambda: pg.stats.iqm(folders[n]))
    yield row("`to_csv`", lambda n: lambda: pg.to_csv(pg.load(folders[n]), new_folder() / "runs.csv"))
    yield row("`report`", lambda n: lambda: pg.report(folders[n]))


def commands():
    file = new_folder() / "mine.py"
    file.write_text(f"import pg_jax as pg\n{MINE}")

    def command(words):
        def make(scale):
            env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(new_folder())}
            line = [sys.executable, "-m", "pg_jax", *words(scale).split()]
            return lambda: subprocess.run(line, env=env, cwd=new_folder(), check=True, capture_output=True)

        return make

    for words in ("--help", f"verify {file}:mine", "compare"):
        yield one_size(f"`pg-jax {words.split()[0]}`", command(lambda _, words=words: words)(1))
    yield row(
        "`pg-jax train ppo`, 20k steps", command(lambda n: f"train ppo CartPole-v1 --steps {20_000 * n}")
    )
    yield row(
        "`pg-jax sweep ppo`, 4 such seeds",
        command(lambda n: f"sweep ppo CartPole-v1 --seeds {4 * n} --steps 2e4"),
    )
    yield row("`pg-jax report`, 256 runs", command(lambda n: f"report {stored_sweep(n)}"))


PARTS = [algorithms, estimators, exact, checking, results, commands]
chosen = [part for part in PARTS if part.__name__ in sys.argv[1:]] or PARTS
table(["Seconds", "Cold", "Warm", "10x: cold", "10x: warm"], (line for part in chosen for line in part()))
