"""The exact mean and variance of one episode's estimate, by backward recursion, at any horizon."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from pg_jax._util.checks import InputError, choice, number
from pg_jax.exact.chain import Chain
from pg_jax.exact.models import tables
from pg_jax.exact.models.mdp import TabularMDP
from pg_jax.exact.policies import StatePolicy


class Moments(NamedTuple):
    """The `mean` of one episode's estimate, a pytree like the parameters, and the trace of its covariance."""

    mean: Any
    variance: float


@dataclass(frozen=True)
class VarianceParts:
    """The variance of a sum of step terms, as scalars. The first four fields add up to `total`.

    Attributes:
        state: From which state each step is in. No baseline changes it.
        action: From the action, given the state. It is all that an action-dependent baseline can remove.
        future: From the rest of the episode, given the state and the action.
        between_steps: The covariances between the terms of different steps. It may be negative.
    """

    state: float
    action: float
    future: float
    between_steps: float
    total: float


def moments(
    mdp: TabularMDP,
    policy: Any,
    params: Any,
    *,
    gamma: float,
    values: Any = None,
    lam: float = 1.0,
    time_limit: str = "terminal",
    discount_steps: bool = True,
    total_return: bool = False,
) -> Moments:
    """Mean and variance of `sum_t gamma^t psi_t A_t` for one episode.

    Here `A_t = sum_l (gamma lam)^l delta_{t+l}`. The mean of B episodes has this variance over B.

    Args:
        values: The critic in the TD errors: [S], [H + 1, S], or None for 0. Terminal states count as 0.
        lam: 1 is reward-to-go less the baseline `values`, 0 is the TD error, and between them lies GAE.
        time_limit: "terminal" takes the critic as 0 at the horizon; "bootstrap" completes returns with it.
        discount_steps: False leaves out `gamma^t`.
        total_return: Weight every score by the whole return `G_0` instead, with no baseline.
    """
    recursion = Recursion(StatePolicy(mdp, policy, params), gamma, values, lam, time_limit, discount_steps)
    if not total_return:
        return recursion.moments(recursion.advantage_step, recursion.step_rate)
    if recursion.lam != 1:
        raise InputError("total_return=True weights by the whole return, so lam must be 1.")
    recursion.chain.require_ending("The total return weights every score in full, so it")
    return recursion.moments(recursion.total_return_step, 1.0)


def variance_parts(
    mdp: TabularMDP,
    policy: Any,
    params: Any,
    *,
    gamma: float,
    values: Any = None,
    lam: float = 1.0,
    time_limit: str = "terminal",
    discount_steps: bool = True,
) -> VarianceParts:
    """The variance of `moments` as scalars: split at each step by the law of total variance, and summed."""
    recursion = Recursion(StatePolicy(mdp, policy, params), gamma, values, lam, time_limit, discount_steps)
    chain, scores, rate = recursion.chain, recursion.scores, recursion.step_rate
    levels, total = [], 0.0
    for level in recursion.levels(recursion.advantage_step, rate):
        levels.append((level["A|a"], level["AA|a"]))
        total = recursion.summary(level).variance
    steps = repeat(levels[0]) if mdp.horizon is None else reversed(levels)
    state = action = future = 0.0
    for time, (visits, (first, second)) in enumerate(zip(chain.visits_by_time(1.0), steps)):
        weight = rate ** (2 * time)
        if mdp.horizon is None and weight * visits.sum() < 1e-20:
            break
        left, right = scores.expect(first, scores.left), scores.expect(first, scores.right)
        given_state = visits @ np.vecdot(left, right)
        given_action = visits @ np.vecdot(chain.probs, scores.squares * first**2)
        state += weight * (given_state - (visits @ left) @ (visits @ right))
        action += weight * (given_action - given_state)
        future += weight * (visits @ np.vecdot(chain.probs, scores.squares * second) - given_action)
    return VarianceParts(*map(float, (state, action, future, total - state - action - future, total)))


