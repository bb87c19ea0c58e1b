"""`Judge`: one estimator with the caller's choices, run on a suite's worlds to give cases and a report."""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

from pg_jax._util.configured import Configured
from pg_jax._util.labels import label
from pg_jax.estimators import as_estimator
from pg_jax.estimators.application import require_fit
from pg_jax.surrogate import is_eager
from pg_jax.verification.methods.bounds import norm
from pg_jax.verification.methods.choice import measure
from pg_jax.verification.methods.eager import runner_for
from pg_jax.verification.methods.enumeration import mean_without_tail
from pg_jax.verification.methods.evidence import EXACT_TOLERANCE
from pg_jax.verification.methods.job import Job, Options
from pg_jax.verification.methods.refusals import Refusal, own_errors
from pg_jax.verification.problems.battery import BatteryWorld
from pg_jax.verification.problems.battery_mdps import TINY_REWARDS
from pg_jax.verification.problems.reading import critics_meant
from pg_jax.verification.problems.suite import Suite
from pg_jax.verification.problems.tabular import TableWorld
from pg_jax.verification.problems.world import World
from pg_jax.verification.reporting.case import Case
from pg_jax.verification.reporting.caveats import caveats, sampled_aside
from pg_jax.verification.reporting.conditions import Condition, conditions_of
from pg_jax.verification.reporting.mistakes import ADVICE, SCALES, TIME_LIMIT, mistakes_in
from pg_jax.verification.reporting.other_objectives import optimized_by
from pg_jax.verification.reporting.report import Report
from pg_jax.verification.reporting.segment_mistakes import TRUNCATED, segment_mistakes
from pg_jax.verification.staleness import falling_behind, richness

# The part of the sampling budget for a case that is shown but does not count, and for an extra world.
_SIDE_SHARE, _EXTRA_SHARE = 1 / 16, 1 / 64
# New worlds that a condition is tried on.
_TRIALS = 8
# Compiling releases the interpreter's lock.
_THREADS = 3
# An eager estimator meets the target that does not count only where the battery has this few batches.
_FEW = 200


