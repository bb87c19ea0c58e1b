"""Under which conditions an estimator came out unbiased, in the cases that were checked."""

import itertools
from collections.abc import Callable

import numpy as np

from pg_jax.verification.problems.tabular import TableWorld
from pg_jax.verification.reporting.case import Case

_SHORT = 4


def conditions_of(cases: list[Case]) -> list[str]:
    """Phrases such as "the critic is exact", each true of some of `cases`, all of which are unbiased."""
    passed = frozenset(case for case in cases if case.verdict == "unbiased")
    if len(passed) == len(cases):
        return []
    groups = {text: frozenset(filter(holds, cases)) for text, holds in _conditions(cases).items()}
    enough = {text: group for text, group in groups.items() if group and group <= passed}
    if not enough:
        pairs = itertools.combinations(groups.items(), 2)
        joint = {f"{first} and {second}": one & other for (first, one), (second, other) in pairs}
        # Conditions that single out one MDP among many say nothing in general.
        least = min(2, len({case.world for case in cases}))
        enough = {
            text: group
            for text, group in joint.items()
            if group <= passed and len({case.world for case in group}) >= least
        }
    kept: list[str] = []
    covered: frozenset[Case] = frozenset()
    for text, group in sorted(enough.items(), key=lambda item: -len(item[1])):
        if not group <= covered:
            kept.append(text)
            covered |= group
    return kept


def _conditions(cases: list[Case]) -> dict[str, Callable[[Case], bool]]:
    conditions: dict[str, Callable[[Case], bool]] = {
        "the critic is exact": lambda case: case.critic == "exact",
        "the critic is zero": lambda case: case.critic == "zero",
        "the episodes are on-policy": lambda case: not case.off_policy,
    }
    if len({case.name for case in cases}) == 1:
        return conditions
    return conditions | {
        "gamma = 1": lambda case: case.gamma == 1,
        f"episodes have at most {_SHORT} steps": lambda case: _table(case).longest <= _SHORT,
        "B >= 2": lambda case: case.batch_size >= 2,
        "B <= 2": lambda case: case.batch_size <= 2,
        "B = 1": lambda case: case.batch_size == 1,
        "B = 2": lambda case: case.batch_size == 2,
        "B = 3": lambda case: case.batch_size == 3,
        "no time limit is met": lambda case: not case.world.meets_limit,
        "rewards are within ±1": lambda case: _largest_reward(case) <= 1,
        "rewards are within ±10": lambda case: _largest_reward(case) <= 10,
        "rewards are within ±10,000": lambda case: _largest_reward(case) <= 1e4,
        "rewards are not tiny": lambda case: _largest_reward(case) >= 0.01,
    }


def _table(case: Case) -> TableWorld:
    assert isinstance(case.world, TableWorld)
    return case.world


def _largest_reward(case: Case) -> float:
    return float(np.abs(case.mdp.outcome_reward[case.mdp.probability > 0]).max())
