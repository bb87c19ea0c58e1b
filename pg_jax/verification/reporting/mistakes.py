"""Known mistakes, named only where the estimator's mean matches the mean that the mistake would give."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pg_jax.exact.segments import at_times
from pg_jax.types import EpisodeObjective
from pg_jax.verification.methods.bounds import norm
from pg_jax.verification.problems.battery_mdps import RANDOM
from pg_jax.verification.problems.tabular import MOST_STEPS, TableWorld, can_list
from pg_jax.verification.reporting import segment_mistakes
from pg_jax.verification.reporting.case import Case

MISSING_DISCOUNT = "missing gamma^t"
OWN_SAMPLE = "own sample in the baseline"
TIME_LIMIT = "time limit taken for an ending"
SEES_ACTION = "baseline that sees the action"
DIVIDED_AGAIN = "divided by the batch size again"
OVER_ROWS, OVER_ROWS_AND_COLUMNS = "a stray factor 1/T", "a stray factor 1/T, and 1/B again"
SCALES = {OWN_SAMPLE, DIVIDED_AGAIN, OVER_ROWS, OVER_ROWS_AND_COLUMNS}

ADVICE = {
    MISSING_DISCOUNT: "Multiply the weights by batch.step_weight, and set discount_steps=True in a recipe.",
    "gamma^t applied twice": "batch.step_weight belongs on each weight once.",
    OWN_SAMPLE: "Leave each episode out of its own baseline, as leave_one_out does.",
    TIME_LIMIT: "Complete cut returns with batch.next_value, as pg.returns and batch.td_error do.",
    SEES_ACTION: "A baseline must be fixed before the action, or its mean added back with pg.Credit.",
    DIVIDED_AGAIN: "The weights are already averaged over the episodes.",
    OVER_ROWS: "Sum over the T rows, and average over the B columns alone: .sum(0).mean(), not .mean().",
    OVER_ROWS_AND_COLUMNS: "Weights are summed over the T rows, and are already averaged over the B columns.",
    "a sum over episodes, not a mean": "Divide by the batch size.",
    "wrong sign": "Return the direction that raises the objective, not the gradient of a loss.",
    **segment_mistakes.ADVICE,
}

_MOST_ENTRIES = 2**22
_MATCH = 1e-5


class Expectations:
    """What some mistakes would make of the plain return's mean [P], in one tabular world with one critic."""

    def __init__(self, world: TableWorld, critic: str, time_limit: str) -> None:
        self._world, self._time_limit, self._outputs = world, time_limit, world.outputs(critic, time_limit)
        self._visits, weighted_q = world.by_time(critic, time_limit)
        self._times = np.arange(len(self._visits))
        self.sound = world.reference_mean(critic, time_limit)
        self.undiscounted = world.mean_of(weighted_q.sum(axis=0))
        self.discounted_twice = world.mean_of(np.tensordot(world.gamma ** (2 * self._times), weighted_q, 1))

    @functools.cached_property
    def action_baselines(self) -> np.ndarray:
        """[P, 8]: what each of some quantities that depend on the action would add as a weight."""
        world, times = self._world, self._times
        mdp, probs = world.mdp, world.probs
        later = at_times(self._outputs["value"], times + 1)
        if self._time_limit == "terminal":
            later = later * (times + 1 != mdp.horizon)[:, None]
        next_value = (mdp.matrix @ later.T).T.reshape(len(times), *probs.shape)
        q_critic = at_times(self._outputs.get("q_values", 0 * next_value), times)
        action, log_probs = np.arange(mdp.num_actions), np.log(np.where(probs > 0, probs, 1))
        parts = [q_critic, next_value, world.gamma * next_value, mdp.mean_reward]
        parts += [probs, log_probs, action == 0, action]
        visits = (world.gamma ** times[:, None] * self._visits)[:, :, None]
        return np.column_stack(
            [world.mean_of(np.sum(visits * part * np.ones_like(probs), axis=0)) for part in parts]
        )


def _expected(case: Case) -> Expectations:
    world, key = case.world, (Expectations, case.critic, case.time_limit)
    assert isinstance(world, TableWorld)
    if key not in world.memo:
        world.memo[key] = Expectations(world, *key[1:])
    return world.memo[key]


def _compared(case: Case) -> int:
    return case.group_size or case.batch_size


def _rows(case: Case) -> int:
    assert isinstance(case.world, TableWorld)
    return case.world.listed_rows if can_list(case.world) else case.world.rows


