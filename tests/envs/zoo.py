"""An environment and wrappers, written in the ways that people write them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers.purerl import GymnaxWrapper


@struct.dataclass
class State(environment.EnvState):
    stock: Any


@struct.dataclass
class Params(environment.EnvParams):
    flag: bool = True
    level: int = 2
    growth: float = 0.25


@dataclasses.dataclass(frozen=True)
class Store(environment.Environment):
    """The stock grows, twice as fast under action 1, and is paid. It ends at `full`, or at the `limit`."""

    limit: int = 4
    clock: str = "usual"
    start: Any = 0.0
    full: float = jnp.inf
    actions: Any = spaces.Discrete(2)

    @property
    def default_params(self):
        return Params() if self.clock == "own" else Params(self.limit * (2 if self.clock == "fast" else 1))

    def reset_env(self, key, params):
        return jnp.array([1.0 + self.start]), State(time=0, stock=self.start)

    def step_env(self, key, state, action, params):
        stock = state.stock + params.growth * (1 + jnp.sum(action))
        after = State(time=state.time + (2 if self.clock == "fast" else 1), stock=stock)
        reward = stock + jnp.where(~params.flag, 10.0, 0.0) + jnp.where(~(params.level > 1), 100.0, 0.0)
        return 1 + stock[None], after, reward, stock >= self.full, {}

    def is_truncated(self, state, params):
        if self.clock == "spills":
            return (state.time >= params.max_steps_in_episode) | (state.stock > 1)
        return state.time >= self.limit if self.clock == "own" else super().is_truncated(state, params)

    def action_space(self, params=None):
        return self.actions

    def observation_space(self, params):
        return spaces.Box(0, jnp.inf, (1,))


class Shown(GymnaxWrapper):
    """Shows 100 times the observation, and passes `info` on."""

    def show(self, obs):
        return 100 * obs

    def reset(self, key, params=None):
        obs, state = self._env.reset(key, params)
        return self.show(obs), state

    def step(self, key, state, action, params=None):
        obs, *rest = self._env.step(key, state, action, params)
        return self.show(obs), *rest


class Widened(Shown):
    def show(self, obs):
        return jnp.concatenate([obs, -obs[:1]])


class Careful(Shown):
    def step(self, key, state, action, params=None):
        *rest, info = super().step(key, state, action, params)
        return *rest, info | {"final_observation": self.show(info["final_observation"])}


class Stacked(GymnaxWrapper):
    """Adds the observation before, within an episode."""

    def reset(self, key, params=None):
        obs, state = self._env.reset(key, params)
        return jnp.concatenate([obs, obs]), (state, obs)

    def step(self, key, state, action, params=None):
        obs, inner, reward, terminated, truncated, info = self._env.step(key, state[0], action, params)
        before = jnp.where(terminated | truncated, obs, state[1])
        return jnp.concatenate([obs, before]), (inner, obs), reward, terminated, truncated, info


class Limited(GymnaxWrapper):
    """Truncates after `limit` steps by itself."""

    def __init__(self, env, limit=3):
        super().__init__(env)
        self.limit = limit

    def reset(self, key, params=None):
        obs, state = self._env.reset(key, params)
        return obs, (state, jnp.int32(0))

    def step(self, key, state, action, params=None):
        obs, inner, reward, terminated, truncated, info = self._env.step(key, state[0], action, params)
        cut = state[1] + 1 >= self.limit
        moved = obs, (inner, jnp.where(terminated | truncated, 0, state[1] + 1))
        obs, state = jax.tree.map(lambda a, b: jnp.where(cut, a, b), self.reset(key, params), moved)
        return obs, state, reward, terminated, truncated | cut, info


class Curriculum(GymnaxWrapper):
    """Pays a bonus for every episode so far that ended with a reward above `goal`."""

    def __init__(self, env, goal=0.0):
        super().__init__(env)
        self.goal = goal

    def reset(self, key, params=None):
        obs, state = self._env.reset(key, params)
        return obs, (state, jnp.int32(0))

    def step(self, key, state, action, params=None):
        obs, inner, reward, terminated, truncated, info = self._env.step(key, state[0], action, params)
        level = state[1] + ((terminated | truncated) & (reward > self.goal))
        return obs, (inner, level), reward + state[1], terminated, truncated, info


class Repeated(GymnaxWrapper):
    """Takes each action twice, unless the episode ends."""

    def step(self, key, state, action, params=None):
        first, second = jax.random.split(key)
        once = self._env.step(first, state, action, params)
        obs, state, reward, *rest = self._env.step(second, once[1], action, params)
        twice = obs, state, once[2] + reward, *rest
        return jax.tree.map(lambda a, b: jnp.where(once[3] | once[4], a, b), once, twice)


class Centred(GymnaxWrapper):
    """Takes a running mean, which starts at the first observation, off all others."""

    def reset(self, key, params=None):
        obs, state = self._env.reset(key, params)
        return 0 * obs, (state, obs)

    def step(self, key, state, action, params=None):
        obs, inner, *rest = self._env.step(key, state[0], action, params)
        mean = 0.99 * state[1] + 0.01 * obs
        return obs - mean, (inner, mean), *rest
