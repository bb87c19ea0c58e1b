"""`verify`: is this estimator's mean the gradient?"""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax.collect.assembly import TIME_LIMITS
from pg_jax.estimators import as_estimator
from pg_jax.verification.judge import Check
from pg_jax.verification.methods.compiled import Refusal, own_errors
from pg_jax.verification.methods.enumeration import can_list
from pg_jax.verification.methods.job import LEVEL, Options
from pg_jax.verification.problems.battery import ENTRIES, LONG_PAIRS, TINY_REWARDS, Entry, battery_world
from pg_jax.verification.problems.problem import World, is_network
from pg_jax.verification.problems.reading import read_critic, world_of
from pg_jax.verification.recipe import recipe_notes, recipe_settings
from pg_jax.verification.reporting.case import Case
from pg_jax.verification.reporting.report import Report

_DEFAULTS: dict[str, Any] = {"gamma": None, "critic": "any", "time_limit": "terminal", "discount_steps": True}
# Where the caller picks the batch size, the battery keeps the MDPs whose batches have at most so many rows.
_BATTERY_ROWS = 2**20

Outcome = list[Case] | Refusal


def verify(
    estimator: Any,
    mdp: Any = None,
    policy: Any = None,
    params: Any = None,
    *,
    gamma: float | None = None,
    batch_size: int | None = None,
    critic: Any = None,
    time_limit: str | None = None,
    tolerance: float | None = None,
    method: str | None = None,
    off_policy: bool = False,
    discount_steps: bool | None = None,
    episodes: int | None = None,
    level: float = LEVEL,
    seed: int = 0,
    num_steps: int | None = None,
    up_to_scale: bool = False,
    budget: float | None = None,
) -> Report:
    """Compares the estimator's mean with the exact gradient, and says why they differ if they do.

    Args:
        estimator: A function, a built-in's name, or a recipe such as `pg.ppo()`, which also supplies the
            defaults of `gamma`, `critic`, `time_limit` and `discount_steps`.
        mdp: A `TabularMDP`, an `LQG`, or a gymnax name or environment. By default, a battery of awkward MDPs.
        policy: `policy(params, obs)` or a linen module. By default a linear one.
        params: Any pytree. By default seeded random ones, so that the policy is not uniform.
        gamma: By default 0.99, or in the battery several.
        batch_size: Episodes in a batch. By default 2, or 1 if only that can be enumerated, or in the battery
            1, 2 and 3.
        critic: "any" (the default: zero, exact and wrong ones), "exact", "zero" or "wrong"; a table V [S] or
            [H + 1, S], or Q [S, A] or [H + 1, S, A]; a function of one observation; or a `Critic` or linen
            module, which is checked at random parameters.
        time_limit: The target: "terminal" (the default), where the limit is the end, or "bootstrap", where
            the critic's frozen value is paid there.
        tolerance: On the relative bias. By default 1e-6, or 0.05 where anything is sampled.
        method: "enumeration", "recursion" or "sampling". By default the first of these that fits.
        off_policy: Also check with episodes from another policy.
        discount_steps: False sets `batch.step_weight` to 1, as A2C and PPO usually do.
        episodes: The most that one case may sample. By default about eight million steps' worth.
        level: The chance, at most, that sampling calls one case of a sound estimator biased.
        seed: For sampling.
    """
    recipe = None if callable(estimator) or isinstance(estimator, str) else estimator
    given = {"gamma": gamma, "critic": critic, "time_limit": time_limit, "discount_steps": discount_steps}
    chosen = _DEFAULTS if recipe is None else recipe_settings(recipe)
    chosen = chosen | {name: value for name, value in given.items() if value is not None}
    critic, own_critic = read_critic(chosen["critic"])
    time_limit = checks.choice("time_limit", chosen["time_limit"], TIME_LIMITS)
    discount_steps = checks.flag("discount_steps", chosen["discount_steps"])
    gamma = None if chosen["gamma"] is None else checks.number("gamma", chosen["gamma"], 0, 1)
    batch_size = None if batch_size is None else checks.count("batch_size", batch_size)
    acting = (False, True) if checks.flag("off_policy", off_policy) else (False,)
    options = Options.read(tolerance, level, method, episodes, seed)
    if mdp is None:
        _require_battery_fits(policy, params, own_critic, options)
    elif gamma is None:
        gamma = 0.99

    def report_on(estimator: Any, discount_steps: bool) -> Report:
        check = Check(as_estimator(estimator), critic, time_limit, options)
        settings = {"gamma": gamma, "own_critic": own_critic, "discount_steps": discount_steps}
        variants = [{**settings, "off_policy": off} for off in acting]
        if mdp is None:
            return _report(check, _on_battery(check, batch_size, variants))
        worlds = [world_of(mdp, policy, params, **variant) for variant in variants]
        return _report(check, _on_worlds(check, batch_size, worlds))

    if recipe is None:
        return report_on(estimator, discount_steps)
    report = report_on(recipe.estimator, discount_steps)
    notes = (*report.notes, *recipe_notes(recipe, report, report_on, discount_steps))
    return dataclasses.replace(report, notes=notes)