class Scores:
    """The scores psi [S, A, P] in coordinates that keep a recursion small.

    Sums of scores are carried as sums of `right`, and `left[s, a] @ sum` is their product with psi(s, a).
    Where there are more parameters than scores, these are coefficients and the Gram matrix.
    """

    def __init__(self, policy: StatePolicy, probs: np.ndarray) -> None:
        self.probs, self.params = probs, policy.params
        self.left = self.right = policy.scores(probs)
        self.squares = np.vecdot(self.left, self.right)
        self.basis = None
        if self.params.size > probs.size:
            self.basis = self.left.reshape(probs.size, -1)
            self.left = (self.basis @ self.basis.T).reshape(*probs.shape, -1)
            self.right = np.eye(probs.size).reshape(self.left.shape)

    def expect(self, weights: np.ndarray, side: np.ndarray) -> np.ndarray:
        """`E_a[weights * psi]` [S, N] for weights [S, A], in the coordinates of `side`."""
        return ((self.probs * weights)[:, None] @ side)[:, 0]

    def to_flat(self, carried: np.ndarray) -> np.ndarray:
        """A carried sum as a vector [P]."""
        return carried if self.basis is None else carried @ self.basis


class Level(dict[str, np.ndarray]):
    """Moments of each state at one time, by name. `later` holds those one step on.

    With no horizon the two are the same, and each moment is a linear solve given those settled before it.
    """

    def __init__(self, chain: Chain, later: dict[str, np.ndarray] | None) -> None:
        self.chain, self._later = chain, later

    @property
    def later(self) -> dict[str, np.ndarray]:
        """The moments one step on."""
        return self if self._later is None else self._later

    def settle(self, name: str, source: np.ndarray, rate: float) -> None:
        """Set the moment x that obeys `x = source + rate * E x'`."""
        if self._later is None:
            self[name] = self.chain.solve(source, rate)
        else:
            self[name] = source + rate * (self.chain.matrix @ self._later.get(name, np.zeros_like(source)))


