"""rlax has no time limits, so these are segments whose episodes end only by termination."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pg_jax as pg
from tests.batches import batch_of

rlax = pytest.importorskip("rlax", reason="rlax comes with the extra `peers`")

T = 9
# Sums of T float32 terms below 20, each from a few operations, on both sides.
TOLERANCE = 2 * 4 * T * 20 * 2**-24


@jax.jit
def both(reward, values, ends, ratio, gamma, lam, rho_clip):
    batch = batch_of(reward, gamma, values[:-1], values[1:], ends, ratio=ratio)
    discount = gamma * ~ends
    traced = pg.estimators.vtrace(batch, lam=lam, rho_clip=rho_clip)
    theirs = rlax.vtrace_td_error_and_advantage(
        values[:-1], values[1:], reward, discount, ratio, lam, rho_clip, rho_clip
    )
    return [
        (
            pg.estimators.gae(batch, lam=lam),
            rlax.truncated_generalized_advantage_estimation(reward, discount, lam, values),
        ),
        (pg.lambda_returns(batch, lam=lam), rlax.lambda_returns(reward, discount, values[1:], lam)),
        (pg.returns(batch), rlax.discounted_returns(reward, discount, values[1:])),
        (
            pg.estimators.n_step(batch, n=3) + batch.value,
            rlax.n_step_bootstrapped_returns(reward, discount, values[1:], 3),
        ),
        (traced.weights, theirs.pg_advantage),
        (traced.value_target - batch.value, theirs.errors),
    ]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(0, 2**32 - 1), st.floats(0, 1), st.floats(0, 1), st.floats(0.5, 2))
def test_gae_lambda_returns_and_vtrace_agree(seed, gamma, lam, rho_clip):
    rng = np.random.default_rng(seed)
    inputs = rng.uniform(-1, 1, T), rng.uniform(-1, 1, T + 1), rng.random(T) < 0.2, rng.uniform(0.2, 3, T)
    for ours, theirs in both(*inputs, gamma, lam, rho_clip):
        np.testing.assert_allclose(ours[:, 0], theirs, atol=TOLERANCE, rtol=0)
