import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pg_jax as pg
from pg_jax import estimators
from tests.batches import batch_of


def cut_at_one(terminated, truncated):
    return batch_of([1, 1, 1], 0.5, [1, 2, 100], [2, 4, 10], [0, terminated, 0], [0, truncated, 0])


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [(0, 1, [1.5, 1, -94]), (1, 0, [0.5, -1, -94]), (1, 1, [0.5, -1, -94])],
)
def test_a_time_limit_is_not_an_ending_and_nothing_leaks_across_either(terminated, truncated, expected):
    batch = cut_at_one(terminated, truncated)
    np.testing.assert_array_equal(estimators.gae(batch, lam=1.0)[:, 0], expected)
    np.testing.assert_array_equal(estimators.vtrace(batch).weights[:, 0], expected)
    np.testing.assert_array_equal(estimators.n_step(batch, n=3)[:, 0], expected)
    np.testing.assert_array_equal(estimators.baseline(batch)[:, 0], expected)


def test_vtrace_indexing():
    credit = estimators.vtrace(batch_of([1, 2], 0.5, [1, 2], [2, 4], ratio=[2, 0.5]))
    np.testing.assert_allclose(credit.value_target[:, 0], [2.5, 3], rtol=1e-6)
    np.testing.assert_allclose(credit.weights[:, 0], [1.5, 1], rtol=1e-6)


def test_standardising_one_sample_is_refused():
    with pytest.raises(pg.InputError, match="batch of one step"):
        pg.normalized("reward_to_go")(batch_of([3], 0.5))
    with pytest.raises(pg.InputError, match="at least 2"):
        estimators.group_normalized(batch_of([3], 0.5))


@pytest.mark.parametrize("estimator", [pg.normalized("reward_to_go"), estimators.group_normalized])
def test_standardising_equal_samples_stays_finite(estimator):
    def total(reward):
        return estimator(batch_of(reward, 0.5)).sum()

    value, gradient = jax.value_and_grad(total)(jnp.full((1, 4), 2.0))
    assert value == 0
    assert np.isfinite(gradient).all()


def test_normalized_keeps_settings_and_standardises():
    wrapped = pg.configure(pg.normalized(estimators.gae), lam=0.0)
    errors = cut_at_one(0, 1).td_error
    np.testing.assert_allclose(wrapped(cut_at_one(0, 1)), (errors - errors.mean()) / errors.std(), rtol=1e-6)
    assert wrapped.name == "normalized(gae)"


def test_one_huge_return_does_not_spoil_its_own_baseline():
    weights = estimators.leave_one_out(batch_of([[1e9, 1, 3]], 1.0))
    np.testing.assert_array_equal(estimators.columns.sum_of_others(jnp.array([1e9, 1, 3]), 0)[0], 4)
    np.testing.assert_allclose(weights[0], [1e9, -5e8, -5e8], rtol=1e-6)


def test_namesakes_are_labelled_by_their_settings():
    found = estimators.labelled(["td", "gae", pg.configure(estimators.gae, lam=0.5), "td"])
    assert list(found) == ["td", "gae", "gae(lam=0.5)", "td #2"]
