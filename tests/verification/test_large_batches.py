"""Multisets against every order, and estimators for which the order matters."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import pg_jax as pg
from pg_jax.estimators import reward_to_go

PAYS, LOGITS = np.array([0.0, 1.0, 3.0]), np.array([[0.5, 0.0, -1.0]])
BANDIT = pg.TabularMDP(np.ones((1, 3, 1)), [PAYS], [1], horizon=1)


def check(estimator, size, **keywords):
    return pg.verify(estimator, BANDIT, None, LOGITS, batch_size=size, critic="zero", **keywords)


def in_every_order(weights_of, size):
    probs = np.exp(LOGITS[0]) / np.exp(LOGITS[0]).sum()
    arms = np.array(list(itertools.product(range(3), repeat=size)))
    chance = probs[arms].prod(axis=1)
    estimates = np.mean(weights_of(PAYS[arms], np)[..., None] * (np.eye(3)[arms] - probs), axis=1)
    mean = chance @ estimates
    return mean, chance @ np.sum((estimates - mean) ** 2, axis=1)


RULES = {
    "symmetric": lambda paid, xp: paid / (1 + xp.max(paid, axis=-1, keepdims=True)),
    "neighbours": lambda paid, xp: paid * xp.roll(paid, 1, axis=-1),
    "rising": lambda paid, xp: paid * xp.all(xp.diff(paid) >= 0, axis=-1, keepdims=True),
    "ties by position": lambda paid, xp: paid * (xp.arange(8) != xp.argmax(paid > 0, axis=-1)[:, None]),
}


@pytest.mark.parametrize("name", RULES)
def test_mean_and_variance_are_those_of_every_order(name):
    report, (mean, variance) = check(lambda b: RULES[name](b.reward, jnp), 8), in_every_order(RULES[name], 8)
    assert report.method == "enumeration"
    assert report.worst.evidence.batches == (45 if name == "symmetric" else 3**8)
    np.testing.assert_allclose(report.mean[0], mean, rtol=0, atol=1e-14)
    assert report.variance == pytest.approx(variance, rel=1e-12)


@pytest.mark.parametrize("size", [16, 64, 200])
def test_the_own_sample_in_a_large_baseline_has_its_known_bias(size):
    report = check("batch_mean", size)
    assert (report.method, report.mistakes) == ("enumeration", ("own sample in the baseline",))
    assert report.relative_bias == pytest.approx(1 / size, rel=1e-9)


def test_orders_are_sampled_where_they_matter_and_are_too_many():
    sound = check(lambda b: b.reward - jnp.roll(b.reward, 1, axis=1), 64)
    assert (sound.verdict, sound.method) == ("unbiased", "sampling") and "orders sampled" in str(sound)
    # Sorted columns would show this one as sound: there, neighbours are nearly always equal.
    assert check(lambda b: reward_to_go(b) * (b.reward == jnp.roll(b.reward, 1, axis=1)), 64).scale < 0.6


def test_the_battery_is_exact_at_a_chosen_size():
    report = pg.verify("leave_one_out", batch_size=16)
    assert {(case.method, case.batch_size, case.verdict) for case in report.cases} == {
        ("enumeration", 16, "unbiased")
    }
    assert set(report.kinds) == {"whole episodes", "segments"}
