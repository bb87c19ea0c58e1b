"""Exact moments at any horizon, for the built-in estimators that `exact.moments` covers.

A function is known by its identity and its settings alone. A copy, a wrapper or a namesake is not known.
"""

from typing import Any

import numpy as np

from pg_jax import estimators
from pg_jax._util.checks import InputError
from pg_jax._util.configured import Configured
from pg_jax._util.trees import flatten
from pg_jax.exact.variance import moments
from pg_jax.verification.methods.job import Job
from pg_jax.verification.problems.problem import World
from pg_jax.verification.problems.tabular import TableWorld, at_times
from pg_jax.verification.reporting.case import Evidence


def recurse(world: World, batch_size: int, job: Job) -> Evidence:
    """The evidence for `job`, or an `InputError` that says why there is no recursion for it."""
    estimator = job.program.estimator
    form = _form(estimator)
    if form is None or not isinstance(world, TableWorld) or world.off_policy:
        raise InputError(
            f"There is no recursion for {estimator.name} here. It needs a TabularMDP, on-policy episodes and "
            "a built-in estimator of the reward-to-go, baseline, TD or GAE kind."
        )
    horizon, table = world.mdp.horizon, world.target(job.critic, job.time_limit).outputs["value"]
    values = table[0].copy() if horizon is None else at_times(table, np.arange(horizon + 1))
    if "lam" not in form:
        # It subtracts no baseline, and reads the critic only to complete a return at the time limit.
        values[: None if horizon is None else -1] = 0
    settings = {"time_limit": job.time_limit, "discount_steps": world.discount_steps, **form}
    mean, variance = moments(
        world.mdp, world.function, world.params, gamma=world.gamma, values=values, **settings
    )
    target = job.critic, job.time_limit
    return Evidence(
        "recursion", flatten(mean), world.gradient(*target), variance / batch_size, world.magnitude(*target)
    )


def multiple_of_reward_to_go(estimator: Configured, batch_size: int) -> float | None:
    """The estimator's mean over that of `reward_to_go`, for built-ins that compare a batch's episodes."""
    if estimator.function is estimators.leave_one_out or estimator.function is estimators.optimal_baseline:
        return 1.0
    return 1 - 1 / batch_size if estimator.function is estimators.batch_mean else None


def _form(estimator: Configured) -> dict[str, Any] | None:
    """The keywords of `moments` that make it this estimator."""
    settings = estimator.settings
    unclipped = estimator.function is estimators.vtrace and min(settings["rho_clip"], settings["c_clip"]) >= 1
    forms: list[tuple[Any, dict[str, Any] | None]] = [
        (estimators.reward_to_go, {}),
        (estimators.dice, {}),
        (estimators.importance_sampling, {}),
        (estimators.undiscounted_steps, {"discount_steps": False}),
        (estimators.total_return, {"discount_steps": True, "total_return": True}),
        (estimators.baseline, {"lam": 1.0}),
        (estimators.td, {"lam": 0.0}),
        (estimators.gae, {"lam": settings.get("lam")}),
        (estimators.vtrace, {"lam": settings.get("lam")} if unclipped else None),
    ]
    return next((form for function, form in forms if function is estimator.function), None)
