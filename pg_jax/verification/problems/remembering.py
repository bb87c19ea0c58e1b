"""A `TabularMDP` as a `World` for a policy or a critic with memory: its states are histories.

The target comes from each history as a whole. The estimate comes from a batch like training's, with plain
observations and the carry of its first row, through the same `unroll`.
"""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from pg_jax._util.precision import float64, widen
from pg_jax._xla.compiling import jit
from pg_jax._xla.tracing import keyed_on
from pg_jax.batch import Batch
from pg_jax.collect.assembly import with_policy
from pg_jax.collect.rollout import Trajectory
from pg_jax.exact.chain import Chain
from pg_jax.exact.histories import AfterHistory, Histories, History, carry_into, output_after
from pg_jax.networks import is_network
from pg_jax.networks.memory import Carry
from pg_jax.policy import unroll
from pg_jax.types import Observation, Params, Policy
from pg_jax.verification.problems.parameters import critic_function
from pg_jax.verification.problems.table_critics import Outputs, endless_values, predictions, read_tables
from pg_jax.verification.problems.tabular import TableWorld


@dataclasses.dataclass(eq=False)
class HistoryWorld(TableWorld):
    """`mdp` is `histories.mdp`. The exact and wrong critics know the history too."""

    histories: Histories = dataclasses.field(kw_only=True)

    def batch(self, trajectory: Trajectory, critic: str, time_limit: str) -> Batch:
        batch = super().batch(trajectory, critic, time_limit)
        if self.collector.resets:
            batch = batch.replace(carry=jax.tree.map(lambda x: x[trajectory.steps.obs[:1]], self._carries))
        with float64(), keyed_on(self.code):
            return _replayed(self.function, self.params, batch)

    @property
    def _of_state(self) -> Policy:
        return AfterHistory(self.function)

    @functools.cached_property
    def _shown(self) -> Observation:  # type: ignore[override]
        return widen(self.histories.original.observe_states(self.histories.state))

    @functools.cached_property
    def _carries(self) -> Carry:
        """[N, ...], the acting policy's."""
        with float64(), keyed_on(self.code):
            return jax.tree.map(np.asarray, _carries(self.function, self.acting_params, self.observations))

    def _exact_tail(self) -> np.ndarray:
        """Histories end at the time limit. After it, each state gets the policy's mean over its histories."""
        original, _, state = self.histories
        visits = self.chain.visits(1.0) + np.finfo(float).eps * self.chain.live
        probs = np.full(original.mean_reward.shape, np.finfo(float).tiny)
        np.add.at(probs, state, visits[:, None] * self.probs)
        return endless_values(Chain(original, probs / probs.sum(axis=1, keepdims=True), self.gamma))[state]

    def _own_tables(self) -> Outputs:
        if is_network(self.own_critic) or callable(self.own_critic):
            critic = Partial(output_after, critic_function(self.own_critic, self.one_obs))
            return predictions(critic, self.observations, self.distributions, self.stands_in)
        tables = read_tables(self.histories.original, self.own_critic)
        return {name: table[:, self.histories.state] for name, table in tables.items()}


@functools.partial(jit, static_argnums=0)
def _replayed(policy: Policy, params: Params, batch: Batch) -> Batch:
    return with_policy(batch, unroll(policy, params, batch))


@functools.partial(jit, static_argnums=0)
def _carries(policy: Policy, params: Params, histories: History) -> Any:
    return jax.vmap(functools.partial(carry_into, functools.partial(policy, params)))(histories)
