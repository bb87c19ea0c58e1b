import jax
import jax.numpy as jnp
import numpy as np

import pg_jax as pg
from pg_jax.collect.restarts import restarts_for
from pg_jax.envs import Outcome
from tests.envs.zoo import Store

RUNS, COLUMNS = 3, 50


def test_starts_on_demand_are_the_same_starts_and_few_more_are_drawn_than_needed():
    drawn = []

    class Random(Store):
        def reset_env(self, key, params):
            obs, state = super().reset_env(key, params)
            jax.debug.callback(drawn.append, stock := params.growth + jax.random.uniform(key))
            return obs * stock, state.replace(stock=stock)

    env, keys = pg.make_env(Random()), jax.random.split(jax.random.key(0), (RUNS, 1, COLUMNS))
    ended = np.random.default_rng(0).random((RUNS, COLUMNS)) < [[0.0], [0.1], [0.3]]

    def next_start(costly, growth, keys, ended):
        own = env.replace(leaves=(*env.leaves[:-1], growth)).with_traits(costly_reset=costly)
        start = jax.tree.map(
            lambda x: jnp.full(x.shape, -1, x.dtype), jax.eval_shape(jax.vmap(own.reset), keys[0])
        )
        restarts = restarts_for(own, start, keys)
        outcome = Outcome(*start, *[None] * 4)
        return restarts.follow(outcome, ended, jax.tree.map(lambda x: x[0], restarts.draws))

    results = []
    for costly in (False, True):
        drawn.clear()
        program = jax.jit(jax.vmap(next_start, (None, 0, 0, 0)), static_argnums=0)
        results.append(jax.block_until_ready(program(costly, jnp.arange(3.0), keys, ended)))
        jax.effects_barrier()
    jax.tree.map(np.testing.assert_array_equal, *results)
    np.testing.assert_array_equal(results[1][1].stock >= 0, ended)
    assert ended.sum() <= len(drawn) <= ended.sum() + 2


def test_a_reset_that_builds_a_level_is_seen_to_be_costly():
    class Levels(Store):
        def reset_env(self, key, params):
            obs, state = super().reset_env(key, params)
            return obs, state.replace(stock=jax.random.uniform(key, (200, 200)).mean())

    assert pg.make_env(Levels()).traits.costly_reset and not pg.make_env(Store()).traits.costly_reset
