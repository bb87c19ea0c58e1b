"""`TabularMDP`: a finite MDP as tables, and as a gymnax environment."""

import copy
from functools import cached_property
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from pg_jax._util.checks import InputError, count
from pg_jax.envs.protocol import gymnax_environments
from pg_jax.exact.models import tables
from pg_jax.exact.models.environment import (
    EpisodeState,
    PlainEnvironment,
    TimeLimit,
    to_jax,
)


class TabularMDP(PlainEnvironment):
    """A finite MDP with S states and A actions. It is also a gymnax environment, in float32.

    Args:
        transition: [S, A, S], or a SciPy sparse matrix [S * A, S] with row `s * A + a`.
        reward: [S, A], or shaped like `transition`, which keeps the variance right.
        initial: [S], the law of the first state. An episode that starts in a terminal state returns 0.
        terminal: A mask [S]; arriving there ends the episode. The rows of these states are ignored.
        observation: [S, ...], what the policy sees. States may share one. One-hot by default.
        horizon: A time limit in steps, or None.

    Attributes:
        next_state, probability, outcome_reward: [S, A, K], the K outcomes of each action, as read-only
            NumPy arrays. Some may have probability 0. A terminal state leads to itself and pays 0.
        mean_reward: [S, A].
        max_horizon: Set by `tabulate` where it searched no further than the time limit.
    """

    max_horizon: int | None = None
    original_state: np.ndarray | None = None

    def __init__(
        self,
        transition: Any,
        reward: Any,
        initial: Any,
        terminal: Any = None,
        observation: Any = None,
        horizon: int | None = None,
    ) -> None:
        read = tables.from_sparse if sparse.issparse(transition) else tables.from_dense
        self._set_dynamics("transition", *read(transition, reward, terminal))
        self._set_episodes(initial, observation, horizon)

    @classmethod
    def from_outcomes(
        cls,
        next_state: Any,
        probability: Any,
        reward: Any,
        initial: Any,
        terminal: Any = None,
        observation: Any = None,
        horizon: int | None = None,
    ) -> Self:
        """An MDP from K outcomes of each action: `next_state` and `probability` [S, A, K].

        `reward` is [S, A] or [S, A, K]. Outcomes that share a next state give random rewards.
        """
        mdp = cls.__new__(cls)
        mdp._set_dynamics("probability", *tables.from_lists(next_state, probability, reward, terminal))
        mdp._set_episodes(initial, observation, horizon)
        return mdp

    def replace(self, **changes: Any) -> Self:
        """The same dynamics with another `horizon`, `initial` or `observation`."""
        settings = {"initial": self.initial, "observation": self._observation, "horizon": self.horizon}
        if unknown := changes.keys() - settings.keys():
            raise InputError(
                f"replace changes {', '.join(settings)}. For {min(unknown)}, build a new TabularMDP."
            )
        mdp = copy.copy(self)
        mdp._set_episodes(**settings | changes)
        if self.max_horizon and (mdp.horizon or np.inf) > self.max_horizon:
            raise InputError(
                f"This table holds only the first {self.max_horizon} steps. "
                "Tabulate again with a larger max_steps_in_episode."
            )
        return mdp

    def penalized(self, penalty: np.ndarray) -> Self:
        """The same with `penalty` [S, A] taken off the rewards."""
        mdp, penalty = copy.copy(self), penalty * ~self.terminal[:, None]
        mdp._reward = self._reward - (penalty if self._reward.ndim == 2 else penalty[:, :, None])
        mdp.outcome_reward = np.broadcast_to(np.atleast_3d(mdp._reward), self.probability.shape)
        mdp.mean_reward = self.mean_reward - penalty
        return mdp

    def _set_dynamics(self, name: str, *arrays: np.ndarray) -> None:
        self.next_state, probability, self._reward, self.terminal = arrays
        self.num_states, self.num_actions, _ = probability.shape
        self.probability = tables.distributions(name, probability)
        self._reward[self.terminal] = 0
        by_outcome = np.atleast_3d(tables.finite("reward", self._reward))
        self.outcome_reward = np.broadcast_to(by_outcome, probability.shape)
        self.mean_reward = self._reward if self._reward.ndim == 2 else np.vecdot(probability, by_outcome)
        # Compiled programs hold these tables, and would not see a change.
        for table in (*arrays, self.mean_reward):
            table.flags.writeable = False

    def _set_episodes(self, initial: Any, observation: Any, horizon: int | None) -> None:
        self.initial = tables.distributions("initial", tables.array("initial", initial, (self.num_states,)))
        self.initial.flags.writeable = False
        self._observation = tables.observations(observation, self.num_states)
        self.horizon = None if horizon is None else count("horizon", horizon)

    def __repr__(self) -> str:
        return (
            f"TabularMDP({self.num_states} states, {self.terminal.sum()} terminal, "
            f"{self.num_actions} actions, horizon={self.horizon})"
        )

    def weighted(self, weights: np.ndarray) -> sparse.csr_array:
        """The sparse matrix [S * A, S] that adds up `weights` [S, A, K] by next state."""
        starts = np.arange(0, weights.size + 1, weights.shape[2], dtype=np.int32)
        shape = (self.num_states * self.num_actions, self.num_states)
        return sparse.csr_array((weights.flatten(), self.next_state.flatten(), starts), shape=shape)

    @cached_property
    def matrix(self) -> Any:
        """The transitions as [S * A, S]: a NumPy array if they are few or dense, and sparse otherwise."""
        if (
            self.next_state.shape[2] == self.num_states
            and (self.next_state == np.arange(self.num_states)).all()
        ):
            return self.probability.reshape(-1, self.num_states)
        matrix = self.weighted(self.probability)
        matrix.eliminate_zeros()
        return matrix.toarray() if self.num_states <= 128 else matrix

    def q_values(self, next_values: np.ndarray, gamma: float) -> np.ndarray:
        """`E[r + gamma * next_values[s']]` [S, A] for values [S]."""
        return self.mean_reward + gamma * (self.matrix @ next_values).reshape(self.mean_reward.shape)

    @property
    def transition(self) -> np.ndarray:
        """[S, A, S]."""
        return self._by_next_state(self.probability)

    @property
    def reward(self) -> np.ndarray:
        """[S, A] if it was given so, and otherwise its mean for each next state: [S, A, S]."""
        if self._reward.ndim == 2:
            return self._reward
        total, chance = self._by_next_state(self.probability * self.outcome_reward), self.transition
        return np.divide(total, chance, out=total, where=chance > 0)

    @property
    def observation(self) -> Any:
        """[S, ...]."""
        return self.observe_states(np.arange(self.num_states))

    def _by_next_state(self, weights: np.ndarray) -> np.ndarray:
        shape = (self.num_states, self.num_actions, self.num_states)
        tables.check_size("A dense [S, A, S] table", int(np.prod(shape)), "Read next_state and probability.")
        return self.weighted(weights).toarray().reshape(shape)

    def observe_states(self, indices: Any) -> Any:
        """The observations [..., *obs] of states [...]: NumPy for NumPy indices, and JAX for JAX ones."""
        xp, read = (jnp, to_jax) if isinstance(indices, Array) else (np, np.asarray)
        if self._observation is not None:
            return jax.tree.map(lambda table: read(table)[indices], self._observation)
        size = xp.size(indices) * self.num_states
        tables.check_size("These one-hot observations", size, "Give the MDP an `observation` of features.")
        return (xp.expand_dims(indices, -1) == xp.arange(self.num_states)).astype(np.float32)

    def reset_env(self, key: Array, params: TimeLimit | None = None) -> tuple[Any, EpisodeState]:
        """`obs, state` at the start of an episode."""
        index = jnp.searchsorted(_cumulative(self.initial), _uniform(key), side="right", method="compare_all")
        return self._arrive(index.astype(jnp.int32), jnp.int32(0))

    def step_env(
        self, key: Array, state: EpisodeState, action: Array, params: TimeLimit | None = None
    ) -> tuple[Any, ...]:
        """`obs, state, reward, terminated, info`, with no reset and no time limit."""
        pair = (state.position, action)
        outcome = jnp.sum(jnp.asarray(_cumulative(self.probability))[pair] <= _uniform(key))
        index = jnp.asarray(self.next_state)[pair][outcome]
        rewards = jnp.asarray(self._reward.astype(np.float32))[pair]
        reward = rewards[outcome] if rewards.ndim else rewards
        return *self._arrive(index, state.time + 1), reward, jnp.asarray(self.terminal)[index], {}

    def _arrive(self, index: Array, time: Array) -> tuple[Any, EpisodeState]:
        obs = self.observe_states(index)
        obs = jax.tree.map(lambda leaf: leaf.astype(jnp.float32) if leaf.dtype.kind == "f" else leaf, obs)
        return obs, EpisodeState(index, time)

    def action_space(self, params: TimeLimit | None = None) -> Any:
        """`Discrete(A)`."""
        return gymnax_environments().spaces.Discrete(self.num_actions)

    def observation_space(self, params: TimeLimit | None = None) -> Any:
        """An unbounded `Box` shaped like one observation, or a `Dict` of them."""
        spaces = gymnax_environments().spaces

        def space(obs: Any) -> Any:
            if isinstance(obs, dict):
                return spaces.Dict({name: space(part) for name, part in obs.items()})
            if isinstance(obs, tuple):
                return spaces.Tuple([space(part) for part in obs])
            return spaces.Box(-np.inf, np.inf, obs.shape, np.float32 if obs.dtype.kind == "f" else obs.dtype)

        return space(self.observe_states(0))


def require_table(mdp: Any) -> None:
    """Refuse anything but a `TabularMDP`."""
    if not isinstance(mdp, TabularMDP):
        raise InputError(f"This needs a TabularMDP, but got {mdp!r}. pg.tabulate(env) makes one.")


def _cumulative(probability: np.ndarray) -> np.ndarray:
    # Ends in exactly 1, so that a uniform draw never selects an outcome of probability 0.
    total = np.cumsum(probability, axis=-1)
    return (total / total[..., -1:]).astype(np.float32)


def _uniform(key: Array) -> Array:
    return jax.random.uniform(key, dtype=jnp.float32)
