"""An oracle that shares no code with pg_jax: every episode by recursion, and gradients by a complex step."""

import itertools
from typing import NamedTuple

import jax
import numpy as np


class Episode(NamedTuple):
    probability: complex
    states: tuple
    actions: tuple
    rewards: tuple
    log_probs: tuple

    def paid(self, gamma):
        return sum(gamma**t * reward for t, reward in enumerate(self.rewards))


def log_softmax(logits):
    return logits - np.log(np.sum(np.exp(logits)))


def every_episode(mdp, logits_after):
    """`logits_after(states)` is the policy, given all states of the episode so far."""

    def onward(episode):
        state = episode.states[-1]
        if mdp.terminal[state] or len(episode.actions) == mdp.horizon:
            yield episode
            return
        log_probs = log_softmax(logits_after(episode.states))
        for (action, outcome), chance in np.ndenumerate(mdp.probability[state]):
            if chance > 0:
                yield from onward(
                    Episode(
                        episode.probability * np.exp(log_probs[action]) * chance,
                        (*episode.states, mdp.next_state[state, action, outcome]),
                        (*episode.actions, action),
                        (*episode.rewards, mdp.outcome_reward[state, action, outcome]),
                        (*episode.log_probs, log_probs[action]),
                    )
                )

    starts = (Episode(chance, (state,), (), (), ()) for state, chance in enumerate(mdp.initial) if chance > 0)
    return [episode for start in starts for episode in onward(start)]


def complex_step(function, params):
    """The gradient of a real-analytic function, exact to rounding: a pytree like `params`."""
    leaves, tree = jax.tree.flatten(params)
    slopes = [np.zeros(np.shape(leaf)) for leaf in leaves]
    for which, slope in enumerate(slopes):
        for index in np.ndindex(slope.shape):
            moved = [np.array(leaf, complex) for leaf in leaves]
            moved[which][index] += 1e-30j
            slope[index] = np.imag(function(tree.unflatten(moved))) / 1e-30
    return tree.unflatten(slopes)


def best_of(episodes, k, gamma, initial):
    """By listing all k-tuples of returns from each start."""
    total = 0
    for start in np.flatnonzero(initial):
        law = {}
        for episode in episodes:
            if episode.states[0] == start:
                law[episode.paid(gamma)] = (
                    law.get(episode.paid(gamma), 0) + episode.probability / initial[start]
                )
        for drawn in itertools.product(law, repeat=k):
            total += initial[start] * np.prod([law[paid] for paid in drawn]) * max(drawn)
    return total
