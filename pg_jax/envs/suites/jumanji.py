"""Jumanji. Most of its tasks report their time limit as a termination."""

from typing import Any

import jax
import jax.numpy as jnp
import jumanji
import numpy as np
from jax import Array
from jumanji import specs, wrappers

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax.envs.actions import Discrete, MultiDiscrete
from pg_jax.envs.protocol import gymnax_environments
from pg_jax.envs.suites.base import Move, Suite


def task_named(text: str) -> str:
    return checks.choice("Jumanji environment", text, sorted(jumanji.registered_environments()))


def make(task: str) -> Any:
    return jumanji.make(task)


class Adapter(Suite):
    prefix = "jumanji"
    takes = jumanji.Environment
    packages = ("jumanji",)
    left_out = (wrappers.AutoResetWrapper, wrappers.VmapWrapper, wrappers.VmapAutoResetWrapper)

    @property
    def own_limit(self) -> int | None:
        return getattr(self.layers[-1], "time_limit", None)

    def check(self, params: Any) -> None:
        # This wrapper adds the rewards up, but leaves their spec as it was.
        is_team = any(isinstance(layer, wrappers.MultiToSingleWrapper) for layer in self.layers)
        if (agents := np.prod(self.source.reward_spec.shape, dtype=int)) > 1 and not is_team:
            raise InputError(
                f"{self.name} has {agents} agents with a reward each, but pg_jax trains one policy on one "
                "reward. To train them as a team, pass jumanji.wrappers.MultiToSingleWrapper(env)."
            )
        super().check(params)

    def action_space(self, params: Any = None) -> Any:
        spec = self.source.action_spec
        if isinstance(spec, specs.DiscreteArray):
            return Discrete(int(spec.num_values))
        if not isinstance(spec, specs.BoundedArray):
            return spec
        if not jnp.issubdtype(spec.dtype, jnp.integer) or np.any(spec.minimum):
            return gymnax_environments().spaces.Box(spec.minimum, spec.maximum, spec.shape, spec.dtype)
        sizes = np.broadcast_to(np.asarray(spec.maximum) + 1, spec.shape)
        mask = getattr(self.source.observation_spec, "action_mask", None)
        if mask is not None and not isinstance(spec, specs.MultiDiscreteArray):
            sizes = np.minimum(sizes, mask.shape[-1])  # MultiCVRP declares one action too many
        return (
            MultiDiscrete(tuple(map(int, sizes.ravel())), spec.shape) if spec.shape else Discrete(int(sizes))
        )

    def first(self, key: Array, params: Any) -> tuple[Any, Any]:
        state, timestep = self.stripped().reset(key)
        return timestep.observation, state

    def move(self, key: Array, state: Any, action: Array, params: Any) -> Move:
        action = action.astype(self.source.action_spec.dtype)
        # Some tasks change the state that they are given.
        after, timestep = self.stripped().step(jax.tree.map(jnp.asarray, state), action)
        # It is a termination if it would have been one with time to spare. The compiler merges the two steps.
        unhurried = timestep
        if self.own_limit is not None:
            _, unhurried = self.stripped(time_limit=self.own_limit + 1).step(state, action)
        terminated = timestep.last() & unhurried.last() & jnp.all(unhurried.discount == 0)
        return Move(timestep.observation, after, timestep.reward, terminated, timestep.last())
