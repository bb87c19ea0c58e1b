"""What each command does: read its text, make one or two calls of the library, and print."""

import contextlib
import itertools
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pg_jax as pg
from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax.cli import process, reading
from pg_jax.cli.arguments import Compare, Report, Sweep, Train, Training, Verify

_VERDICTS = {"unbiased": 0, "biased": 1, "inconclusive": 3}
_MOST_ROWS = 20
# What `pg-jax compare` runs with no arguments. Every episode of Catch ends after 9 of its 1,000 steps.
_FIRST_LOOK = ("reinforce", "Catch-bsuite")
_FIRST_SETTINGS, _FIRST_STEPS = {"num_steps": 9, "hidden": (32,), "learning_rate": 0.01}, 20_000


def run(command: Any) -> int:
    """Carries out a command from `arguments`, and returns the exit status."""
    process.collect_less_often()
    if isinstance(command, Report):
        return _report(command)
    process.keep_compiled_programs()
    actions: dict[type, Callable[[Any], int]] = {
        Compare: _compare,
        Verify: _verify,
        Train: _train,
        Sweep: _sweep,
    }
    return actions[type(command)](command)


def _verify(command: Verify) -> int:
    # Whatever the estimator prints must not end up inside the JSON.
    with contextlib.redirect_stdout(sys.stderr if command.json else sys.stdout):
        settings = {name.removeprefix("estimator."): x for name, x in reading.pairs(command.set).items()}
        estimator = pg.configure(reading.estimator(command.estimator), **settings)
        handled = ("estimator", "env", "set", "json")
        options = {name: value for name, value in vars(command).items() if name not in handled}
        for name in ("critic", "objective", "policy", "params", "reference"):
            options[name] = options[name] and reading.from_file(options[name])
        report = pg.verify(estimator, command.env and reading.environment(command.env), **options)
    print(json.dumps(report.to_dict(), indent=2) if command.json else report)
    return _VERDICTS[report.verdict]


def _compare(command: Compare) -> int:
    from pg_jax.storage import files
    from pg_jax.storage.folder import COMPARISON

    by_label = pg.estimators.labelled(map(reading.estimator, command.estimators))
    if len(by_label) > pg.plots.MOST_LINES:
        raise InputError(f"One figure shows at most {pg.plots.MOST_LINES} estimators. Use pg-jax sweep.")
    own = [f"{name}={text}" for name in ("group_size", "objective") if (text := getattr(command, name))]
    algorithm, env = _set_up(command.algorithm, command.env, [own, *command.set], first_look=True)
    if "estimator" not in algorithm.settings():
        raise InputError(f"{algorithm.name} uses no estimator. Choose a policy gradient, such as reinforce.")
    usual = _FIRST_STEPS if (algorithm.name, env.name) == _FIRST_LOOK else 100_000
    steps, seeds = checks.count("steps", command.steps or usual), reading.seeds(command.seeds)

    names = "gamma", "time_limit", "discount_steps", "group_size", "objective"
    shared = {name: getattr(algorithm, name) for name in names}
    shared["num_steps"] = algorithm.num_steps if algorithm.collector.resets else None
    has_own_critic = algorithm.critic is not None and not isinstance(algorithm.critic.network, str)
    critic = (
        reading.from_file(command.critic) if command.critic else algorithm.critic if has_own_critic else None
    )
    comparison = pg.compare(by_label, env, batch_size=algorithm.num_envs, critic=critic, **shared)
    print(comparison)
    print(
        "That is at a linear policy with random parameters. In training, a critic has to be learned.\n",
        flush=True,
    )

    options: dict[str, Any] = {"steps": steps, "seeds": seeds, "grid": {"estimator": by_label}}
    options |= {"same_code": command.same_code}
    results, out = _into(
        command.out, f"compare-{env.name}", lambda out: pg.sweep(algorithm, env, out=out, **options)
    )
    _print_scores(results)
    with files.replacing(out / COMPARISON) as file:
        file.write(json.dumps(comparison.to_dict(), indent=1).encode())
    with files.replacing(out / "compare.png") as file:
        pg.plots.overview(comparison, results).savefig(file, format="png")
    print(f"\nFigure:  {out / 'compare.png'}\nReport:  {pg.report(out)}\nResults: {out}")
    return 0


