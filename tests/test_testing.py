import pytest

import pg_jax as pg

MDP = pg.exact.random_mdp(1, num_states=3, num_actions=2, num_terminal=1, horizon=3)


def test_passes_a_sound_estimator_and_returns_the_report():
    assert pg.testing.assert_unbiased("gae", MDP, critic="exact").relative_bias < 1e-12


def test_fails_a_biased_one_with_the_diagnosis():
    with pytest.raises(AssertionError, match="known mistake: missing gamma"):
        pg.testing.assert_unbiased("undiscounted_steps", MDP)


def test_fails_when_it_cannot_tell():
    with pytest.raises(AssertionError, match="inconclusive"):
        pg.testing.assert_unbiased("reward_to_go", MDP, method="sampling", episodes=200)
