"""Slow, plain answers that share no code with pg_jax.exact."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import pg_jax as pg


def linear_policy(params, obs):
    return pg.Categorical(obs @ params)


def network_policy(params, obs):
    return pg.Categorical(jnp.tanh(obs @ params["hidden"]) @ params["out"])


def network_params(seed, features=2, width=3, actions=2):
    rng = np.random.default_rng(seed)
    return {"hidden": rng.normal(size=(features, width)), "out": rng.normal(size=(width, actions))}


def numpy_probs(params, obs):
    weights = np.exp(np.tanh(obs @ params["hidden"]) @ params["out"])
    return weights / weights.sum(axis=1, keepdims=True)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def complex_step(function, params):
    """The gradient of an analytic NumPy function, free of cancellation: Im f(x + ih) / h."""
    slopes = []
    for name in sorted(params):
        for index in np.ndindex(params[name].shape):
            moved = params[name].astype(complex)
            moved[index] += 1e-30j
            slopes.append(np.imag(function(params | {name: moved})) / 1e-30)
    return np.array(slopes)


def iterated_values(transition, reward, terminal, probs, gamma, steps, tail=0.0):
    values = np.where(terminal, 0, tail)
    for _ in range(steps):
        values = np.where(terminal, 0, (probs * (transition * (reward + gamma * values)).sum(2)).sum(1))
    return values


def probs_and_scores(mdp, params):
    with jax.enable_x64():
        vector, unravel = ravel_pytree(params)
        log_probs = lambda x: jax.nn.log_softmax(network_policy(unravel(x), mdp.observation).logits)  # noqa: E731
        return numpy_probs(params, mdp.observation), np.asarray(jax.jit(jax.jacfwd(log_probs))(vector))


def episodes(mdp, probs):
    """Every (probability, [(state, action, reward, next state), ...])."""

    def extend(chance, steps, state):
        if mdp.terminal[state] or len(steps) == mdp.horizon:
            yield chance, steps
            return
        for action, outcome in zip(*np.nonzero(mdp.probability[state])):
            index = (state, action, outcome)
            step = (state, action, mdp.outcome_reward[index], mdp.next_state[index])
            yield from extend(chance * probs[state, action] * mdp.probability[index], [*steps, step], step[3])

    return [
        episode for start in np.flatnonzero(mdp.initial) for episode in extend(mdp.initial[start], [], start)
    ]
