import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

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