def _report(check: Check, outcomes: dict[str, Outcome]) -> Report:
    cases = [case for outcome in outcomes.values() if isinstance(outcome, list) for case in outcome]
    refusals = {where: outcome for where, outcome in outcomes.items() if isinstance(outcome, Refusal)}
    if not cases:
        with own_errors():
            raise refusals.get("B = 2") or next(iter(refusals.values()))
    skipped = [f"{where}, where it raised {_first_line(each.error)}" for where, each in refusals.items()]
    # Random noise of an everyday size drowns a gradient of 1e-6 at any budget, and would leave no verdict.
    verdicts = {case.verdict for case in cases if case.name == TINY_REWARDS and check.counts(case)}
    if "inconclusive" in verdicts and "biased" not in verdicts:
        cases = [case for case in cases if case.name != TINY_REWARDS]
        skipped.append(f"the MDP with {TINY_REWARDS}, where the estimator's own noise drowns the gradient.")
    return check.report(cases, skipped)


def _require_battery_fits(policy: Any, params: Any, own_critic: Any, options: Options) -> None:
    if policy is not None or params is not None:
        raise InputError("The battery has its own policy. To check with yours, pass an mdp as well.")
    if not (own_critic is None or is_network(own_critic) or callable(own_critic)):
        raise InputError("A table of values belongs to one MDP, so pass that mdp as well.")
    if options.method not in (None, "enumeration"):
        raise InputError(f"The battery is enumerated. For method={options.method!r}, pass an mdp as well.")


def _on_battery(check: Check, batch_size: int | None, variants: list[dict[str, Any]]) -> dict[str, Outcome]:
    def run(size: int, entries: list[Entry]) -> Outcome:
        worlds = [battery_world(entry, size, **variant) for variant in variants for entry in entries]
        fitting: list[World] = [world for world in worlds if can_list(world, size, _BATTERY_ROWS)]
        if not fitting:
            raise InputError(
                f"The battery cannot list batches of {size}. Use fewer episodes, or pass an mdp."
            )
        return _attempt(check, size, fitting)

    if batch_size is not None:
        return {
            f"B = {batch_size}": run(batch_size, [*ENTRIES, LONG_PAIRS] if batch_size == 2 else [*ENTRIES])
        }

    def run_own(size: int) -> dict[str, Outcome]:
        outcomes = {f"B = {size}": run(size, [entry for entry in ENTRIES if entry.batch_size == size])}
        if size == 1 and isinstance(outcomes["B = 1"], Refusal):
            outcomes["long episodes at B = 2"] = run(2, [LONG_PAIRS])
        return outcomes

    # Each batch size is one compile, and compiling releases the interpreter's lock.
    with ThreadPoolExecutor(3) as pool:
        return functools.reduce(dict.__or__, pool.map(run_own, (1, 2, 3)))


def _on_worlds(check: Check, batch_size: int | None, worlds: list[World]) -> dict[str, Outcome]:
    """At `batch_size`, or else at the first usual one that the estimator accepts."""
    only_singles = can_list(worlds[0], 1) and not can_list(worlds[0], 2)
    outcomes: dict[str, Outcome] = {}
    for size in (batch_size,) if batch_size else (1, 2, 3) if only_singles else (2, 1, 3):
        outcomes[f"B = {size}"] = outcome = _attempt(check, size, worlds)
        if isinstance(outcome, list):
            break
    return outcomes


def _attempt(check: Check, batch_size: int, worlds: list[World]) -> Outcome:
    try:
        return [case for world in worlds for case in check.cases(world, batch_size)]
    except Refusal as refusal:
        return refusal


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
