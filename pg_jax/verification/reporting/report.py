"""`Report`: the verdict and its diagnosis, as text, as HTML and as plain data."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from pg_jax.collect.assembly import TIME_LIMITS
from pg_jax.collect.collectors import Episodes, Segments
from pg_jax.verification.problems.tabular import TableWorld
from pg_jax.verification.reporting import formatting
from pg_jax.verification.reporting.case import Case, plain
from pg_jax.verification.reporting.formatting import listed, percent, with_margin
from pg_jax.verification.reporting.mistakes import ADVICE
from pg_jax.verification.staleness import Behind

_SEVERITY = {"unbiased": 0, "inconclusive": 1, "biased": 2}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What `verify` found. It is true only if the verdict is "unbiased".

    `verdict`, `method`, `mean`, `gradient`, `relative_bias`, `variance`, `scale`, `angle`, `tolerance` and
    `detectable_bias` are those of the `worst` case. `mean` and `gradient` are pytrees like `params`. For a
    recipe on an environment, those two and `variance` are of its `first_update`.

    Attributes:
        estimator: Its name, with any settings that are not the defaults.
        cases: All that the verdict concerns: the chosen critics against the chosen target.
        other_cases: The other critics and the other target, which are printed but do not count.
        conditions: Phrases such as "gamma = 1", each true only of unbiased cases, new ones included.
        mistakes: The known mistakes that the estimator was found to make.
        skipped: The batch sizes that the estimator refused, with its reasons.
        notes: What else a reader should know, such as what was not checked.
        first_update: For a recipe on an environment, the case that is its first update.
        optimizes: If it is biased, another known objective whose gradient its mean is, in words; or None.
        behind: The bias as the acting policy falls behind, in `behind_case`. It does not count.
    """

    estimator: str
    cases: tuple[Case, ...]
    other_cases: tuple[Case, ...] = ()
    conditions: tuple[str, ...] = ()
    mistakes: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    first_update: Case | None = None
    optimizes: str | None = None
    behind: tuple[Behind, ...] = ()
    behind_case: Case | None = None

    @functools.cached_property
    def worst(self) -> Case:
        """The case with the worst verdict, and among those the largest bias."""
        return _worst(self.cases)

    @property
    def smallest_failing_case(self) -> Case | None:
        """The simplest biased case, with the fewest steps in a batch, or None. See `Case.rerun`."""
        return min((case for case in self.cases if case.verdict == "biased"), key=_size, default=None)

    @property
    def verdict(self) -> str:
        """One of "unbiased", "biased" and "inconclusive"."""
        return self.worst.verdict

    @property
    def method(self) -> str:
        """One of "enumeration", "recursion" and "sampling"."""
        return self.worst.method

    @property
    def mean(self) -> Any:
        """The estimator's expectation, a pytree like the parameters."""
        return (self.first_update or self.worst).mean

    @property
    def gradient(self) -> Any:
        """The exact gradient, a pytree like the parameters, or None where there is none."""
        return (self.first_update or self.worst).gradient

    @property
    def relative_bias(self) -> float:
        """`‖mean - gradient‖ / ‖gradient‖`."""
        return self.worst.relative_bias

    @property
    def variance(self) -> float:
        """The trace of the covariance of one batch's estimate."""
        return (self.first_update or self.worst).variance

    @property
    def scale(self) -> float | None:
        """The multiple of the gradient in the mean."""
        return self.worst.scale

    @property
    def angle(self) -> float | None:
        """Degrees between the mean and the gradient."""
        return self.worst.angle

    @property
    def tolerance(self) -> float:
        """The relative bias up to which the verdict may be "unbiased"."""
        return self.worst.tolerance

    @property
    def detectable_bias(self) -> float:
        """The smallest relative bias that sampling could have seen; 0 if nothing was sampled."""
        return self.worst.detectable_bias

    @property
    def ruled_out(self) -> float:
        """The relative bias above which none is left possible in any case."""
        return max(case.ruled_out for case in self.cases)

    @property
    def kinds(self) -> dict[str, str]:
        """The verdict on each kind of batch that was checked, such as {"segments": "biased"}."""
        return {kind: _worst(cases).verdict for kind, cases in _by(self.cases, "kind").items()}

    @property
    def ratio_range(self) -> tuple[float, float] | None:
        """The least and greatest probability ratio of a step in the off-policy cases, if there are any."""
        ranges = [world.ratio_range for world in {case.world for case in self.cases} if world.off_policy]
        return (min(low for low, _ in ranges), max(high for _, high in ranges)) if ranges else None

    def to_dict(self) -> dict[str, Any]:
        """Plain data for strict JSON: the worst case's fields, then the diagnosis and every case."""
        smallest = self.smallest_failing_case
        return {
            "estimator": self.estimator,
            **self.worst.to_dict(),
            **{name: list(getattr(self, name)) for name in ("conditions", "mistakes", "skipped", "notes")},
            **plain({"kinds": self.kinds, "ratio_range": self.ratio_range, "ruled_out": self.ruled_out}),
            "optimizes": self.optimizes,
            "behind": plain([each._asdict() for each in self.behind]),
            "first_update": self.first_update and self.first_update.to_dict(),
            "smallest_failing_case": smallest and smallest.to_dict(),
            "cases": [case.to_dict() for case in self.cases],
            "other_cases": [case.to_dict() for case in self.other_cases],
        }

    def __bool__(self) -> bool:
        return self.verdict == "unbiased"

    def __repr__(self) -> str:
        return formatting.as_text(*self._parts())

    def _repr_html_(self) -> str:
        return formatting.as_html(*self._parts())

    def _parts(self) -> tuple[str, formatting.Cells, list[str]]:
        worst, total = self.worst, len(self.cases)
        agreeing = sum(case.verdict == worst.verdict for case in self.cases)
        extent = "" if total == 1 else f" in {'all' if agreeing == total else f'{agreeing} of'} {total} cases"
        verdict = worst.verdict + " up to scale" * worst.evidence.up_to_scale
        verdict += f" for {worst.objective}" * (worst.world.objective is not None)
        if self and worst.method == "sampling":
            verdict += f" to within {percent(self.ruled_out)}"
        kinds = [_kind_in_words(case) for case in self.cases]
        heading = (
            f"{self.estimator}: {verdict}{extent}, by {worst.method}, on {listed(list(dict.fromkeys(kinds)))}"
        )
        sizes = {case.batch_size for case in self.cases}
        heading += f" at B = {min(sizes)}" if len(sizes) == 1 else ""
        paragraphs = [*self._coverage(), *self._diagnosis(), *self._basis(), *self._staleness()]
        paragraphs += [f"Skipped {text}" for text in self.skipped]
        return heading, self._grid(), paragraphs + list(self.notes)

    def _grid(self) -> formatting.Cells:
        everything = self.cases + self.other_cases
        limits = [limit for limit in TIME_LIMITS if any(case.time_limit == limit for case in everything)]
        critics = sorted(
            {case.critic for case in everything}, key=["zero", "exact", "wrong", "fitted", "own"].index
        )
        table = [["critic", *(f'time_limit="{limit}"' for limit in limits)]]
        for critic in critics:
            cells = [
                [c for c in everything if (c.critic, c.time_limit) == (critic, limit)] for limit in limits
            ]
            marks = ["* " if self.other_cases and cell[0] in self.cases else "  " for cell in cells]
            table.append([critic, *(mark + _summary(_worst(cell)) for mark, cell in zip(marks, cells))])
        return table

    def _coverage(self) -> list[str]:
        """Which kinds and sizes of batch it is sound on, and how far off-policy."""
        lines = ["* The verdict concerns these."] if self.other_cases else []
        for kind, cases in _by(self.cases, "kind").items():
            sizes: dict[str, list[str]] = {}
            for size, alike in sorted(_by(cases, "batch_size").items()):
                sizes.setdefault(_worst(alike).verdict, []).append(str(size))
            found = "; ".join(f"{verdict} at B = {listed(each)}" for verdict, each in sizes.items())
            lines.append(f"{kind.capitalize()}: {found}.")
        if self.kinds == {Episodes.kind: "unbiased", Segments.kind: "biased"}:
            lines.append(
                "A2C, PPO, TRPO and IMPALA train on segments. If it is only meant for whole episodes, mark "
                "it with @pg.whole_episodes."
            )
        if ratios := self.ratio_range:
            lines.append(
                f"Off-policy, a step's probability ratio runs from {ratios[0]:.3g} to {ratios[1]:.3g}."
            )
        scales = [case.scale for case in self.cases if case.scale is not None]
        if self and scales and self.worst.evidence.up_to_scale:
            span = " to ".join(dict.fromkeys(f"{end:.4g}" for end in (min(scales), max(scales))))
            lines.append(f"Only the direction counted. The scale is {span} times the gradient.")
        return lines

    def _diagnosis(self) -> list[str]:
        worst, smallest = self.worst, self.smallest_failing_case
        lines = []
        if self.conditions:
            lines.append(f"Unbiased in every checked case where {', or where '.join(self.conditions)}.")
        lines += [f"It makes a known mistake: {name}. {ADVICE[name]}" for name in self.mistakes]
        if self.optimizes:
            lines.append(f"What it optimises: its mean is the gradient of {self.optimizes}.")
        lines.append(f"{'Worst case' if len(self.cases) > 1 else 'Case'}: {worst.setting}.")
        if not worst.evidence.is_finite:
            lines.append(
                "The estimate is not finite (NaN or inf) on a batch that can occur. Look for a division by "
                "zero, on padding too: it spreads through sums and means."
            )
        elif worst.verdict == "biased" and worst.scale is not None:
            turn = "" if worst.angle is None else f", direction off by {round(worst.angle, 6):.3g} degrees"
            lines.append(f"There: scale {round(worst.scale, 9) + 0:.7g} times the gradient{turn}.")
        if worst.evidence.gradient_is_zero and worst.gradient is not None:
            lines.append("The exact gradient is zero there, so the bias is relative to one estimate's size.")
        if smallest is not None and len({case.name for case in self.cases}) > 1:
            lines.append(f"Smallest failing case (report.smallest_failing_case.rerun()): {smallest.setting}.")
        return lines

    def _staleness(self) -> list[str]:
        if self.behind_case is None:
            return []
        found = (
            f"{with_margin(each.relative_bias, each.detectable_bias)} at a KL of {each.kl:.3g} "
            "(ratios {:.3g} to {:.3g})".format(*each.ratio_range)
            for each in self.behind
        )
        return [
            f"As the acting policy falls behind, the bias is {listed(list(found))}. That is in the case "
            f"{self.behind_case.setting}, and does not count towards the verdict."
        ]

    def _basis(self) -> list[str]:
        """What was done, and how far it goes."""
        worst, found = self.worst, self.worst.evidence
        batches = sum(case.evidence.batches for case in self.cases)
        lines = []
        if found.is_finite:
            rival = found.reference_variance
            beside = "" if rival is None else f", against {rival:.4g} for reward_to_go on the same episodes"
            lines.append(f"Variance of one batch's estimate there: {worst.variance:.4g}{beside}.")
        if any(case.verdict == "unbiased" and case.relative_bias > case.tolerance for case in self.cases):
            lines.append("Some estimates so dwarf their mean that their rounding exceeds the tolerance.")
        if worst.method != "sampling":
            how = f"ran on all {batches:,} possible batches" if batches else "has exact moments by recursion"
            return [*lines, f"Nothing was sampled: the estimator {how}. Tolerance {worst.tolerance:g}."]
        if worst.gradient is None:
            lines.append("There is no exact gradient here: this is a paired test against reward_to_go.")
        if found.misses_target:
            lines.append(
                "That needs true values where a return is cut, so it can show a bias but clear none."
            )
        if found.sampled == "keys":
            lines.append("The estimator reads batch.key: every batch was listed, and its keys sampled.")
        if found.sampled == "orders":
            lines.append(
                "The order of the columns matters: every multiset was listed, and its orders sampled."
            )
        lines.append(
            f"Sampled {batches:,} batches at level {worst.level:g}, tolerance {percent(worst.tolerance)}. "
            f"The smallest bias that it could have seen there is {percent(worst.detectable_bias)}."
        )
        if self:
            lines.append(f"A bias above {percent(self.ruled_out)} is ruled out, and a smaller one is not.")
        if worst.verdict == "inconclusive" and not found.misses_target:
            lines.append("To decide, raise episodes= or tolerance=, or check on a smaller MDP.")
        return lines


