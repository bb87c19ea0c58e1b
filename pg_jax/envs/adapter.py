"""`Env`: a gymnax environment and its parameters as one pytree, with uniform shapes and types."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from pg_jax._util.checks import InputError
from pg_jax.distributions import Distribution
from pg_jax.envs.actions import Actions, Bounds, Continuous
from pg_jax.envs.bridge import FINAL, Bridge, StepResult
from pg_jax.envs.spaces import encoded
from pg_jax.envs.unending import last_observation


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
        horizon: The most steps in an episode, or None if no limit is known.
        classes: How many values a `Discrete` observation has; for a dictionary, (key, classes) pairs.
        plain_step: `step` is only `step_env`, the time limit and `reset_env`, so resets can be drawn ahead.
        known_step: `step` is plain or gymnax's own, so its final observation is right, and no state lasts.
        truncation_gap: The least number of steps between two truncations.
        limit_is_end: The time limit is the task's natural end, though gymnax reports a truncation.
        traced_params: `step_env` can take all parameters as JAX arrays.
        dtypes: Of the leaves of (obs, state), where `reset` and `step` may differ in them.
        costly_reset: A start is to be drawn only where an episode has ended.
        lasting: State that has a bearing on the steps outlasts an episode.
    """

    name: str
    horizon: int | None
    actions: Actions
    classes: Any
    plain_step: bool
    known_step: bool
    truncation_gap: int
    limit_is_end: bool
    traced_params: bool = True
    dtypes: tuple[Any, ...] | None = None
    costly_reset: bool = False
    lasting: bool = False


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
        return jax.tree.unflatten(
            tree, [fixed if leaf is None else leaf for leaf, fixed in zip(self.leaves, static)]
        )

    @property
    def array_params(self) -> Any:
        """As gymnax's jitted `step` hands them to `step_env`. For a Python flag, `~flag` would be -2."""
        return jax.tree.map(jnp.asarray if self.traits.traced_params else _as_numpy, self.params)

    @property
    def name(self) -> str:
        return self.traits.name

    @property
    def horizon(self) -> int | None:
        return self.traits.horizon

    @property
    def actions(self) -> Actions:
        return self.traits.actions

    @property
    def num_actions(self) -> int | None:
        return self.actions.number

    @property
    def action_size(self) -> int:
        """D, for continuous actions [D]."""
        return math.prod(self.actions.shape)

    @property
    def bounds(self) -> Bounds:
        """`action_bounds()`, or None for actions that have none."""
        return self.action_bounds() if self.actions.is_bounded else None

    def action_bounds(self) -> tuple[Array, Array]:
        """The least and greatest continuous action, each [D]."""
        assert isinstance(self.actions, Continuous)
        space, shape = self.env.action_space(self.params), self.actions.native_shape
        low, high = (jnp.broadcast_to(jnp.float32(x), shape).ravel() for x in (space.low, space.high))
        return low, high

    @property
    def action_type(self) -> tuple[tuple[int, ...], Any]:
        """The shape and type of a policy's action."""
        return self.actions.shape, self.actions.dtype

    def with_traits(self, **changes: Any) -> "Env":
        return self.replace(traits=dataclasses.replace(self.traits, **changes))

    def native_action(self, action: Array) -> Array:
        """An action as the environment takes it. gymnax checks no bounds, so they are applied here."""
        return self.actions.native(action, self.bounds)

    def require_fit(self, distribution: Distribution) -> None:
        """Refuses a policy's distribution, for one observation, that is not over these actions."""
        if not self.actions.fits(distribution):
            sizes = f" and sizes {distribution.sizes}" if hasattr(distribution, "sizes") else ""
            raise InputError(
                f"{self.name} needs {self.actions.wanted}, but the policy gives a "
                f"{type(distribution).__name__} of {jax.tree.leaves(distribution)[0].shape}{sizes}."
            )

    def encode(self, obs: Any) -> Any:
        """An observation as networks see it: floats in 32 bits, and one-hot where its space is `Discrete`."""
        return encoded(obs, self.traits.classes)

    def blank_action(self) -> Array:
        """Zeros shaped like a policy's action."""
        return jnp.zeros(*self.action_type)

    def blank_obs(self) -> Any:
        """Zeros shaped like one encoded observation."""
        shapes = jax.eval_shape(lambda: self.reset(jax.random.key(0))[0])
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)

    def typed(self, obs: Any, state: Any) -> tuple[Any, Any]:
        """In types that are the same at every step. A weak one would turn strong, and compile twice."""
        leaves, tree = jax.tree.flatten((obs, state))
        dtypes = self.traits.dtypes or map(jnp.result_type, leaves)
        return jax.tree.unflatten(tree, [jnp.asarray(leaf, dtype) for leaf, dtype in zip(leaves, dtypes)])

    def reset(self, key: Array) -> tuple[Any, Any]:
        """The first (obs, state) of an episode."""
        obs, state = self.typed(*self.env.reset(key, self.params))
        return self.encode(obs), state

    def own_step(self, key: Array, state: Any, action: Array) -> StepResult:
        """What the environment's `step` returns for a policy's action. A plain one leaves out the reset."""
        action = self.native_action(action)
        if not self.traits.plain_step:
            return self.env.step(key, state, action, self.params)
        params = self.array_params
        if isinstance(self.env, Bridge):
            obs, after, reward, terminated, truncated, _ = self.env.advance(key, state, action, params)
            return obs, after, reward, terminated, truncated, {FINAL: obs}
        obs, after, reward, terminated, _ = self.env.step_env(key, state, action, params)
        return obs, after, reward, terminated, self.env.is_truncated(after, params), {FINAL: obs}

    def step(self, key: Array, state: Any, action: Array) -> Outcome:
        """One step. `restart` is None where the caller is to draw the reset itself."""
        shown, after, reward, terminated, truncated, info = self.own_step(key, state, action)
        reward = jax.lax.stop_gradient(jnp.asarray(reward, jnp.float32).reshape(()))
        terminated, truncated = (jnp.asarray(end, bool).reshape(()) for end in (terminated, truncated))
        obs = info[FINAL]
        if not self.traits.known_step:
            last, _ = last_observation(self.env, obs, key, state, self.native_action(action), self.params)
            obs = jax.tree.map(functools.partial(jnp.where, terminated | truncated), last, shown)
        (obs, _), (shown, after) = self.typed(obs, after), self.typed(shown, after)
        if self.traits.limit_is_end:
            terminated |= truncated
        restart = None if self.traits.plain_step else (self.encode(shown), after)
        return Outcome(self.encode(obs), after, reward, terminated, truncated, restart)

    def require_fresh_episodes(self, purpose: str) -> None:
        """Refuses to start episodes from `reset` where the environment would have carried state into them."""
        if self.traits.lasting:
            raise InputError(
                f"{self.name} keeps state from one episode to the next, as a normaliser or a curriculum "
                f"does, but {purpose} starts every episode from a reset, which would lose it. Train on "
                "segments, as pg.ppo does, and read episode_return. Or clear that state when an episode "
                "ends; normalize_obs and normalize_rewards can stand in for a normaliser."
            )


def _as_numpy(leaf: Any) -> Any:
    return np.asarray(leaf, jnp.result_type(leaf))[()] if isinstance(leaf, int) else leaf
