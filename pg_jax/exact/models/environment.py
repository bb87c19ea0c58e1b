"""What makes a class a gymnax environment without inheriting from one, since gymnax is slow to import."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from pg_jax.envs.protocol import gymnax_environments

NO_LIMIT = int(np.iinfo(np.int32).max)


class TimeLimit(struct.PyTreeNode):
    """The one parameter of an exact environment: its time limit."""

    max_steps_in_episode: int


class EpisodeState(struct.PyTreeNode):
    """Where an episode is (a state's index, or a state vector), and after how many steps."""

    position: Array
    time: Array


class PlainEnvironment:
    """gymnax's interface over a subclass's `horizon`, `reset_env` and `step_env`. Hashes by identity."""

    plain_step = True  # `step` is only step_env, the time limit and reset_env
    horizon: int | None

    @property
    def name(self) -> str:
        """What reports call the environment."""
        return type(self).__name__

    @property
    def default_params(self) -> TimeLimit:
        """The time limit, which is the largest int32 where there is none."""
        return TimeLimit(min(self.horizon or NO_LIMIT, NO_LIMIT))

    def reset(self, key: Array, params: TimeLimit | None = None) -> tuple[Any, EpisodeState]:
        """`obs, state` at the start of an episode."""
        return gymnax_environments().environment.Environment.reset(self, key, params)

    def step(
        self, key: Array, state: EpisodeState, action: Array, params: TimeLimit | None = None
    ) -> tuple[Any, ...]:
        """`obs, state, reward, terminated, truncated, info`; resets by itself when the episode ends."""
        return gymnax_environments().environment.Environment.step(self, key, state, action, params)

    def is_truncated(self, state: EpisodeState, params: TimeLimit) -> Array:
        """Whether the time limit is reached."""
        return state.time >= params.max_steps_in_episode


def to_jax(table: Any) -> Array:
    """`table` in the current precision. JAX remembers a NumPy array's by identity, so it gets a copy."""
    return jnp.asarray(table.copy())
