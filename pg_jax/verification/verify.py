"""`verify`: is this estimator's mean the gradient?"""

import dataclasses
from typing import Any

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax._util.configured import Configured
from pg_jax._xla.tracing import same_code
from pg_jax.collect.assembly import TIME_LIMITS
from pg_jax.collect.collectors import Episodes, Segments, collector_for, in_groups
from pg_jax.estimators import as_estimator
from pg_jax.estimators.application import needs_whole_episodes, require_fit
from pg_jax.networks import is_network
from pg_jax.networks.memory import has_memory
from pg_jax.objectives.reading import read_objective, require_batches_for, usual_group
from pg_jax.types import Collector, EpisodeObjective, Objective, Recipe
from pg_jax.verification.judge import Judge
from pg_jax.verification.methods.job import LEVEL, Options
from pg_jax.verification.problems.battery import Battery
from pg_jax.verification.problems.reading import read_critic, read_subject
from pg_jax.verification.problems.suite import OwnProblem, Question, Suite
from pg_jax.verification.problems.world import Use
from pg_jax.verification.recipe import first_update, policy_has_memory, recipe_notes, recipe_subject
from pg_jax.verification.reporting.report import Report
from pg_jax.verification.staleness import read_behind

_DEFAULTS: dict[str, Any] = {"gamma": None, "critic": "any", "time_limit": "terminal", "discount_steps": True}
_MOST_BUDGET = 1000


@same_code()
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
    behaviour: Any = None,
    num_steps: int | None = None,
    up_to_scale: bool = False,
    budget: float | None = None,
    group_size: int | None = None,
    objective: Any = None,
    reference: Any = None,
    behind: Any = None,
) -> Report:
    """Compares the estimator's mean with the exact gradient, and says why they differ if they do.

    Args:
        estimator: A function, a built-in's name, or a recipe such as `pg.ppo()`. A recipe is checked on
            the batches that it collects, and supplies the defaults of the other arguments.
        mdp: A `TabularMDP`, an `LQG`, or a gymnax name or environment. By default, a battery of awkward MDPs.
        policy: `policy(params, obs)` or a linen module. By default a linear one.
        params: Any pytree. By default seeded random ones, so that the policy is not uniform.
        gamma: By default 0.99, or in the battery several.
        batch_size: Columns in a batch. By default 2, or 1 if only that can be enumerated, or in the battery
            1, 2, 3, 8, 16 and 64.
        num_steps: Check on segments of this many rows. With an `mdp` they begin where a run stands after as
            many steps, and by default only whole episodes are checked. The battery has both kinds.
        group_size: Check on whole episodes, of which each run of this many shares a start. A batch is then
            by default one group, and in the battery also two.
        objective: One of `pg.objectives`, or a function of listed episodes. By default the return.
        reference: The reference policy's parameters, a pytree like `params`. By default seeded random ones.
        behind: KLs, in nats a step. The report also gives the bias where the acting policy is that far
            behind. By default 0.001, 0.01 and 0.1 for a loss, and otherwise none.
        critic: "any" (the default: zero, exact and wrong ones), "exact", "zero" or "wrong"; a table V [S] or
            [H + 1, S], or Q [S, A] or [H + 1, S, A]; a function of one observation; or a `Critic` or linen
            module, which is checked at random parameters.
        time_limit: The target: "terminal" (the default), where the limit is the end, or "bootstrap", where
            the critic's frozen value is paid there.
        tolerance: On the relative bias. By default 1e-6, or 0.05 where anything is sampled.
        method: "enumeration", "recursion" or "sampling". By default the first of these that fits.
        off_policy: Also check with episodes from another policy.
        behaviour: The parameters of the policy that acts, a pytree like `params`.
        up_to_scale: Only the direction counts, and the scale is reported.
        budget: How long the battery's random search is, as a multiple of the usual.
        discount_steps: False sets `batch.step_weight` to 1, as A2C and PPO usually do.
        episodes: The most that one case may sample. By default about eight million steps' worth.
        level: The chance, at most, that sampling calls one case of a sound estimator biased.
        seed: For sampling and the search, and for a recipe's first parameters.
    """
    recipe = _read_recipe(estimator)
    estimator = as_estimator(estimator if recipe is None else recipe.estimator)
    given = {"gamma": gamma, "critic": critic, "time_limit": time_limit, "discount_steps": discount_steps}
    chosen = _DEFAULTS if recipe is None else {name: getattr(recipe, name) for name in _DEFAULTS}
    chosen = chosen | {name: value for name, value in given.items() if value is not None}
    critic, own_critic = read_critic("zero" if chosen["critic"] is None else chosen["critic"])
    if mdp is None and has_memory(own_critic):
        # The battery's critics go by the state. Among them is a wrong one, which is no easier to pass with.
        critic, own_critic = "any", None
    time_limit = checks.choice("time_limit", chosen["time_limit"], TIME_LIMITS)
    gamma = 0.99 if chosen["gamma"] is None and mdp is not None else chosen["gamma"]
    is_stale = checks.flag("off_policy", off_policy) or (behaviour is None and bool(recipe and recipe.lag))
    wanted = recipe.objective if recipe is not None and objective is None else read_objective(objective)
    sizes = {"batch_size": batch_size, "num_steps": num_steps, "group_size": group_size}
    counts = (checks.optional_count(*pair) for pair in sizes.items())
    collectors = _collectors(estimator, recipe, wanted, mdp is None, *counts)
    require_batches_for(wanted, collectors[0], time_limit)
    question = Question(
        collectors=collectors,
        gamma=None if gamma is None else checks.number("gamma", gamma, 0, 1),
        use=Use(
            discount_steps=checks.flag("discount_steps", chosen["discount_steps"]),
            entropy_bonus=0.0 if recipe is None else float(recipe.entropy_bonus),
            in_recipe=recipe is not None,
            objective=wanted,
        ),
        acting=(False, True) if is_stale else (behaviour is not None,),
        own_critic=own_critic,
        with_memory=recipe is not None and policy_has_memory(recipe),
    )
    options = Options.read(tolerance, level, method, episodes, seed)
    options = dataclasses.replace(options, up_to_scale=checks.flag("up_to_scale", up_to_scale))

    subject = first = None
    if mdp is None:
        _require_battery_fits([policy, params, behaviour, reference], own_critic, options)
        search = 1.0 if budget is None else checks.number("budget", budget, 0, _MOST_BUDGET)
    elif budget is not None:
        raise InputError("budget is the length of the battery's search. With an mdp, sampling has episodes=.")
    else:
        subject = (
            read_subject(mdp, policy, params)
            if recipe is None
            else recipe_subject(recipe, mdp, policy, params)
        )
        behaviour = subject.read_params("behaviour", behaviour)
        subject = subject.with_reference(reference)
        if recipe is not None:
            has_own_start = policy is None and params is None and recipe.policy is not None
            first = first_update(recipe, subject, question, behaviour, has_own_start, options.seed)
    kls = read_behind(behind, [estimator], subject is None or subject.has_table(own_critic))

    def report_on(estimator: Any, asked: Question, named_critic: str | None) -> Report:
        suite: Suite
        if subject is None:
            suite = Battery(asked, 0 if asked.is_aside else search, options.seed)
        else:
            suite = OwnProblem(subject, asked, behaviour, None if asked.is_aside else first)
        judge = Judge(as_estimator(estimator), named_critic or critic, time_limit, options)
        report = judge.report(suite, diagnose=named_critic is None)
        return report if asked.is_aside else judge.with_staleness(report, kls)

    report = report_on(estimator, question, None)
    if recipe is None:
        return report
    # A built-in critic starts at random values with a mean of 0.
    cases = [case for case in report.cases if first is not None and case.world is first]
    notes = (*report.notes, *recipe_notes(recipe, question, report, report_on))
    return dataclasses.replace(report, notes=notes, first_update=cases[0] if cases else None)


