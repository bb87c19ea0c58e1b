import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pg_jax as pg
from tests.batches import batch_of

T, B = 7, 3


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 2**32 - 1))
def test_running_sums_match_their_definition(seed):
    rng = np.random.default_rng(seed)
    # Small integers, so that float32 is exact.
    x, d = rng.integers(-9, 10, (T, B)), rng.integers(-2, 3, (T, B))
    backward = [sum(x[k] * d[t:k].prod(axis=0) for k in range(t, T)) for t in range(T)]
    forward = [sum(x[k] * d[k + 1 : t + 1].prod(axis=0) for k in range(t + 1)) for t in range(T)]
    np.testing.assert_array_equal(jax.jit(pg.backward_sum)(x, d), backward)
    np.testing.assert_array_equal(jax.jit(pg.forward_sum)(x, d), forward)


def test_integer_rewards_give_float_sums():
    np.testing.assert_array_equal(pg.backward_sum(np.array([1, 1]), 0.5), [1.5, 1])


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [(0, 1, [2.5, 3, 6]), (1, 0, [1.5, 1, 6]), (1, 1, [1.5, 1, 6])],
)
def test_returns_are_completed_only_where_an_episode_is_cut(terminated, truncated, expected):
    batch = batch_of([1, 1, 1], 0.5, [1, 2, 100], [2, 4, 10], [0, terminated, 0], [0, truncated, 0])
    np.testing.assert_array_equal(pg.returns(batch)[:, 0], expected)
    np.testing.assert_array_equal(pg.lambda_returns(batch, lam=1.0)[:, 0], expected)
    np.testing.assert_array_equal(batch.continues[:, 0], [True, False, False])