def _over_rows_and_columns(case: Case, expected: Expectations) -> np.ndarray:
    # With one row, it is only the mistake of dividing by B.
    return expected.sound / (_rows(case) * case.batch_size if _rows(case) > 1 else 1)


def _without_tail(case: Case, expected: Expectations) -> Any:
    # On segments it would also match one that has no tail at a cut, which is another mistake.
    return expected.sound if case.world.collector.resets else case.world.reference_mean("zero", "terminal")


class Mistake(NamedTuple):
    """`with_exact_critic`: it is named even if it matches only there, as in a GAE that has it."""

    name: str
    mean: Callable[[Case, Expectations], np.ndarray]
    with_exact_critic: bool = True


_MISTAKES = (
    Mistake(MISSING_DISCOUNT, lambda _, e: e.undiscounted),
    Mistake("gamma^t applied twice", lambda _, e: e.discounted_twice),
    Mistake(OWN_SAMPLE, lambda case, e: (1 - 1 / _compared(case)) * e.sound),
    Mistake(OWN_SAMPLE, lambda case, e: e.sound - e.discounted_twice / _compared(case)),  # the mean of G_0
    Mistake(TIME_LIMIT, _without_tail),
    Mistake(DIVIDED_AGAIN, lambda case, e: e.sound / case.batch_size),
    Mistake(OVER_ROWS, lambda case, e: e.sound / _rows(case)),
    Mistake(OVER_ROWS_AND_COLUMNS, _over_rows_and_columns),
    Mistake("a sum over episodes, not a mean", lambda case, e: e.sound * case.batch_size),
    Mistake("wrong sign", lambda _, e: -e.sound),
    *(Mistake(SEES_ACTION, lambda _, e, i=i: e.sound - e.action_baselines[:, i], False) for i in range(4)),  # type: ignore[misc]
)


def mistakes_in(cases: list[Case]) -> list[str]:
    """The known mistakes that account for the means of `cases`, which share a target and a kind of batch."""
    # The biased ones come first, since most mistakes fail at the first of them.
    everywhere = sorted(
        (
            case
            for case in cases
            if can_predict(case) and not isinstance(case.world.objective, EpisodeObjective)
        ),
        key=lambda case: case.verdict != "biased",
    )
    if not any(case.verdict == "biased" for case in everywhere):
        return []
    exact = [case for case in everywhere if case.critic == "exact"]
    names = [
        mistake.name
        for mistake in _MISTAKES
        if _matches(everywhere, mistake.mean) or (mistake.with_exact_critic and _matches(exact, mistake.mean))
    ]
    if not names and _matches_some_action_baseline(everywhere):
        names = [SEES_ACTION]
    return list(dict.fromkeys(names))


def can_predict(case: Case) -> bool:
    """Whether the means of other estimators can be worked out, and soon, where this case was found."""
    world = case.world
    if not isinstance(world, TableWorld) or world.off_policy or not case.evidence.is_finite:
        return False
    return world.length <= MOST_STEPS and world.length * world.probs.size <= _MOST_ENTRIES


def _matches(cases: list[Case], mean: Callable[[Case, Expectations], np.ndarray]) -> bool:
    """Every mean is the predicted one, and in some case that is told clearly apart from a sound one."""
    told_apart = False
    for case in cases:
        found, expected = case.evidence, _expected(case)
        predicted = mean(case, expected)
        slack = found.radius + _MATCH * max(found.unit, norm(predicted))
        if not norm(found.mean - predicted) <= slack:
            return False
        told_apart |= case.verdict == "biased" and norm(found.mean - expected.sound) > 3 * slack
    return told_apart


def _matches_some_action_baseline(cases: list[Case]) -> bool:
    """One mixture of `action_baselines` is the bias in all cases. One MDP alone would fit by chance."""
    fitted = [case for case in cases if not case.name.startswith(RANDOM)]
    if len({case.name for case in fitted}) < 3:
        return False
    design = np.vstack([_expected(case).action_baselines / case.evidence.unit for case in fitted])
    bias = np.concatenate(
        [(case.evidence.mean - _expected(case).sound) / case.evidence.unit for case in fitted]
    )
    lengths = np.maximum(np.linalg.norm(design, axis=0), 1e-9)
    mixture = np.linalg.lstsq(design / lengths, bias)[0] / lengths
    return _matches(cases, lambda _, e: e.sound + e.action_baselines @ mixture)
