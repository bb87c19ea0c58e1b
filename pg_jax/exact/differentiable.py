"""The objective as one JAX expression, for callers' transformations and for derivatives of higher order."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax.checks import number
from pg_jax.exact import tables
from pg_jax.exact.chain import Chain, read_tail
from pg_jax.exact.environment import to_jax
from pg_jax.exact.policies import StatePolicy, all_logits
from pg_jax.precision import widen


def objective(policy: StatePolicy, params: Any, gamma: float, tail: Any = None, live: Any = None) -> Array:
    """J at `params`, which may be tracers. Call it under x64. `live` [S] is `Chain.live`, if known."""
    mdp, gamma, tail = policy.mdp, number("gamma", gamma, 0, 1), read_tail(policy.mdp, tail)
    if mdp.horizon is None:
        way_out = "Only a direct call of objective or gradient works at this size."
        tables.check_size("The dense system that JAX differentiates", mdp.num_states**2, way_out, 2**25)
    if live is None:
        # A traced policy cannot be inspected, so termination is checked with every action allowed.
        live = Chain(mdp, np.full(mdp.mean_reward.shape, 1 / mdp.num_actions), gamma).live
    logits = all_logits(policy.function, mdp.num_actions, params, widen(mdp.observation))
    probs = jax.nn.softmax(jnp.where(live[:, None], logits, 0)) * live[:, None]
    reward = jnp.sum(probs * to_jax(mdp.mean_reward), axis=1)
    if mdp.horizon is None:
        matrix = jnp.sum(probs[..., None] * mdp.transition, axis=1)
        return jnp.sum(
            to_jax(mdp.initial) * jnp.linalg.solve(jnp.eye(mdp.num_states) - gamma * matrix, reward)
        )
    chance = probs[..., None] * to_jax(mdp.probability)

    def backup(_: int, values: Array) -> Array:
        return reward + gamma * jnp.sum(chance * values[mdp.next_state], axis=(1, 2))

    return jnp.sum(to_jax(mdp.initial) * jax.lax.fori_loop(0, mdp.horizon, backup, jnp.asarray(tail)))
