"""Known mistakes, named only where the estimator's mean matches the mean that the mistake would give."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pg_jax._util.trees import flatten
from pg_jax.verification.methods.bounds import norm
from pg_jax.verification.problems.tabular import MOST_STEPS, TableWorld, at_times, exact_q
from pg_jax.verification.reporting.case import Case

MISSING_DISCOUNT = "missing gamma^t"
OWN_SAMPLE = "own sample in the baseline"
TIME_LIMIT = "time limit taken for an ending"
SEES_ACTION = "baseline that sees the action"
DIVIDED_AGAIN = "divided by the batch size again"

ADVICE = {
    MISSING_DISCOUNT: "Multiply the weights by batch.step_weight, and set discount_steps=True in a recipe.",
    "gamma^t applied twice": "batch.step_weight belongs on each weight once.",
    OWN_SAMPLE: "Leave each episode out of its own baseline, as leave_one_out does.",
    TIME_LIMIT: "Complete cut returns with batch.next_value, as pg.returns and batch.td_error do.",
    SEES_ACTION: "A baseline must be fixed before the action, or its mean added back with pg.Credit.",
    DIVIDED_AGAIN: "The weights are already averaged over the episodes.",
    "a sum over episodes, not a mean": "Divide by the batch size.",
    "wrong sign": "Return the direction that raises the objective, not the gradient of a loss.",
}

_MOST_ENTRIES = 2**22
_MATCH = 1e-5


class Expectations:
    """Means `E sum_t w_t psi_t` [P] in one tabular case, for weights given as `E[w_t | s, a]` [L, S, A]."""

    def __init__(self, case: Case) -> None:
        assert isinstance(case.world, TableWorld)
        self.case, self.world = case, case.world
        self.gradient, self.size = case.evidence.gradient, case.batch_size
        self.outputs, chain, _ = self.world.target(case.critic, case.time_limit)
        self.visits = np.array(list(itertools.islice(chain.visits_by_time(1.0), self.world.length)))
        self.times = np.arange(len(self.visits))
        self.discount = (self.world.gamma**self.times)[:, None, None]
        self.q = at_times(exact_q(chain), self.times)

    def of(self, weights: np.ndarray) -> np.ndarray:
        probs = self.world.probs
        total = np.sum(self.visits[:, :, None] * weights, axis=0)
        return flatten(self.world.at_states.pull_back(probs * (total - np.vecdot(probs, total)[:, None])))

    @functools.cached_property
    def action_baselines(self) -> np.ndarray:
        """[P, 8]: what each of some quantities that depend on the action would add as a weight."""
        mdp, probs = self.world.mdp, self.world.probs
        later = at_times(self.outputs["value"], self.times + 1)
        if self.case.time_limit == "terminal":
            later = later * (self.times + 1 != mdp.horizon)[:, None]
        next_value = (mdp.matrix @ later.T).T.reshape(self.q.shape)
        q_critic = at_times(self.outputs.get("q_values", 0 * self.q), self.times)
        action, log_probs = np.arange(mdp.num_actions), np.log(np.where(probs > 0, probs, 1))
        parts = [q_critic, next_value, self.world.gamma * next_value, mdp.mean_reward]
        parts += [probs, log_probs, action == 0, action]
        return np.column_stack([self.of(self.discount * part) for part in parts])


class Mistake(NamedTuple):
    """`with_exact_critic`: it is named even if it matches only there, as in a GAE that has it."""

    name: str
    mean: Callable[[Expectations], np.ndarray]
    with_exact_critic: bool = True


_MISTAKES = (
    Mistake(MISSING_DISCOUNT, lambda e: e.of(e.q)),
    Mistake("gamma^t applied twice", lambda e: e.of(e.discount**2 * e.q)),
    Mistake(OWN_SAMPLE, lambda e: (1 - 1 / e.size) * e.gradient),
    Mistake(OWN_SAMPLE, lambda e: e.gradient - e.of(e.discount**2 * e.q) / e.size),  # the mean of G_0
    Mistake(TIME_LIMIT, lambda e: e.world.gradient("zero", "terminal")),
    Mistake(DIVIDED_AGAIN, lambda e: e.gradient / e.size),
    Mistake("a sum over episodes, not a mean", lambda e: e.gradient * e.size),
    Mistake("wrong sign", lambda e: -e.gradient),
    *(Mistake(SEES_ACTION, lambda e, i=i: e.gradient - e.action_baselines[:, i], False) for i in range(4)),  # type: ignore[misc]
)


def mistakes_in(cases: list[Case]) -> list[str]:
    """The known mistakes that account for the means of `cases`, which share a target."""
    usable = [case for case in cases if _can_predict(case)]
    if not any(case.verdict == "biased" for case in usable):
        return []
    everywhere = [Expectations(case) for case in usable]
    exact = [each for each in everywhere if each.case.critic == "exact"]
    names = [
        mistake.name
        for mistake in _MISTAKES
        if _matches(everywhere, mistake.mean) or (mistake.with_exact_critic and _matches(exact, mistake.mean))
    ]
    if not names and _matches_some_action_baseline(everywhere):
        names = [SEES_ACTION]
    # At B = 2 these two have the same mean, and the first is far more common.
    return [name for name in dict.fromkeys(names) if name != DIVIDED_AGAIN or OWN_SAMPLE not in names]


def _can_predict(case: Case) -> bool:
    world = case.world
    if not isinstance(world, TableWorld) or world.off_policy or not case.evidence.is_finite:
        return False
    return world.length <= MOST_STEPS and world.length * world.probs.size <= _MOST_ENTRIES


def _matches(group: list[Expectations], mean: Callable[[Expectations], np.ndarray]) -> bool:
    """Every mean is the predicted one, and in some case that is told clearly apart from the gradient."""
    told_apart = False
    for each in group:
        found, predicted = each.case.evidence, mean(each)
        slack = found.radius + _MATCH * max(found.unit, norm(predicted))
        if not norm(found.mean - predicted) <= slack:
            return False
        told_apart |= each.case.verdict == "biased" and found.bias > 3 * slack
    return told_apart


def _matches_some_action_baseline(group: list[Expectations]) -> bool:
    """One mixture of `action_baselines` is the bias in all cases. One MDP alone would fit by chance."""
    if len({each.world for each in group}) < 3:
        return False
    design = np.vstack([each.action_baselines / each.case.evidence.unit for each in group])
    bias = np.concatenate(
        [(each.case.evidence.mean - each.gradient) / each.case.evidence.unit for each in group]
    )
    lengths = np.maximum(np.linalg.norm(design, axis=0), 1e-9)
    mixture = np.linalg.lstsq(design / lengths, bias)[0] / lengths
    return _matches(group, lambda e: e.gradient + e.action_baselines @ mixture)