def _train(command: Train) -> int:
    algorithm, env, options = _training(command)
    options |= {"seed": command.seed}
    name = f"train-{algorithm.name}-{env.name}"
    run, out = _into(command.out, name, lambda out: pg.train(algorithm, env, out=out, **options))
    scores = [f"{name} {score:.4g}" for name, score in run.final_scores.items()]
    print(f"{algorithm.name} on {env.name} after {run.steps:,} steps: {', '.join(scores)}")
    if run.curves["diverged"]:
        print("The run diverged: its parameters are not finite.")
    print(f"Curves, policy and checkpoints: {out}")
    return 0


def _sweep(command: Sweep) -> int:
    from pg_jax.runs.hosts import together

    leads = process.join_hosts(command)
    with together() as hosts:
        algorithm, env, options = _training(command)
        options |= {"seeds": reading.seeds(command.seeds), "grid": reading.grid(command.grid, env)}
        hosts.gather(None)
    options |= {"save_policies": command.save_policies, "chunk_size": command.chunk_size}
    name = f"sweep-{algorithm.name}-{env.name}"
    results, out = _into(command.out, name, lambda out: pg.sweep(algorithm, env, out=out, **options))
    if leads:
        _print_scores(results)
        print(f"\nResults: {out}")
    return 0


def _report(command: Report) -> int:
    results = pg.load(command.folder)
    page = pg.report(command.folder, command.out, metric=command.metric)
    _print_scores(results, command.metric)
    print(f"\nReport: {page}")
    if command.csv:
        print(f"Curves: {pg.to_csv(results, command.csv)}")
    return 0


def _training(command: Training) -> tuple[Any, Any, dict[str, Any]]:
    own = [[f"estimator={command.estimator}"]] if command.estimator else []
    shared = ("steps", "log_points", "eval_episodes", "checkpoint_seconds", "same_code")
    options = {name: getattr(command, name) for name in shared}
    return *_set_up(command.algorithm, command.env, own + command.set), options | {
        "eval_greedy": not command.eval_sampled
    }


def _set_up(name: str, env_text: str, given: list[list[str]], first_look: bool = False) -> tuple[Any, Any]:
    """The preset and the environment, with the settings of --set."""
    texts = reading.pairs(given)
    of_env = {
        key[4:]: reading.from_file(texts.pop(key)) for key in list(texts) if key.lower().startswith("env.")
    }
    env = pg.make_env(reading.environment(env_text), of_env or None)
    settings = {key: reading.value(key, text, env) for key, text in texts.items()}
    algorithm = pg.preset(name, env)
    if first_look and (algorithm.name, env.name) == _FIRST_LOOK:
        algorithm = algorithm.with_settings(_FIRST_SETTINGS)
    return algorithm.with_settings(settings), env


def _into(out: str | None, name: str, write: Callable[[Path], Any]) -> tuple[Any, Path]:
    """`write` into `out`, or else into the first of runs/name, runs/name-2, ... that holds nothing else."""
    from pg_jax.storage.files import read_path
    from pg_jax.storage.manifest import Occupied

    if out is not None:
        return write(read_path("--out", out)), read_path("--out", out)
    name = re.sub(r"[^\w.-]+", "_", name)
    folders = (Path("runs", name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    while True:
        folder = next(folders)
        with contextlib.suppress(Occupied):
            return write(folder), folder


def _print_scores(results: Any, metric: str | None = None) -> None:
    from pg_jax.analysis.score_table import final_table

    scores = pg.stats.scores(results, metric)
    table, left_out = final_table(scores, _MOST_ROWS)
    heading = f"{results.attrs['algorithm']} on {results.attrs['env']}: {scores.name}"
    taken = results["steps_taken"].isel(step=-1)
    taken = taken.where(results.get("finished", True))
    steps = " to ".join(dict.fromkeys(f"{float(end):,.0f}" for end in (taken.min(), taken.max())))
    print(f"{heading} after {steps} steps, with 95% intervals over seeds\n")
    widths = [max(map(len, column)) for column in zip(*table)]
    print(*("  " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in table), sep="\n")
    if left_out:
        diverged = int(results["diverged"].sum())
        print(f"\n{left_out:,} points with lower means are not shown. In all, {diverged:,} runs diverged.")
