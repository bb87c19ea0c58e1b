"""How often the sampling test calls a sound estimator biased: python experiments/false_alarms.py [NAME ...]

Each setting is run with 1,000 seeds at 1,000 episodes, where rare outcomes are often missed altogether. It is
run at the default level and at the loosest one, where a test that is too eager would show.
"""

import sys

import numpy as np

import pg_jax as pg
from pg_jax.collect.collectors import Episodes
from pg_jax.verification.methods.compiled import CompiledEstimator
from pg_jax.verification.methods.job import Job, Options
from pg_jax.verification.methods.sampling import sample_batches
from pg_jax.verification.problems.reading import read_subject

REPEATS, EPISODES, LEVELS = 1000, 1000, (0.001, 0.2)


def lottery(chance):
    """One arm pays 0.1, and the other pays 1 / chance with that chance."""
    probability, reward = [[[1, 0], [1 - chance, chance]]], [[[0.1, 0], [0, 1 / chance]]]
    return pg.TabularMDP.from_outcomes(np.zeros((1, 2, 2), int), probability, reward, [1], horizon=1)


def lock(length):
    """Only a run of `length` right actions pays; a wrong one ends the episode."""
    next_state = np.minimum(np.column_stack([np.full(length + 1, length), np.arange(length + 1) + 1]), length)
    reward = np.zeros((length + 1, 2))
    reward[length - 1, 1] = 1
    states = np.eye(length + 1)
    return pg.TabularMDP(states[next_state], reward, states[0], terminal=states[-1] > 0)


DENSE = pg.exact.random_mdp(0, num_states=4, num_terminal=1, horizon=4)
BANDIT = pg.TabularMDP(np.ones((1, 2, 1)), [[1, 3]], [1], horizon=1)
# name: estimator, critic, MDP, policy, parameters
SETTINGS = {
    "dense": ("leave_one_out", "zero", DENSE, None, None),
    "network": ("baseline", "wrong", DENSE, pg.SoftmaxPolicy(3, hidden=(32, 32)), None),
    "rare-reward": ("reward_to_go", "zero", lottery(1e-3), None, None),
    "rare-reward-critic": ("q_value", "exact", lottery(1e-3), None, None),
    "rare-state": ("gae", "exact", lock(10), None, None),
    "rare-action": ("baseline", "wrong", BANDIT, None, np.array([[7.0, 0.0]])),
    "randomised": ("geometric_horizon", "zero", DENSE, None, None),
}


def false_alarms(estimator, critic, mdp, policy, params):
    # This is what `verify` runs for one case, without the other critics and targets that it also prints.
    world = read_subject(mdp, policy, params).world(gamma=0.9, collector=Episodes(2))
    job = Job(CompiledEstimator(pg.estimators.as_estimator(estimator)), critic, "terminal")

    def accuses(level, seed):
        (found,) = sample_batches(world, [job], Options(level=level, episodes=EPISODES, seed=seed))
        return found.verdict(None) == "biased"

    return {level: sum(accuses(level, seed) for seed in range(REPEATS)) for level in LEVELS}


if __name__ == "__main__":
    for name in sys.argv[1:] or SETTINGS:
        counts = false_alarms(*SETTINGS[name])
        print(
            f"{name:20}",
            *(f"level {level}: {count} of {REPEATS}" for level, count in counts.items()),
            sep="   ",
        )
