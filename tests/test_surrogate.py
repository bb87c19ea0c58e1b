import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

import pg_jax as pg
from pg_jax.surrogate import fields_read, surrogate

MDP = pg.exact.random_mdp(0, num_states=4, num_actions=3, num_terminal=1, horizon=5)
PARAMS = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def batch():
    return pg.sample_batch(MDP, pg.table_policy, PARAMS, num_envs=8)


def test_weights_mean_the_average_over_episodes_of_weighted_scores(batch):
    weights = np.where(batch.valid, np.random.default_rng(1).normal(size=(5, 8)), np.nan)
    expected = np.zeros((4, 3))
    for t, b in np.argwhere(batch.valid):
        state = batch.obs[t, b].argmax()
        expected[state] += weights[t, b] * (np.eye(3)[batch.action[t, b]] - softmax(PARAMS[state])) / 8
    assert not batch.valid.all()
    # Up to 40 float32 terms, each below 1.
    np.testing.assert_allclose(
        pg.estimate(lambda _: weights, batch, pg.table_policy, PARAMS), expected, atol=40 * 2**-24
    )


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (lambda b: b.reward.sum(0), r"returned shape \(8,\), but weights must be \[T, B\] = \(5, 8\)"),
        (lambda b: b.reward[..., None], r"returned shape \(5, 8, 1\)"),
        (lambda b: None, "returned nothing"),
        (lambda b: (b.reward, b.reward), "returned a tuple"),
        (lambda b: pg.Credit(mean_weights=b.reward), "needs continuous actions"),
        (lambda b: b.critic["slope"], "pass the critic that returns it"),
        (lambda b: b.distribution.mean, "pg.LQG.. has continuous ones"),
        (pg.estimators.q_value, "q_value does not fit here: batch.q_values needs a critic"),
        (pg.gradient_estimator(lambda batch, policy, params: params[0]), "but the parameters have"),
    ],
)
def test_wrong_answers_are_named(batch, estimator, message):
    with pytest.raises(pg.InputError, match=message):
        pg.estimate(estimator, batch, pg.table_policy, PARAMS)


def test_clipping_stops_only_the_gain():
    moved = pg.Categorical(jnp.log(jnp.array([[0.75, 0.25]] * 4)))
    action, weights = jnp.array([0, 0, 1, 1]), jnp.array([1.0, -1, 1, -1])
    gain = surrogate(moved, action, pg.Credit(weights), old_log_prob=jnp.log(0.5), clip=0.2)
    np.testing.assert_allclose(gain, [1.2, -1.5, 0.5, -0.8], rtol=1e-6)


def test_only_fields_that_reach_the_result_count_as_read(batch):
    assert fields_read(lambda b: (b.value + 1, b.reward)[1] * b.gamma, batch) == {"reward", "gamma"}
