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
from pg_jax.exact.models.mdp import TabularMDP
from pg_jax.exact.policies import StatePolicy, all_logits
from pg_jax.limits import check_horizon
from pg_jax.types import EpisodeObjective, Objective, Policy, StepObjective, TableFunction


class Differentiable(struct.PyTreeNode):
    """J as a function of the parameters, under x64. Its tables are leaves, so new ones compile nothing.

    Attributes:
        live: [S], the states in which the policy acts.
        probability: [S, A, K] over `next_state`, or with no horizon [S, A, S].
        penalized: A `StepObjective`, or None.
        of_episodes: An `EpisodeObjective` on these tables, which takes the place of the return, or None.
        reference: The reference policy's log-probabilities [S, A], or None.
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
    penalized: StepObjective | None = None
    of_episodes: TableFunction | None = None
    reference: Any = None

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
        copies: list[Any] = [np.array(table) for table in arrays]
        return cls(policy.function, mdp.horizon, gamma, widen(mdp.observation), *copies)

    def aimed_at(self, objective: Objective | None, mdp: TabularMDP, reference: Any) -> Self:
        """The same with `objective` in place of the return. `mdp` is the one that it was made of."""
        if isinstance(objective, EpisodeObjective):
            of_episodes = objective.on(mdp, self.gamma, np.ones(mdp.mean_reward.shape, bool))
            return self.replace(of_episodes=of_episodes, reference=reference)
        return self.replace(penalized=objective, reference=reference)

    def logits(self, params: Any) -> Array:
        """[S, A], and 0 where the policy does not act."""
        logits = all_logits(self.policy, self.reward.shape[1], params, self.observation)
        return jnp.where(self.live[:, None], logits, 0)

    def __call__(self, params: Any) -> Array:
        check_horizon(self.horizon)
        live, logits, paid = self.live[:, None], self.logits(params), self.reward
        if self.of_episodes is not None:
            return self.of_episodes(jax.nn.log_softmax(logits), self.reference)
        probs = jax.nn.softmax(logits) * live
        if self.penalized is not None:
            tables = jax.nn.log_softmax(logits), self.reference
            paid -= self.penalized.penalty(*jax.tree.map(lambda x: jnp.where(probs > 0, x, 0), tables))
        reward, chance = jnp.sum(probs * paid, axis=1), probs[..., None] * self.probability

        def backup(_: int, values: Array) -> Array:
            return reward + self.gamma * jnp.sum(chance * values[self.next_state], axis=(1, 2))

        if self.horizon is None:
            values = jnp.linalg.solve(jnp.eye(len(live)) - self.gamma * jnp.sum(chance, axis=1), reward)
        else:
            values = jax.lax.fori_loop(0, self.horizon, backup, jnp.asarray(self.tail))
        return jnp.sum(values * self.initial)
