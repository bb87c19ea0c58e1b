"""Exact moments at any horizon, for the built-in estimators that `exact.moments` covers.

A function is known by its identity and its settings alone. A copy, a wrapper or a namesake is not known.
"""

from typing import Any

import numpy as np

from pg_jax import estimators
from pg_jax._util.checks import InputError
from pg_jax._util.configured import Configured
from pg_jax._util.trees import flatten
from pg_jax.exact.segments import at_times
from pg_jax.exact.variance import moments
from pg_jax.verification.methods.evidence import Evidence, evidence_in
from pg_jax.verification.methods.job import Job, Options
from pg_jax.verification.problems.tabular import TableWorld
from pg_jax.verification.problems.world import World


def recurse(world: World, job: Job, options: Options) -> Evidence:
    """The evidence for `job`, or an `InputError` that says why there is no recursion for it."""
    estimator = job.compiled.estimator
    form = _form(estimator)
    if form is None or not isinstance(world, TableWorld) or not _is_plain(world):
        raise InputError(
            f"There is no recursion for {estimator.name} here. It needs a TabularMDP, whole on-policy "
            "independent episodes and a built-in estimator of the reward-to-go, baseline, TD or GAE kind."
        )
    horizon, table = world.mdp.horizon, world.outputs(job.critic, job.time_limit)["value"]
    values = table[0].copy() if horizon is None else at_times(table, np.arange(horizon + 1))
    if "lam" not in form:
        # It subtracts no baseline, and reads the critic only to complete a return at the time limit.
        values[: None if horizon is None else -1] = 0
    settings = {"time_limit": job.time_limit, "discount_steps": world.use.discount_steps, **form}
    mean, variance = moments(
        world.mdp, world.at_states.function, world.params, gamma=world.gamma, values=values, **settings
    )
    return evidence_in(world, job, options, "recursion", flatten(mean), variance / world.batch_size)


def _is_plain(world: TableWorld) -> bool:
    if world.off_policy or world.collector.resets or world.cuts_episodes or world.use.entropy_bonus:
        return False
    return (world.group_size or 1) == 1 or np.count_nonzero(world.mdp.initial) == 1


def multiple_of_reward_to_go(estimator: Configured, world: World) -> float | None:
    """The estimator's mean over that of `reward_to_go`, for built-ins that compare a batch's episodes."""
    if estimator.settings.get("outcome") and not world.use.discount_steps:
        return None
    if estimator.function is estimators.leave_one_out or estimator.function is estimators.optimal_baseline:
        return 1.0
    if estimator.function is estimators.batch_mean:
        return 1 - 1 / (world.group_size or world.batch_size)
    return 1.0 if world.group_size and _form(estimator) == {} else None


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
