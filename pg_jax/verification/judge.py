"""`Check`: one estimator with the caller's choices, run on worlds to give cases and then a report."""

import functools

from pg_jax._util.configured import Configured
from pg_jax._util.labels import label
from pg_jax.collect.assembly import TIME_LIMITS
from pg_jax.estimators import as_estimator
from pg_jax.verification.methods.bounds import norm
from pg_jax.verification.methods.choice import measure
from pg_jax.verification.methods.compiled import CompiledEstimator, own_errors
from pg_jax.verification.methods.enumeration import Batches
from pg_jax.verification.methods.job import Job, Options
from pg_jax.verification.problems.problem import World
from pg_jax.verification.problems.reading import critics_meant
from pg_jax.verification.problems.tabular import TableWorld
from pg_jax.verification.reporting.case import EXACT_TOLERANCE, Case
from pg_jax.verification.reporting.conditions import conditions_of
from pg_jax.verification.reporting.mistakes import ADVICE, TIME_LIMIT, mistakes_in
from pg_jax.verification.reporting.report import Report

# The part of the sampling budget for a case that is shown but does not count.
_SIDE_SHARE = 1 / 16


class Check:
    """The verdict concerns `critic` ("any", "own" or a built-in one) against `time_limit`."""

    def __init__(self, estimator: Configured, critic: str, time_limit: str, options: Options) -> None:
        self.estimator, self.critic, self.time_limit, self.options = estimator, critic, time_limit, options
        self._program = functools.cache(functools.partial(CompiledEstimator, estimator))

    def cases(self, world: World, batch_size: int) -> list[Case]:
        """Every critic against both targets. Raises `Refusal` if the estimator cannot be traced."""
        chosen = critics_meant(self.critic, world)
        settings = [
            (critic, limit) for critic in dict.fromkeys(chosen + world.critics) for limit in TIME_LIMITS
        ]

        def same_as(critic: str, limit: str) -> tuple[str, str]:
            return critic, limit if world.meets_limit and critic != "zero" else self.time_limit

        program = self.program(world)
        jobs = [
            Job(program, critic, limit, 1.0 if critic in chosen and limit == self.time_limit else _SIDE_SHARE)
            for critic, limit in dict.fromkeys(same_as(*setting) for setting in settings)
        ]
        found = {
            job[1:3]: evidence for job, evidence in zip(jobs, measure(world, batch_size, jobs, self.options))
        }
        limits = self.options.tolerance, self.options.level
        return [
            Case(world, batch_size, *setting, found[same_as(*setting)], *limits, self._again)
            for setting in settings
        ]

    def program(self, world: World) -> CompiledEstimator:
        return self._program(world.function, world.discount_steps)

    def counts(self, case: Case) -> bool:
        """Whether the verdict concerns `case`."""
        return case.time_limit == self.time_limit and self.critic in ("any", case.critic)

    def report(self, cases: list[Case], skipped: list[str]) -> Report:
        """The verdict on `cases`, with its diagnosis."""
        on_target = [case for case in cases if case.time_limit == self.time_limit]
        chosen = [case for case in on_target if self.counts(case)]
        is_biased = any(case.verdict == "biased" for case in chosen)
        mistakes = mistakes_in(on_target) if is_biased else []
        notes = []
        if not is_biased and all(case.batch_size == 1 for case in cases):
            notes.append("Only B = 1 was checked, where no bias from comparing episodes can show.")
        if TIME_LIMIT not in mistakes and self._ignores_tail(cases):
            if self.time_limit == "terminal":
                notes.append(f'Under time_limit="bootstrap": {TIME_LIMIT}. {ADVICE[TIME_LIMIT]}')
            elif is_biased:
                mistakes.append(TIME_LIMIT)
        return Report(
            label(self.estimator),
            tuple(chosen),
            tuple(case for case in cases if case not in chosen),
            tuple(conditions_of(on_target) if is_biased else ()),
            tuple(mistakes),
            tuple(skipped),
            tuple(notes),
        )

    def _ignores_tail(self, cases: list[Case]) -> bool:
        """Whether an exact critic serves under "terminal" only, and its tail goes unread."""
        exact = [case for case in cases if case.critic == "exact" and not case.off_policy]
        failing = [case for case in exact if case.verdict != "unbiased"]
        if not failing or any(case.time_limit == "terminal" for case in failing):
            return False
        case = failing[0]
        if case.method != "enumeration" or not case.evidence.is_finite:
            return False
        assert isinstance(case.world, TableWorld)
        mean = Batches(case.world, case.batch_size).mean_without_tail(
            Job(self.program(case.world), "exact", "bootstrap")
        )
        return norm(mean - case.evidence.mean) <= EXACT_TOLERANCE * case.evidence.bias

    def _again(self, case: Case, estimator: object) -> Report:
        estimator = self.estimator if estimator is None else as_estimator(estimator)
        check = Check(estimator, case.critic, case.time_limit, self.options)
        with own_errors():
            return check.report(check.cases(case.world, case.batch_size), [])
