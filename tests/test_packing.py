import functools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import pg_jax as pg
from pg_jax.collect import packing
from pg_jax.collect.packing import map_valid, sum_valid

RUNS, T, B = 2, 150, 5


@jax.jit
@jax.vmap
def packed(x, valid):
    return sum_valid(lambda x, real: jnp.sum(x * real), x, valid), map_valid(lambda x: 2 * x, x, valid)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.integers(1, T), min_size=RUNS * B, max_size=RUNS * B))
def test_every_valid_step_counts_once_whatever_the_other_runs_hold(lengths):
    x = np.arange(1, RUNS * T * B + 1).reshape(RUNS, T, B)
    valid = np.arange(T)[:, None] < np.reshape(lengths, (RUNS, 1, B))
    total, doubled = packed(x, valid)
    np.testing.assert_array_equal(total, (x * valid).sum(axis=(1, 2)))
    np.testing.assert_array_equal(doubled * valid, 2 * x * valid)


def test_a_network_with_memory_stops_at_the_longest_episode_with_the_same_gradient():
    rows, calls = 3 * packing.ROWS + 5, []

    def apply(params, carry, obs):
        jax.debug.callback(lambda: calls.append(1))
        return (jnp.tanh(params * carry + obs),) * 2

    cell, obs = pg.Recurrent(apply, initial_carry=0.5), jnp.sin(jnp.arange(2.0 * rows)).reshape(rows, 2)

    def total(params, lengths, pack):
        valid = jnp.arange(rows)[:, None] < lengths
        time = valid * jnp.arange(rows)[:, None]
        _, found = packing.along(functools.partial(cell, params), obs, time, None, valid if pack else None)
        return jnp.sum(found**2, where=valid)

    lengths = jnp.array([[3, packing.ROWS + 1], [rows, 1]])
    slopes = [jax.vmap(jax.value_and_grad(lambda *args, p=p: total(*args, p)), (None, 0)) for p in (0, 1)]
    np.testing.assert_allclose(*(jax.jit(slope)(0.9, lengths) for slope in slopes), rtol=1e-5)
    jax.effects_barrier()
    calls.clear()
    jax.jit(jax.vmap(lambda lengths: total(0.9, lengths, True)))(lengths[:1]).block_until_ready()
    jax.effects_barrier()
    assert len(calls) == 1 + 2 * packing.ROWS
