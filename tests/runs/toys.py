"""An algorithm that compiles in a moment, and whose results are known in closed form."""

import jax
import jax.numpy as jnp
import numpy as np

import pg_jax as pg
from pg_jax._util.settings import real, whole
from pg_jax.algorithms.base import Agent, Algorithm, Mean, State

ENV = "CartPole-v1"


class Walk(Algorithm):
    """x += drift + noise * normal, once an update. `episode_return` is x."""

    drift: float = real(1.0, -np.inf)
    noise: float = real(1.0)
    fails_below: float = real(-np.inf, -np.inf)
    first_step: int = whole(0, low=0)

    def init(self, key, env):
        steps = jnp.array(np.array(divmod(self.first_step, 2**32), np.uint32))
        # 0.0 is weakly typed, as a careless init's state would be.
        return State(key, steps, Agent(jnp.asarray(0.0), None), None, None, None)

    def step(self, state, env, progress=0.0):
        key, draw_key, length_key = jax.random.split(state.key, 3)
        draw = jax.random.normal(draw_key)
        x = state.agent.params + self.drift + self.noise * draw
        x = jnp.where(x < self.fails_below, jnp.nan, x)
        taken = jnp.uint32(self.steps_per_update() or jax.random.randint(length_key, (), 1, 21))
        low = state.steps[1] + taken
        steps = jnp.stack([state.steps[0] + (low < state.steps[1]), low])
        metrics = {"episode_return": Mean(x), "draw": Mean(draw), "progress": Mean(progress)}
        metrics["gravity"] = Mean(jnp.float32(env.params.gravity))
        return state.replace(key=key, steps=steps, agent=Agent(x, None)), metrics

    def steps_per_update(self):
        return self.num_steps and self.num_envs * self.num_steps

    def least_steps(self, env):
        return self.steps_per_update() or 20

    def evaluate(self, agent, env, key, episodes, greedy=True):
        return agent.params + (0 if greedy else jax.random.normal(key))


def walk(**settings):
    """Ten steps an update."""
    return Walk(name="walk", num_envs=1, num_steps=10).with_settings(settings)


def uneven_walk():
    """From 1 to 20 steps an update, as with whole episodes."""
    return Walk(name="walk", num_envs=1)


def sweep(algorithm=None, **options):
    return pg.sweep(algorithm or walk(), ENV, **{"steps": 100, "seeds": 8, "chunk_size": 2} | options)


def assert_same_bits(a, b):
    assert a.identical(b)
    assert all(a[name].values.tobytes() == b[name].values.tobytes() for name in a.data_vars)


def bits(state):
    plain = jax.tree.leaves(state.replace(key=jax.random.key_data(state.key)))
    return [np.asarray(leaf).tobytes() for leaf in plain]


class Runs(list):
    """A callback that lists the (point, seed) of every run that was made."""

    def __call__(self, chunk):
        self.extend(zip(chunk["point"].values.tolist(), chunk["seed"].values.tolist()))
