"""Tiny gymnax environments, each of which isolates one way to go wrong."""

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces


@struct.dataclass
class State(environment.EnvState):
    coin: jax.Array


class Scripted(environment.Environment):
    """Observation, reward and ending are functions of the state, which is the time and one fair coin."""

    def __init__(self, limit, reward, ends=lambda state: False, obs=None, actions=None):
        self.limit, self.reward, self.ends = limit, reward, ends
        self.obs = obs or (lambda state: jnp.array([state.time], jnp.float32))
        self.actions = actions or spaces.Discrete(2)

    @property
    def default_params(self):
        return environment.EnvParams(max_steps_in_episode=self.limit)

    def reset_env(self, key, params):
        state = State(time=0, coin=jax.random.bernoulli(key).astype(jnp.int32))
        return self.obs(state), state

    def step_env(self, key, state, action, params):
        after = state.replace(time=state.time + 1)
        return self.obs(after), after, self.reward(state, action), jnp.asarray(self.ends(after)), {}

    def action_space(self, params=None):
        return self.actions

    def observation_space(self, params):
        return spaces.Box(-jnp.inf, jnp.inf, ())


def box(bound=1.0):
    return spaces.Box(-bound, bound, (1,))
