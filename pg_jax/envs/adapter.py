"""`Env`: a gymnax environment and its parameters as one pytree, with uniform shapes and types."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from pg_jax._util.checks import InputError


class Outcome(NamedTuple):
    """One step. `obs` is the true next observation; `restart` is the (obs, state) that follows an ending."""

    obs: Any
    state: Any
    reward: Array
    terminated: Array
    truncated: Array
    restart: tuple[Any, Any] | None


@dataclasses.dataclass(frozen=True)
class Traits:
    """What is fixed about an environment.

    Attributes:
        horizon: The time limit, or None.
        num_actions: How many discrete actions there are; None where they are continuous.
        action_shape: Of a continuous action, as the environment wants it.
        classes: How many values a `Discrete` observation has; for a dictionary, (key, classes) pairs.
        plain_step: `step` is only `step_env`, the time limit and `reset_env`, so resets can be drawn ahead.
        truncation_gap: The least number of steps between two truncations.
        limit_is_end: The time limit is the task's natural end, though gymnax reports a truncation.
    """

    name: str
    horizon: int | None
    num_actions: int | None
    action_shape: tuple[int, ...]
    classes: Any
    plain_step: bool
    truncation_gap: int
    limit_is_end: bool


class Env(struct.PyTreeNode):
    """An environment with its parameters. Floats and arrays are leaves, so they sweep without recompiling."""

    leaves: tuple[Any, ...]
    env: Any = struct.field(pytree_node=False)
    traits: Traits = struct.field(pytree_node=False)
    # The parameters' tree, and their static leaves with None where `leaves` has one.
    layout: tuple[Any, tuple[Any, ...]] = struct.field(pytree_node=False)

    @property
    def params(self) -> Any:
        """The gymnax parameters."""
        tree, static = self.layout
        return tree.unflatten([fixed if leaf is None else leaf for leaf, fixed in zip(self.leaves, static)])

    @property
    def name(self) -> str:
        return self.traits.name

    @property
    def horizon(self) -> int | None:
        return self.traits.horizon

    @property
    def num_actions(self) -> int | None:
        return self.traits.num_actions

    @property
    def action_size(self) -> int:
        """D, for continuous actions [D]."""
        return math.prod(self.traits.action_shape)

    def action_bounds(self) -> tuple[Array, Array]:
        """The least and greatest continuous action, each [D]."""
        space = self.env.action_space(self.params)
        low, high = (jnp.broadcast_to(jnp.float32(x), space.shape).ravel() for x in (space.low, space.high))
        return low, high

    def native_action(self, action: Array) -> Array:
        """An action as the environment takes it. gymnax checks no bounds, so they are applied here."""
        if self.num_actions is not None:
            return action.astype(jnp.int32)
        return jnp.clip(jnp.ravel(action), *self.action_bounds()).reshape(self.traits.action_shape)

    def encode(self, obs: Any) -> Any:
        """An observation as networks see it: floats in 32 bits, and one-hot where its space is `Discrete`."""
        return _encode(obs, self.traits.classes)

    def blank_obs(self) -> Any:
        """Zeros shaped like one encoded observation."""
        shapes = jax.eval_shape(lambda: self.reset(jax.random.key(0))[0])
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)

    def reset(self, key: Array) -> tuple[Any, Any]:
        """The first (obs, state) of an episode."""
        obs, state = self.env.reset(key, self.params)
        # Weak types would turn strong on the first step, and cost a second compile.
        return self.encode(obs), jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state)

    def step(self, key: Array, state: Any, action: Array) -> Outcome:
        """One step. `restart` is None where the caller is to draw the reset itself."""
        params, action = self.params, self.native_action(action)
        if self.traits.plain_step:
            obs, after, reward, terminated, _ = self.env.step_env(key, state, action, params)
            truncated, restart = self.env.is_truncated(after, params), None
        else:
            result = self.env.step(key, state, action, params)
            if len(result) != 6 or "final_observation" not in result[5]:
                raise InputError(
                    f"{self.name}.step must return (obs, state, reward, terminated, truncated, info) with "
                    "info['final_observation'], as in gymnax 1.1."
                )
            first_obs, after, reward, terminated, truncated, info = result
            obs, restart = info["final_observation"], (self.encode(first_obs), _like(after, state))
        if jnp.size(reward) != 1:
            raise InputError(f"{self.name} pays rewards of shape {jnp.shape(reward)}; one number is needed.")
        reward = jax.lax.stop_gradient(jnp.asarray(reward, jnp.float32).reshape(()))
        terminated, truncated = (jnp.asarray(end, bool).reshape(()) for end in (terminated, truncated))
        if self.traits.limit_is_end:
            terminated |= truncated
        return Outcome(self.encode(obs), _like(after, state), reward, terminated, truncated, restart)


def _like(state: Any, previous: Any) -> Any:
    return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), state, previous)


def _encode(obs: Any, classes: Any) -> Any:
    if isinstance(classes, int):
        return jax.nn.one_hot(obs, classes, dtype=jnp.float32)
    if classes and isinstance(obs, Mapping):
        return {key: _encode(value, dict(classes).get(key)) for key, value in obs.items()}
    return jax.tree.map(_narrowed, obs)


def _narrowed(leaf: Any) -> Array:
    """Integers and booleans stay as they are, since a policy may index with them."""
    dtype = jnp.result_type(leaf)
    return jnp.asarray(leaf, jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else dtype)