def _worst(cases: Iterable[Case]) -> Case:
    def badness(case: Case) -> tuple[int, bool, float]:
        verdict = case.verdict
        if verdict == "biased":
            return _SEVERITY[verdict], False, case.relative_bias
        return _SEVERITY[verdict], case.method == "sampling", case.ruled_out

    return max(cases, key=badness)


def _kind_in_words(case: Case) -> str:
    if case.world.cuts_episodes:
        return "cut episodes"
    return f"groups of {case.group_size}" if case.group_size else case.kind


def _by(cases: Iterable[Case], name: str) -> dict[Any, list[Case]]:
    groups: dict[Any, list[Case]] = {}
    for case in cases:
        groups.setdefault(getattr(case, name), []).append(case)
    return groups


def _size(case: Case) -> tuple[float, ...]:
    world = case.world
    steps, episodes = (world.longest, world.num_columns) if isinstance(world, TableWorld) else (0, 0)
    return case.off_policy, world.collector.resets, world.is_extra, steps * case.batch_size, episodes


def _summary(case: Case) -> str:
    if not case.evidence.is_finite:
        return "biased: not finite"
    size = with_margin(case.relative_bias, case.detectable_bias)
    return f"biased by {size}" if case.verdict == "biased" else f"{case.verdict} ({size})"
