"""`compare`: the bias, variance, mean squared error and cost of several estimators at one policy."""

import contextlib
import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax._util.configured import configure
from pg_jax._xla.tracing import same_code
from pg_jax.collect.assembly import TIME_LIMITS
from pg_jax.collect.collectors import Episodes, collector_for
from pg_jax.estimators import labelled, reward_to_go
from pg_jax.estimators.application import require_fit
from pg_jax.objectives.reading import read_objective, require_batches_for, usual_group
from pg_jax.verification.methods.bounds import norm
from pg_jax.verification.methods.choice import measure
from pg_jax.verification.methods.compiled import CompiledEstimator
from pg_jax.verification.methods.eager import runner_for
from pg_jax.verification.methods.evidence import Evidence
from pg_jax.verification.methods.job import Job, Options
from pg_jax.verification.methods.recursion import multiple_of_reward_to_go, recurse
from pg_jax.verification.methods.refusals import own_errors
from pg_jax.verification.methods.sampling import chunk_of
from pg_jax.verification.problems.reading import critics_meant, read_critic, read_subject
from pg_jax.verification.problems.world import Use, World
from pg_jax.verification.reporting.estimator_table import Comparison, Row
from pg_jax.verification.staleness import falling_behind, read_behind

_SAMPLED_ROWS = 2**20


@same_code()
def compare(
    estimators: Any,
    env: Any = None,
    policy: Any = None,
    params: Any = None,
    *,
    gamma: float = 0.99,
    batch_size: int | None = None,
    critic: Any = None,
    time_limit: str = "terminal",
    discount_steps: bool = True,
    method: str | None = None,
    episodes: int | None = None,
    seed: int = 0,
    behaviour: Any = None,
    num_steps: int | None = None,
    group_size: int | None = None,
    objective: Any = None,
    reference: Any = None,
    behind: Any = None,
) -> Comparison:
    """A table with a row for each estimator: exact wherever it can be, and with intervals elsewhere.

    Each row holds scalars: bias, variance, mean squared error and time.

    Args:
        estimators: A list of functions and built-ins' names, or a dictionary of them by label.
        env: A `TabularMDP`, an `LQG`, or a gymnax name or environment. By default "Catch-bsuite".
        batch_size: Columns in a batch. By default 8, or one group.
        critic: One critic, in any form that `verify` takes. By default "exact", or where there is none,
            "fitted": a small regression on separate episodes.
        episodes: How many to sample, the same ones for all estimators. By default a million rows' worth.

    The other arguments are those of `verify`.
    """
    by_label = labelled(estimators)
    group_size, wanted = checks.optional_count("group_size", group_size), read_objective(objective)
    if batch_size is None and num_steps is None:
        group_size = group_size or usual_group(wanted)
    batch_size = checks.optional_count("batch_size", batch_size) or group_size or 8
    time_limit = checks.choice("time_limit", time_limit, TIME_LIMITS)
    options = Options.read(None, 0.05, method, episodes, seed)
    options = dataclasses.replace(options, rows=_SAMPLED_ROWS, stop_early=False)
    name, own_critic = (None, None) if critic is None else read_critic(critic)
    if name == "any":
        raise InputError(
            "compare needs one critic: 'exact', 'zero', 'wrong', a table, a function or a network."
        )
    rows = checks.optional_count("num_steps", num_steps)
    collector = collector_for(batch_size, rows, group_size)
    require_batches_for(wanted, collector, time_limit)
    for estimator in by_label.values():
        require_fit(estimator, collector)
    subject = read_subject("Catch-bsuite" if env is None else env, policy, params).with_reference(reference)
    kls = read_behind(behind, list(by_label.values()), subject.has_table(own_critic))
    world = subject.world(
        gamma=checks.number("gamma", gamma, 0, 1),
        collector=collector,
        warmup=rows or 0,
        use=Use(checks.flag("discount_steps", discount_steps), objective=wanted),
        behaviour=subject.read_params("behaviour", behaviour),
        own_critic=own_critic,
    )
    (critic,) = critics_meant(name or ("exact" if "exact" in world.critics else "fitted"), world)
    jobs = [Job(runner_for(each), critic, time_limit) for each in by_label.values()]

    members = chunk_of(world, options)
    arguments = world, world.batch(world.draw(options.seed_for(), members.size), critic, time_limit), members
    with own_errors():
        # Compile side by side, and so also refuse a faulty estimator before any long work.
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda job: job.compiled(*arguments, count=1), jobs))
        found = measure(world, jobs, options)
        stale = falling_behind(world, jobs, kls, options)
    table = [
        _row(name, *_with_known_mean(evidence, world, job, options), job.compiled.seconds(*arguments))
        for name, job, evidence in zip(by_label, jobs, found)
    ]
    table = [dataclasses.replace(row, behind=each) for row, each in zip(table, stale)]
    targets = world.targets(critic, time_limit)
    return Comparison(
        env=world.name,
        gamma=world.gamma,
        batch_size=batch_size,
        critic=critic,
        time_limit=time_limit,
        gradient_norm=norm(targets[0]) if targets else None,
        rows=tuple(table),
        num_steps=rows,
        ratio_range=world.ratio_range if world.off_policy else None,
        group_size=group_size,
        objective="return" if wanted is None else wanted.name,
    )


def _with_known_mean(found: Evidence, world: World, job: Job, options: Options) -> tuple[Evidence, str]:
    """A sampled variance with an exact mean, where a formula gives that; and the method of the mean."""
    multiple = multiple_of_reward_to_go(job.compiled.estimator, world)
    if found.method == "sampling" and multiple is not None:
        plain = job._replace(compiled=CompiledEstimator(configure(reward_to_go)))
        with contextlib.suppress(InputError):
            # A column's mean is the same whether or not it shares its start.
            alone = dataclasses.replace(world, collector=Episodes(1)) if world.group_size else world
            mean = multiple * recurse(alone, plain, options).mean
            return dataclasses.replace(found, mean=mean, radius=0.0), "formula"
    return found, found.method


def _row(name: str, found: Evidence, bias_method: str, seconds: float) -> Row:
    spread, rest = found.variance_interval, (seconds, found.batches, bias_method)
    if found.gradient_radius is not None:
        return Row(name, found.method, None, None, found.variance, spread, None, None, *rest)
    if not found.is_finite:
        return Row(name, found.method, math.inf, None, math.inf, None, math.inf, None, *rest)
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
        bias_method=bias_method,
    )
