"""`compare`: the bias, variance, mean squared error and cost of several estimators at one policy."""

import contextlib
import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax._util.configured import configure
from pg_jax.collect.assembly import TIME_LIMITS
from pg_jax.estimators import labelled, reward_to_go
from pg_jax.verification.methods.bounds import norm
from pg_jax.verification.methods.choice import measure
from pg_jax.verification.methods.compiled import CompiledEstimator, own_errors
from pg_jax.verification.methods.job import Job, Options
from pg_jax.verification.methods.recursion import multiple_of_reward_to_go, recurse
from pg_jax.verification.methods.sampling import chunk_size
from pg_jax.verification.problems.problem import World
from pg_jax.verification.problems.reading import critics_meant, read_critic, world_of
from pg_jax.verification.reporting.case import Evidence
from pg_jax.verification.reporting.estimator_table import Comparison, Row

_SAMPLED_ROWS = 2**20


def compare(
    estimators: Any,
    env: Any = None,
    policy: Any = None,
    params: Any = None,
    *,
    gamma: float = 0.99,
    batch_size: int = 8,
    critic: Any = None,
    time_limit: str = "terminal",
    discount_steps: bool = True,
    method: str | None = None,
    episodes: int | None = None,
    seed: int = 0,
) -> Comparison:
    """A table with a row for each estimator: exact wherever it can be, and with intervals elsewhere.

    Each row holds scalars: bias, variance, mean squared error and time.

    Args:
        estimators: A list of functions and built-ins' names, or a dictionary of them by label.
        env: A `TabularMDP`, an `LQG`, or a gymnax name or environment. By default "Catch-bsuite".
        critic: One critic, in any form that `verify` takes. By default "exact", or where there is none,
            "fitted": a small regression on separate episodes.
        episodes: How many to sample, the same ones for all estimators. By default a million rows' worth.

    The other arguments are those of `verify`.
    """
    by_label = labelled(estimators)
    batch_size = checks.count("batch_size", batch_size)
    time_limit = checks.choice("time_limit", time_limit, TIME_LIMITS)
    options = Options.read(None, 0.05, method, episodes, seed)
    options = dataclasses.replace(options, rows=_SAMPLED_ROWS, stop_early=False)
    name, own_critic = (None, None) if critic is None else read_critic(critic)
    if name == "any":
        raise InputError(
            "compare needs one critic: 'exact', 'zero', 'wrong', a table, a function or a network."
        )
    world = world_of(
        "Catch-bsuite" if env is None else env,
        policy,
        params,
        gamma=checks.number("gamma", gamma, 0, 1),
        discount_steps=checks.flag("discount_steps", discount_steps),
        own_critic=own_critic,
    )
    (critic,) = critics_meant(name or ("exact" if "exact" in world.critics else "fitted"), world)
    jobs = [
        Job(CompiledEstimator(each, world.function, world.discount_steps), critic, time_limit)
        for each in by_label.values()
    ]

    drawn = world.draw(options.seed_for(), chunk_size(world, batch_size, options), batch_size)
    arguments = world.episodes(drawn, critic, time_limit), world.params, world.gamma
    with own_errors():
        # Compile side by side, and so also refuse a faulty estimator before any long work.
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda job: job.program(*arguments), jobs))
        found = measure(world, batch_size, jobs, options)
    rows = [
        _row(name, _with_known_mean(evidence, world, batch_size, job), job.program.seconds(*arguments))
        for name, job, evidence in zip(by_label, jobs, found)
    ]
    gradient = world.gradient(critic, time_limit)
    length = None if gradient is None else norm(gradient)
    return Comparison(world.name, world.gamma, batch_size, critic, time_limit, length, tuple(rows))


def _with_known_mean(found: Evidence, world: World, batch_size: int, job: Job) -> Evidence:
    """A sampled variance with an exact mean, where that is a known multiple of `reward_to_go`'s."""
    multiple = multiple_of_reward_to_go(job.program.estimator, batch_size)
    if found.method == "sampling" and multiple is not None:
        plain = job._replace(
            program=CompiledEstimator(configure(reward_to_go), world.function, world.discount_steps)
        )
        with contextlib.suppress(InputError):
            return dataclasses.replace(
                found, mean=multiple * recurse(world, batch_size, plain).mean, radius=0.0
            )
    return found


def _row(name: str, found: Evidence, seconds: float) -> Row:
    spread = found.variance_interval
    if found.gradient_radius is not None:
        return Row(name, found.method, None, None, found.variance, spread, None, None, seconds, found.batches)
    if not found.is_finite:
        return Row(name, found.method, math.inf, None, math.inf, None, math.inf, None, seconds, found.batches)
    low, high = max(found.bias - found.radius, 0), found.bias + found.radius
    return Row(
        estimator=name,
        method=found.method,
        relative_bias=found.bias / found.unit,
        bias_interval=(low / found.unit, high / found.unit) if found.radius else None,
        variance=found.variance,
        variance_interval=spread,
        mse=found.variance + found.bias**2,
        mse_interval=spread and (spread[0] + low**2, spread[1] + high**2),
        seconds=seconds,
        batches=found.batches,
    )