class Recursion:
    """One backward step for each kind of estimate Y. Moments are named by their factors: "AY" is E[A Y]."""

    def __init__(
        self,
        policy: StatePolicy,
        gamma: float,
        values: Any,
        lam: float,
        time_limit: str,
        discount_steps: bool,
    ) -> None:
        self.lam = number("lam", lam, 0, 1)
        self.bootstrap = choice("time_limit", time_limit, ["terminal", "bootstrap"]) == "bootstrap"
        self.mdp, self.chain = policy.mdp, policy.chain(gamma)
        self.values = _read_values(self.mdp, values)
        self.step_rate = self.chain.gamma if discount_steps else 1.0
        if not discount_steps:
            self.chain.require_ending("discount_steps=False")
        self.scores = Scores(policy, self.chain.probs)

    def critic(self, time: int) -> np.ndarray:
        """The critic [S] at `time`."""
        if time == self.mdp.horizon and not self.bootstrap:
            return np.zeros(self.mdp.num_states)
        return self.values if self.values.ndim == 1 else self.values[time]

    def levels(self, step: Callable[[Level, int], None], rate: float) -> Iterator[Level]:
        """The moments at each time, from the last that an episode can reach back to 0."""
        if self.mdp.horizon is None:
            level = Level(self.chain, None)
            step(level, 0)
            yield level
            return
        length = max(1, sum(1 for _ in self.chain.visits_by_time(rate)))
        vector, tail = np.zeros((self.mdp.num_states, self.scores.right.shape[2])), self.critic(length)
        later = dict.fromkeys(("A", "AA", "ZZ", "GZZ"), 0 * tail) | {"G": tail, "GG": tail**2}
        later |= dict.fromkeys(("Y", "AY", "GGZ"), vector)
        for time in reversed(range(length)):
            level = Level(self.chain, later)
            step(level, time)
            yield level
            later = dict(level)

    def moments(self, step: Callable[[Level, int], None], rate: float) -> Moments:
        """The moments of the estimate from the start of an episode."""
        for level in self.levels(step, rate):
            first = level
        return self.summary(first)

    def summary(self, level: Level) -> Moments:
        """The moments of the estimate if an episode began at this level."""
        mean = self.scores.to_flat(self.mdp.initial @ level["Y"])
        variance = max(0.0, float(self.mdp.initial @ level["YY"] - mean @ mean))
        return Moments(self.scores.params.unravel(mean), variance)

    def advantage_step(self, now: Level, time: int) -> None:
        """`Y = psi A + step_rate Y'`, with `A = delta + gamma lam A'`."""
        mdp, scores, beta = self.mdp, self.scores, self.step_rate
        trace = self.chain.gamma * self.lam
        delta = mdp.outcome_reward + self.chain.gamma * self.critic(time + 1)[mdp.next_state]
        delta = delta - self.critic(time)[:, None, None]
        now["A|a"], now["AA|a"] = self._settle_powers(now, "A", delta, trace)
        now.settle("Y", scores.expect(now["A|a"], scores.right), beta)
        by_delta = self.ahead(now.later["Y"], delta)
        now.settle("AY", scores.expect(now["AA|a"], scores.right) + beta * self._mean(by_delta), beta * trace)
        cross = np.vecdot(scores.left, by_delta + trace * self.ahead(now.later["AY"]))
        now.settle("YY", self._mean(scores.squares * now["AA|a"] + 2 * beta * cross), beta**2)

    def total_return_step(self, now: Level, time: int) -> None:
        """`Y = G Z`, with `G = r + gamma G'` and `Z = psi + Z'`, whose mean is 0."""
        scores, gamma, reward = self.scores, self.chain.gamma, self.mdp.outcome_reward
        first, second = self._settle_powers(now, "G", reward, gamma)
        now.settle("Y", scores.expect(first, scores.right), gamma)
        by_reward = 2 * gamma * self.ahead(now.later["Y"], reward)
        now.settle("GGZ", scores.expect(second, scores.right) + self._mean(by_reward), gamma**2)
        now.settle("ZZ", self._mean(scores.squares), 1.0)
        source = scores.squares * first + 2 * gamma * np.vecdot(scores.left, self.ahead(now.later["Y"]))
        now.settle("GZZ", self._mean(source + self.ahead(now.later["ZZ"], reward)), gamma)
        cross = np.vecdot(scores.left, by_reward + gamma**2 * self.ahead(now.later["GGZ"]))
        rest = self.ahead(now.later["ZZ"], reward**2) + 2 * gamma * self.ahead(now.later["GZZ"], reward)
        now.settle("YY", self._mean(scores.squares * second + 2 * cross + rest), gamma**2)

    def ahead(self, moment: np.ndarray, factor: np.ndarray | float = 1.0) -> np.ndarray:
        """`E[factor * moment(s') | s, a]` [S, A, ...] for a factor [S, A, K] and a moment [S, ...]."""
        mdp = self.mdp
        if moment.ndim == 1:
            return np.vecdot(mdp.probability * factor, moment[mdp.next_state])
        return (mdp.weighted(mdp.probability * factor) @ moment).reshape(*self.chain.probs.shape, -1)

    def _settle_powers(
        self, now: Level, name: str, term: np.ndarray, rate: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Settle E X and E X^2 for `X = term + rate X'`, and return both given the action: [S, A]."""
        first = np.vecdot(self.mdp.probability, term)
        now.settle(name, self._mean(first), rate)
        second = np.vecdot(self.mdp.probability, term**2) + 2 * rate * self.ahead(now.later[name], term)
        now.settle(2 * name, self._mean(second), rate**2)
        return first + rate * self.ahead(now.later[name]), second + rate**2 * self.ahead(now.later[2 * name])

    def _mean(self, by_action: np.ndarray) -> np.ndarray:
        return np.einsum("sa,sa...->s...", self.chain.probs, by_action)


def _read_values(mdp: TabularMDP, values: Any) -> np.ndarray:
    if values is None:
        return np.zeros(mdp.num_states)
    shapes = [(mdp.num_states,)] + ([] if mdp.horizon is None else [(mdp.horizon + 1, mdp.num_states)])
    return tables.finite("values", np.where(mdp.terminal, 0, tables.array("values", values, *shapes)))