class Judge:
    """The verdict concerns `critic` ("any", "own" or a built-in one) against `time_limit`."""

    def __init__(self, estimator: Configured, critic: str, time_limit: str, options: Options) -> None:
        self.estimator, self.critic, self.time_limit, self.options = estimator, critic, time_limit, options
        self._compiled = runner_for(estimator)

    def report(self, suite: Suite, diagnose: bool = True) -> Report:
        """The verdict on the suite's worlds, and by default its diagnosis."""
        groups = suite.groups()
        with ThreadPoolExecutor(_THREADS) as pool:
            jobs = [pool.submit(contextvars.copy_context().run, self._attempt, group) for group in groups]
            attempts = [(group, job.result()) for group, job in zip(groups, jobs)]
        for group, outcome in attempts:
            if isinstance(outcome, Refusal) and (other := suite.instead_of(group[0])):
                attempts.append((other, self._attempt(other)))
        cases = [case for _, outcome in attempts if isinstance(outcome, list) for case in outcome]
        refusals = [(group[0], outcome) for group, outcome in attempts if isinstance(outcome, Refusal)]
        if not cases:
            with own_errors():
                raise min(refusals, key=lambda pair: pair[0].batch_size != 2)[1]
        skipped = [f"{_shape(world)}, where it raised {_first_line(each.error)}" for world, each in refusals]
        cases, left_out, notes = self._deciding(cases)
        if not diagnose:
            return Report(label(self.estimator), tuple(filter(self._counts, cases)))
        return self._diagnosed(cases, suite, suite.skipped + skipped + left_out, notes)

    def with_staleness(self, report: Report, kls: tuple[float, ...]) -> Report:
        """`report` with the bias at each of `kls`, in the case with the most short columns."""
        if not kls:
            return report
        case = max(report.cases, key=lambda case: richness(case.world, case.critic))
        with own_errors():
            (found,) = falling_behind(
                case.world, [Job(self._compiled, case.critic, case.time_limit)], kls, self.options
            )
        return dataclasses.replace(report, behind=found, behind_case=case)

    def cases(self, world: World, settings: list[tuple[str, str]] | None = None) -> list[Case]:
        """By default every critic against both targets. Raises `Refusal` if the estimator refuses."""
        require_fit(self.estimator, world.collector)
        chosen = critics_meant(self.critic, world)
        is_costly = (
            is_eager(self.estimator) and isinstance(world, BatteryWorld) and world.num_batches(True) > _FEW
        )
        limits = [self.time_limit] if world.is_extra or is_costly else world.time_limits
        settings = settings or list(itertools.product(dict.fromkeys(chosen + world.critics), limits))

        def same_as(critic: str, limit: str) -> tuple[str, str]:
            matters = world.meets_limit and (critic != "zero" or world.use.in_recipe)
            return critic, limit if matters else self.time_limit

        def share(critic: str, limit: str) -> float:
            counts = critic in chosen and limit == self.time_limit
            return _EXTRA_SHARE if world.is_extra else 1.0 if counts else _SIDE_SHARE

        distinct = dict.fromkeys(same_as(*setting) for setting in settings)
        jobs = [Job(self._compiled, *setting, share(*setting)) for setting in distinct]
        found = dict(zip(distinct, measure(world, jobs, self.options)))
        bars = self.options.tolerance, self.options.level
        return [Case(world, *setting, found[same_as(*setting)], *bars, self._again) for setting in settings]

    def _attempt(self, group: list[World]) -> list[Case] | Refusal:
        try:
            return [case for world in group for case in self.cases(world)]
        except Refusal as refusal:
            return refusal

    def _counts(self, case: Case) -> bool:
        return case.time_limit == self.time_limit and self.critic in ("any", case.critic)

    def _deciding(self, cases: list[Case]) -> tuple[list[Case], list[str], list[str]]:
        """`cases` without the worlds where sampling showed no bias and need not decide; and what to say."""
        counted = [case for case in cases if self._counts(case)]
        biased = {case.world for case in counted if case.verdict == "biased"}
        sampled = [case for case in counted if case.method == "sampling" and case.world not in biased]
        has_exact = any(case.method != "sampling" for case in counted)
        # Random noise of an everyday size drowns a gradient of 1e-6 at any budget, and leaves no verdict.
        drowned = {c.world for c in sampled if c.name == TINY_REWARDS and c.verdict == "inconclusive"}
        extra = {
            c.world for c in sampled if c.world.is_extra or (has_exact and c.evidence.sampled == "orders")
        }
        if len(extra | drowned) == len({case.world for case in counted}):
            return cases, [], []
        kept = [case for case in cases if case.world not in extra | drowned]
        notes = sampled_aside([case for case in sampled if case.world in extra], kept)
        skipped = [f"the MDP with {TINY_REWARDS}, where the estimator's own noise drowns the gradient."]
        return kept, skipped * bool(drowned), notes

    def _diagnosed(
        self, cases: list[Case], suite: Suite | None, skipped: list[str], notes: list[str]
    ) -> Report:
        on_target = [case for case in cases if case.time_limit == self.time_limit]
        report = Report(
            label(self.estimator),
            tuple(case for case in cases if self._counts(case)),
            tuple(case for case in cases if not self._counts(case)),
            skipped=tuple(skipped),
        )
        is_biased = report.verdict == "biased"
        mistakes = self._mistakes(on_target) if is_biased else []
        notes += caveats(cases, is_biased)
        if TIME_LIMIT not in mistakes and self._ignores_tail(cases):
            if self.time_limit == "terminal" and self.critic != "zero":
                notes.insert(0, f'Under time_limit="bootstrap": {TIME_LIMIT}. {ADVICE[TIME_LIMIT]}')
            elif is_biased and self.time_limit != "terminal":
                mistakes.append(TIME_LIMIT)
        conditions, optimizes = [], None
        if is_biased and suite is not None:
            conditions = conditions_of(on_target, functools.partial(self._fresh_cases, suite))
            optimizes = optimized_by(list(report.cases), functools.partial(self._cases_like, suite))
        return dataclasses.replace(
            report,
            conditions=tuple(conditions),
            mistakes=tuple(mistakes),
            notes=tuple(notes),
            optimizes=optimizes,
        )

    def _mistakes(self, cases: list[Case]) -> list[str]:
        episodes = [case for case in cases if not case.world.collector.resets]
        segments = [case for case in cases if case.world.collector.resets]
        failing = [case for case in segments if case.verdict == "biased" and self._counts(case)]
        exact = [case for case in episodes if case.critic == "exact" and not case.off_policy]
        is_sound = bool(exact) and all(case.verdict == "unbiased" for case in exact)
        at_edges = segment_mistakes(failing, self._compiled, is_sound)
        at_edges += [TRUNCATED] * self._truncation_shows(failing)
        cases = episodes or segments
        by_mean = mistakes_in(cases)
        if len(set(by_mean) & SCALES) > 1:
            # At this B and T they give the same mean. One more column tells them apart.
            case = next(case for case in cases if case.verdict == "biased")
            settings = [(critic, case.time_limit) for critic in dict.fromkeys([case.critic, "exact"])]
            with contextlib.suppress(Refusal):
                larger = self.cases(case.world.resized(case.batch_size + (case.group_size or 1)), settings)
                by_mean = mistakes_in(cases + larger)
        return by_mean + at_edges

    def _truncation_shows(self, failing: list[Case]) -> bool:
        """Whether even `reward_to_go`, which has no bias of its own, fails where one of these cases does."""
        case = next((c for c in failing if c.world.truncates_gradient and not c.off_policy), None)
        if case is None:
            return False
        use = case.world.use._replace(discount_steps=True, entropy_bonus=0.0, objective=None)
        world = case.world if use == case.world.use else dataclasses.replace(case.world, use=use)
        critic = "exact" if "exact" in world.critics else case.critic
        plain = Judge(as_estimator("reward_to_go"), critic, case.time_limit, self.options)
        return plain.cases(world, [(critic, case.time_limit)])[0].verdict == "biased"

    def _fresh_cases(self, suite: Suite, condition: Condition) -> list[Case]:
        """New cases that meet `condition`, up to the first that is biased."""
        cases: list[Case] = []
        tried = 0
        for world in suite.fresh():
            critics = dict.fromkeys(critics_meant(self.critic, world) + world.critics)
            if settings := [(critic, self.time_limit) for critic in critics if condition(world, critic)]:
                cases, tried = cases + self.cases(world, settings), tried + 1
                if tried == _TRIALS or any(case.verdict == "biased" for case in cases):
                    return cases
        return cases if tried > 1 else []

    def _cases_like(self, suite: Suite, case: Case, count: int) -> list[Case]:
        """Up to `count` new cases with the same kind of batch, critic and target."""

        def is_alike(world: World) -> bool:
            return (
                world.collector == case.world.collector
                and not world.off_policy
                and _shape(world) == _shape(case.world)
            )

        worlds = itertools.islice(filter(is_alike, suite.fresh(count)), count)
        return [found for world in worlds for found in self.cases(world, [(case.critic, case.time_limit)])]

    def _ignores_tail(self, cases: list[Case]) -> bool:
        """Whether an exact critic serves whole episodes under "terminal" only, and its tail is unread."""
        exact = [
            c for c in cases if c.critic == "exact" and not c.off_policy and not c.world.collector.resets
        ]
        failing = [case for case in exact if case.verdict != "unbiased"]
        if not failing or any(case.time_limit == "terminal" for case in failing):
            return False
        case = failing[0]
        if case.method != "enumeration" or not case.evidence.is_finite:
            return False
        assert isinstance(case.world, TableWorld)
        mean = mean_without_tail(case.world, Job(self._compiled, "exact", "bootstrap"))
        return norm(mean - case.evidence.mean) <= EXACT_TOLERANCE * case.evidence.bias

    def _again(self, case: Case, estimator: object) -> Report:
        estimator = self.estimator if estimator is None else as_estimator(estimator)
        judge = Judge(estimator, case.critic, case.time_limit, self.options)
        with own_errors():
            return judge._diagnosed(judge.cases(case.world), None, [], [])


def _shape(world: World) -> str:
    rows = f" with {world.listed_rows} rows" if isinstance(world, TableWorld) else ""
    return f"B = {world.batch_size}{rows}"


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
