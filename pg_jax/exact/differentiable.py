"""The objective as one JAX expression, for callers' transformations and for derivatives of higher order."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from pg_jax._util.checks import number
from pg_jax._util.precision import widen
from pg_jax.exact.chain import Chain, read_tail
from pg_jax.exact.models import tables
from pg_jax.exact.policies import StatePolicy, all_logits
from pg_jax.limits import check_horizon
from pg_jax.types import Policy


class Objective(struct.PyTreeNode):
    """J as a function of the parameters, under x64. Its tables are leaves, so new ones compile nothing.

    Attributes:
        live: [S], the states in which the policy acts.
        probability: [S, A, K] over `next_state`, or with no horizon [S, A, S].
    """

    policy: Policy = struct.field(pytree_node=False)
    horizon: int | None = struct.field(pytree_node=False)
    gamma: Any
    observation: Any
    live: Any
    initial: Any
    reward: Any
    next_state: Any
    probability: Any
    tail: Any

    @classmethod
    def of(cls, policy: StatePolicy, gamma: float, tail: Any = None) -> Self:
        mdp, gamma = policy.mdp, number("gamma", gamma, 0, 1)
        if mdp.horizon is None:
            way_out = "Only a direct call of objective or gradient works at this size."
            tables.check_size("The dense system that JAX differentiates", mdp.num_states**2, way_out, 2**25)
        # A traced policy cannot be inspected, so termination is checked with every action allowed.
        uniform = np.full(mdp.mean_reward.shape, 1 / mdp.num_actions)
        chain = Chain(mdp, uniform, gamma) if policy.params.traced else policy.chain(gamma)
        probability = mdp.transition if mdp.horizon is None else mdp.probability
        arrays = chain.live, mdp.initial, mdp.mean_reward, mdp.next_state, probability, read_tail(mdp, tail)
        # JAX remembers a NumPy array's precision by identity, so it gets copies.
        return cls(policy.function, mdp.horizon, gamma, widen(mdp.observation), *map(np.array, arrays))

    def __call__(self, params: Any) -> Array:
        check_horizon(self.horizon)
        live = self.live[:, None]
        logits = all_logits(self.policy, self.reward.shape[1], params, self.observation)
        probs = jax.nn.softmax(jnp.where(live, logits, 0)) * live
        reward, chance = jnp.sum(probs * self.reward, axis=1), probs[..., None] * self.probability

        def backup(_: int, values: Array) -> Array:
            return reward + self.gamma * jnp.sum(chance * values[self.next_state], axis=(1, 2))

        if self.horizon is None:
            values = jnp.linalg.solve(jnp.eye(len(live)) - self.gamma * jnp.sum(chance, axis=1), reward)
        else:
            values = jax.lax.fori_loop(0, self.horizon, backup, jnp.asarray(self.tail))
        return jnp.sum(values * self.initial)
