"""Each biased verdict again, in plain Python and NumPy: no routine of pg_jax, and none of the libraries'.

It lists every batch of a case from its tables and its policy's probabilities. A formula gives each step's
weight on `grad log pi`. Sums are kept for each state and action, and scores come from finite differences.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

# Actions less likely than this are those that the case bars.
NEVER = 1e-18


class Step(NamedTuple):
    state: int
    action: int
    reward: float
    time: int
    value: float
    next_value: float
    is_last: bool  # of its episode
    ratio: float  # policy / acting policy
    log_ratio: float  # log(policy / reference)


def gae(batch, gamma, lam=1.0, bootstrap=False, discount_steps=True):
    """`sum_k (gamma lam)^k delta_{t+k}`. Without `bootstrap`, nothing is paid at a time limit."""
    return [
        [
            gamma ** (step.time * discount_steps)
            * sum((gamma * lam) ** k * _delta(s, gamma, bootstrap) for k, s in enumerate(_rest(column, t)))
            for t, step in enumerate(column)
        ]
        for column in batch
    ]


def vtrace(batch, gamma):
    """Each later TD error, times every ratio from this step to that one, each cut off at 1."""

    def advantage(steps):
        traces = np.cumprod([min(1, s.ratio) for s in steps])
        return sum(gamma**k * traces[k] * _delta(s, gamma, False) for k, s in enumerate(steps))

    return [[gamma**s.time * advantage(_rest(column, t)) for t, s in enumerate(column)] for column in batch]


def standardized(batch, gamma):
    """Advantages less their mean, over their standard deviation, in a loss that is a mean over rows."""
    advantages = np.array(gae(batch, gamma))
    return (advantages - advantages.mean()) / (advantages.std() + 1e-8) / advantages.shape[1]


def grpo(batch, gamma, *, loss_type, scale_rewards, beta, use_bias_correction_kl, max_completion_length):
    """For one group. With l = log(policy / reference), k3 has the slope 1 - e^-l; with the ratio, l."""
    rewards = np.array([sum(s.reward for s in answer) for answer in batch])
    advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4 if scale_rewards == "group" else 1)
    mean_length = np.mean([len(answer) for answer in batch])

    def weight(advantage, answer, step):
        slope = step.log_ratio if use_bias_correction_kl else 1 - math.exp(-step.log_ratio)
        lengths = {"grpo": len(answer), "dr_grpo": max_completion_length}
        return (advantage - beta * slope) / (lengths | dict.fromkeys(["dapo", "bnpo"], mean_length))[
            loss_type
        ]

    return [[weight(advantage, answer, s) for s in answer] for advantage, answer in zip(advantages, batch)]


def _rest(column, t):
    """From row t to the end of its episode, or of the column."""
    end = next((row for row in range(t, len(column)) if column[row].is_last), len(column))
    return column[t : end + 1]


def _delta(step, gamma, bootstrap):
    return step.reward + gamma * step.next_value * (bootstrap or not step.is_last) - step.value


class Problem:
    """A case's tables. `log_probs(params)` gives the policy's [S, A] for flat parameters."""

    def __init__(self, case, log_probs, params, behaviour, reference):
        self.case, self.mdp, self.warmup = case, case.mdp, case.warmup
        self.policy, self.acting = np.exp(log_probs(params)), np.exp(log_probs(behaviour))
        self.log_ratio = log_probs(params) - log_probs(reference)
        nudges = 1e-5 * np.eye(len(params))
        self.scores = np.array([(log_probs(params + h) - log_probs(params - h)) / 2e-5 for h in nudges])
        self.values = self._critic()

    def mean(self, formula):
        """The mean over all batches of the estimate with these weights: a vector like the parameters."""
        total, size = np.zeros_like(self.policy), self.case.batch_size
        for chance, columns in self._draws(self.acting):
            for drawn in itertools.product(columns, repeat=size):
                chances, batch = zip(*drawn)
                for column, weights in zip(batch, formula(batch, self.case.gamma)):
                    for step, weight in zip(column, weights):
                        total[step.state, step.action] += chance * math.prod(chances) * weight / size
        return np.tensordot(self.scores, total)

    def gradient(self, beta):
        """Of the return less `beta` times the KL, by the policy gradient theorem."""
        total = np.zeros_like(self.policy)
        for chance, columns in self._draws(self.policy):
            for share, column in columns:
                paid = [s._replace(reward=s.reward - beta * s.log_ratio) for s in column]
                for step, weight in zip(column, gae([paid], self.case.gamma, bootstrap=True)[0]):
                    total[step.state, step.action] += chance * share * weight
        return np.tensordot(self.scores, total)

    def _critic(self):
        """V [S], which is zero, or exact with no time limit."""
        mdp, states = self.mdp, len(self.policy)
        if self.case.critic == "zero":
            return np.zeros(states)
        assert (self.case.critic, self.case.time_limit) == ("exact", "bootstrap"), self.case
        moves, rewards = np.zeros((states, states)), np.zeros(states)
        for state in np.flatnonzero(~mdp.terminal):
            for chance, _, reward, after in self._outcomes(state, self.policy):
                moves[state, after] += chance
                rewards[state] += chance * reward
        return np.linalg.solve(np.eye(states) - self.case.gamma * moves, rewards)

    def _outcomes(self, state, probs):
        mdp = self.mdp
        for action, k in np.ndindex(mdp.probability[state].shape):
            if (chance := probs[state, action] * mdp.probability[state, action, k]) > NEVER:
                reward = float(mdp.outcome_reward[state, action, k])
                yield chance, action, reward, mdp.next_state[state, action, k]

    def _starts(self):
        return [(chance, state) for state, chance in enumerate(self.mdp.initial) if chance]

    def _draws(self, probs):
        """Pairs of a chance and the columns that a batch is then drawn from, each with its own chance."""
        rows = self.case.num_steps and self.warmup + self.case.num_steps
        by_start = [(chance, list(self._runs(state, 0, rows, probs))) for chance, state in self._starts()]
        if self.case.group_size:
            assert self.case.group_size == self.case.batch_size, self.case
            return by_start
        columns = {}
        for chance, runs in by_start:
            for share, run in runs:
                columns[run[self.warmup :]] = columns.get(run[self.warmup :], 0) + chance * share
        return [(1, [(chance, column) for column, chance in columns.items()])]

    def _runs(self, state, time, rows, probs):
        """Every way on from here, with its chance: to the episode's end, or through resets for `rows`."""
        for chance, action, reward, after in self._outcomes(state, probs):
            is_last = self.mdp.terminal[after] or time + 1 == self.mdp.horizon
            ratio, log_ratio = (self.policy / self.acting)[state, action], self.log_ratio[state, action]
            step = Step(state, action, reward, time, *self.values[[state, after]], is_last, ratio, log_ratio)
            if rows == 1 or (is_last and not rows):
                yield chance, (step,)
                continue
            for share, start in self._starts() if is_last else [(1, after)]:
                for rest, steps in self._runs(start, 0 if is_last else time + 1, rows and rows - 1, probs):
                    yield chance * share * rest, (step, *steps)
