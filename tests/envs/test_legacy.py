"""Environments and wrappers with the habits of gymnax 0.0.9."""

import functools

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers import LegacyStepAPIWrapper, LogWrapper
from gymnax.wrappers.purerl import GymnaxWrapper

import pg_jax as pg


@struct.dataclass
class State:
    place: int
    steps: int


@struct.dataclass
class Params:
    max_steps_in_episode: int = 4


class Climb(environment.Environment):
    """Action 1 climbs. It ends at a height of 3 or at the limit, and its state has no `time`."""

    default_params = Params()

    def reset_env(self, key, params):
        return jnp.ones(1), State(0, 0)

    def step_env(self, key, state, action, params):
        state = state.replace(place=state.place + action, steps=state.steps + 1)
        return (
            jnp.array([1.0 + state.place + 10 * state.steps]),
            state,
            1.0,
            self.is_terminal(state, params),
            {},
        )

    def is_terminal(self, state, params):
        return (state.place == 3) | (state.steps >= params.max_steps_in_episode)

    def action_space(self, params=None):
        return spaces.Discrete(2)


@struct.dataclass
class TimedState(State):
    time: int = 0


class Inherits(Climb):
    """Its parameters inherit a limit of 1, and the limit that it means is in its code."""

    default_params = environment.EnvParams()

    def reset_env(self, key, params):
        return jnp.ones(1), TimedState(0, 0)

    def step_env(self, key, state, action, params):
        return super().step_env(key, state.replace(time=state.time + 1), action, params)

    def is_terminal(self, state, params):
        return (state.place == 3) | (state.steps >= 4)


class Folded(Inherits):
    default_params, is_terminal = environment.EnvParams(4), Climb.is_terminal


class FiveValues(Climb):
    @functools.partial(jax.jit, static_argnums=0)
    def step(self, key, state, action, params):
        *moved, reward, done, info = self.step_env(key, state, action, params)
        obs, state = jax.tree.map(
            functools.partial(jnp.where, done), self.reset_env(key, params), tuple(moved)
        )
        return obs, state, reward, done, info


class Bare:
    """No base class, and no `step_env`."""

    default_params, action_space = Params(), Climb.action_space

    def reset(self, key, params):
        return Climb().reset_env(key, params)

    def step(self, *arguments):
        return FiveValues().step(*arguments)


class Doubled(GymnaxWrapper):
    def reset(self, key, params=None):
        obs, state = self._env.reset(key, params)
        return 2 * obs, state

    @functools.partial(jax.jit, static_argnums=0)
    def step(self, key, state, action, params=None):
        obs, state, reward, done, info = self._env.step(key, state, action, params)
        return 2 * obs, state, reward + 0 * state.steps, done, info


class Silent(GymnaxWrapper):
    def step(self, key, state, action, params=None):
        obs, state, reward, done, _ = self._env.step(key, state, action, params)
        return obs, state, reward, done, {}


@pytest.mark.parametrize(
    ("env", "scale", "shows_limit"),
    [
        (Climb(), 1, True),
        (Inherits(), 1, False),
        pytest.param(Folded(), 1, True, marks=pytest.mark.slow),
        pytest.param(FiveValues(), 1, True, marks=pytest.mark.slow),
        pytest.param(Bare(), 1, True, marks=pytest.mark.slow),
        (LogWrapper(Doubled(Doubled(Climb()))), 4, True),
        pytest.param(Silent(Climb()), 1, False, marks=pytest.mark.slow),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_old_environment_runs_as_it_is(env, scale, shows_limit):
    options = {"num_envs": 4, "num_steps": 24, "critic": lambda obs: obs[0], "time_limit": "bootstrap"}
    batch = jax.device_get(pg.sample_batch(env, lambda *_: jnp.zeros(2), None, **options).replace(key=None))
    place = steps = np.zeros(4, int)
    for row, action in enumerate(batch.action):
        np.testing.assert_array_equal(batch.value[row], scale * (1 + place + 10 * steps))
        place, steps = place + action, steps + 1
        ended = (place == 3) | (steps == 4)
        terminated = place == 3 if shows_limit else ended
        np.testing.assert_array_equal(
            [batch.terminated[row], batch.truncated[row]], [terminated, ended ^ terminated]
        )
        np.testing.assert_array_equal(batch.next_value[row], ~terminated * scale * (1 + place + 10 * steps))
        place, steps = place * ~ended, steps * ~ended
    assert {2, 3} <= set(batch.time[batch.terminated | batch.truncated])
    assert pg.make_env(env).horizon == (10_000 if isinstance(env, Inherits) > shows_limit else 4)


@pytest.mark.slow
def test_a_five_value_wrapper_of_a_new_environment_keeps_its_limit_and_compiles_once(compiles):
    env, params = gymnax.make("Pendulum-v1")
    old = Silent(LegacyStepAPIWrapper(env)), params
    assert pg.make_env((old[0]._env, params)).horizon == pg.make_env(old).horizon == 200
    compiles.clear()
    assert pg.make_env(pg.make_env(old)).env == pg.make_env(old).env
    assert not compiles


def test_an_inherited_limit_with_no_other_sign_of_age_holds_with_a_warning():
    class Unmarked(environment.Environment):
        reset_env, action_space = Inherits.reset_env, Climb.action_space

        def step_env(self, *arguments):
            return Inherits().step_env(*arguments)

    with pytest.warns(UserWarning, match="end after one step"):
        assert pg.make_env(Unmarked()).horizon == 1