def _read_recipe(given: Any) -> Recipe | None:
    if callable(given) or isinstance(given, str):
        return None
    if not isinstance(given, Recipe):
        raise InputError(
            "verify needs an estimator function, a built-in's name or a policy-gradient recipe such as "
            f"pg.ppo(), but got a {type(given).__name__}."
        )
    return given


def _collectors(
    estimator: Configured,
    recipe: Recipe | None,
    objective: Objective | None,
    in_battery: bool,
    size: int | None,
    rows: int | None,
    group_size: int | None,
) -> tuple[Collector, ...]:
    """The kinds of batch to check, with 0 for a size that is left open."""
    if recipe is not None:
        own = recipe.collector
        plain = own.resized(0, rows or own.num_steps)
        collector = in_groups(plain, group_size).resized(size or recipe.columns_at_once, plain.num_steps)
        require_fit(estimator, collector)
        return (collector,)
    is_of_episodes = isinstance(objective, EpisodeObjective)
    group_size = group_size or (None if size or rows else usual_group(objective))
    collector = collector_for(size or group_size or 0, rows, group_size)
    require_fit(estimator, collector)
    if in_battery and group_size and not size:
        return collector, collector.resized(2 * group_size, None)
    if in_battery and not (rows or group_size or is_of_episodes or needs_whole_episodes(estimator)):
        return Episodes(size or 0), Segments(size or 0, 0)
    return (collector,)


def _require_battery_fits(of_policy: list[Any], own_critic: Any, options: Options) -> None:
    if any(part is not None for part in of_policy):
        raise InputError("The battery has its own policy. To check with yours, pass an mdp as well.")
    if not (own_critic is None or is_network(own_critic) or callable(own_critic)):
        raise InputError("A table of values belongs to one MDP, so pass that mdp as well.")
    if options.method not in (None, "enumeration"):
        raise InputError(f"The battery is enumerated. For method={options.method!r}, pass an mdp as well.")
