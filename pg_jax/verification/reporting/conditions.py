"""Under which conditions an estimator is unbiased: read off the checked cases, and then tried on new ones."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from pg_jax.verification.problems.tabular import TableWorld
from pg_jax.verification.reporting.case import Case

# Of a world and a critic's name. Those that read a table are asked in the battery alone.
Condition = Callable[[Any, str], bool]

_SHORT = 4
_MOST_ROUNDS = 6

_OF_ANY_SUITE: dict[str, Condition] = {
    "the critic is exact": lambda world, critic: critic == "exact",
    "the critic is zero": lambda world, critic: critic == "zero",
    "the episodes are on-policy": lambda world, _: not world.off_policy,
}
_OF_THE_BATTERY: dict[str, Condition] = {
    "the columns are whole episodes": lambda world, _: not world.collector.resets,
    "gamma = 1": lambda world, _: world.gamma == 1,
    f"episodes have at most {_SHORT} steps": lambda world, _: (
        not world.collector.resets and world.longest <= _SHORT
    ),
    "B >= 2": lambda world, _: world.batch_size >= 2,
    "B <= 3": lambda world, _: world.batch_size <= 3,
    "B <= 2": lambda world, _: world.batch_size <= 2,
    "B = 1": lambda world, _: world.batch_size == 1,
    "B = 2": lambda world, _: world.batch_size == 2,
    "B = 3": lambda world, _: world.batch_size == 3,
    "no time limit is met": lambda world, _: not world.meets_limit,
    "no episode is cut": lambda world, _: not world.cuts_episodes,
    "rewards are within ±1": lambda world, _: world.largest_reward <= 1,
    "rewards are within ±10": lambda world, _: world.largest_reward <= 10,
    "rewards are within ±10,000": lambda world, _: world.largest_reward <= 1e4,
    "every return is 0 or 1": lambda world, _: world.has_binary_returns,
    "there is one start": lambda world, _: (
        bool(world.group_size) and np.count_nonzero(world.mdp.initial) == 1
    ),
    "a batch is one group": lambda world, _: world.group_size == world.batch_size,
    "rewards are not tiny": lambda world, _: world.largest_reward >= 0.01,
}


def conditions_of(cases: list[Case], fresh_cases: Callable[[Condition], list[Case]]) -> list[str]:
    """Phrases such as "the critic is exact". Every case that meets one is unbiased, new ones included.

    `fresh_cases(condition)` checks new cases that meet it, and gives none if it finds too few.
    """
    known = _OF_ANY_SUITE | (_OF_THE_BATTERY if len({case.name for case in cases}) > 1 else {})
    held: dict[tuple[str, ...], bool] = {}
    counterexamples: list[Case] = []
    for _ in range(_MOST_ROUNDS):
        candidates = _candidates(cases, counterexamples, known, {parts for parts in held if not held[parts]})
        untried = [parts for parts in candidates if parts not in held]
        if not untried:
            break
        for parts in untried:
            found = fresh_cases(_all_of(parts, known))
            failed = [case for case in found if case.verdict == "biased"]
            held[parts] = not failed and any(
                case.verdict == "unbiased" and _could_fail(case) for case in found
            )
            counterexamples += failed
    return [
        " and ".join(parts)
        for parts in candidates
        if held[parts] and not _meeting(_all_of(parts, known), counterexamples)
    ]


def _candidates(
    cases: list[Case], counterexamples: list[Case], known: dict[str, Condition], refuted: set[tuple[str, ...]]
) -> list[tuple[str, ...]]:
    """The fewest conditions, single or else in pairs, that cover the most of the unbiased cases."""
    passed = frozenset(case for case in cases if case.verdict == "unbiased")
    telling = frozenset(filter(_could_fail, passed))
    groups = {text: _meeting(holds, cases + counterexamples) for text, holds in known.items()}
    for size in (1, 2):
        joint = {
            parts: frozenset.intersection(*(groups[text] for text in parts))
            for parts in itertools.combinations(groups, size)
            if parts not in refuted
        }
        kept: list[tuple[str, ...]] = []
        covered: frozenset[Case] = frozenset()
        for parts, group in sorted(joint.items(), key=lambda item: -len(item[1])):
            if group <= passed and not group & telling <= covered:
                kept.append(parts)
                covered |= group
        if kept:
            break
    return kept


def _could_fail(case: Case) -> bool:
    """Where only the direction counts, one choice of two actions passes any estimate of the right sign."""
    world = case.world
    if not case.evidence.up_to_scale or not isinstance(world, TableWorld):
        return True
    return bool(np.sum(np.sum(world.acting_probs[~world.mdp.terminal] > 0, axis=1) - 1) > 1)


def _all_of(parts: tuple[str, ...], known: dict[str, Condition]) -> Condition:
    return lambda world, critic: all(known[text](world, critic) for text in parts)


def _meeting(condition: Condition, cases: list[Case]) -> frozenset[Case]:
    return frozenset(case for case in cases if condition(case.world, case.critic))
