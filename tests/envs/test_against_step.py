"""Our rollout against a plain loop over `env.step`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.wrappers import LogWrapper
from hypothesis import example, given, settings
from hypothesis import strategies as st

import pg_jax as pg
from tests.envs.zoo import Careful, Curriculum, Limited, Shown, Stacked, Store, Widened

ROWS, COLUMNS = 12, 3
STORES = st.builds(
    Store,
    limit=st.integers(1, 6),
    clock=st.sampled_from(["usual", "own", "fast", "spills"]),
    full=st.sampled_from([np.inf, 0.9]),
)
WRAPPERS = st.lists(
    st.sampled_from([Shown, Widened, Careful, Stacked, Limited, Curriculum, LogWrapper]), max_size=3
)


def wrapped(store, wrappers):
    return functools.reduce(lambda env, wrapper: wrapper(env), wrappers, store)


def played(env, actions):
    """Rows of (obs, reward, terminated, truncated, next obs), summed over the observation's entries."""
    key, params, step = jax.random.key(0), env.default_params, jax.jit(env.step)
    (obs, state), rows = env.reset(key, params), []
    for action in actions:
        after, state, reward, terminated, truncated, _ = step(key, state, action, params)
        rows.append([np.sum(np.abs(obs)), reward, terminated, truncated, np.sum(np.abs(after))])
        obs = after
    return np.array(rows, float)


@settings(derandomize=True, deadline=None, database=None, max_examples=4)
@example(Store(5, "own", full=0.9), [Shown, Limited, Stacked])
@given(STORES, WRAPPERS)
def test_a_rollout_has_the_steps_of_the_environments_own_step(store, wrappers):
    env, size = wrapped(store, wrappers), lambda obs: jnp.sum(jnp.abs(obs))
    # What follows a truncation is what would be shown if there were no limit.
    endless = wrapped(
        dataclasses.replace(store, limit=99, clock="usual"),
        [functools.partial(Limited, limit=99) if each is Limited else each for each in wrappers],
    )
    options = {"num_envs": COLUMNS, "num_steps": ROWS, "critic": size, "time_limit": "bootstrap"}
    batch = jax.device_get(
        pg.sample_batch(env, lambda params, obs: jnp.zeros(2), None, **options).replace(key=None)
    )
    longest = 0
    for column, actions in enumerate(batch.action.T):
        obs, reward, terminated, truncated, following = played(env, actions).T
        starts = [0, *np.flatnonzero(terminated + truncated) + 1]
        for start, stop in zip(starts, starts[1:]):
            following[stop - 1] = 0 if terminated[stop - 1] else played(endless, actions[start:stop])[-1, -1]
        found = batch.value, batch.reward, batch.terminated, batch.truncated, batch.next_value
        wanted = obs, reward, terminated, truncated, following
        np.testing.assert_allclose([x[:, column] for x in found], wanted, rtol=1e-6)
        longest = max(longest, *np.diff(starts))
    made = pg.make_env(env)
    assert longest <= made.horizon <= store.limit
    assert made.traits.lasting == (Curriculum in wrappers)
