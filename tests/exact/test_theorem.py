from functools import partial

import numpy as np
import pytest

import pg_jax as pg
from pg_jax.exact import theorem
from tests.exact.oracles import complex_step, flat, network_params, network_policy, numpy_probs

ENDLESS = pg.exact.random_mdp(3, num_states=4, num_actions=2, num_features=2)
ENDING = pg.exact.random_mdp(3, num_states=4, num_actions=2, num_terminal=1, num_features=2)
PARAMS = network_params(0)


def call(form, mdp=ENDLESS, gamma=0.8, **keywords):
    return flat(form(mdp, network_policy, PARAMS, gamma=gamma, **keywords))


@pytest.mark.parametrize(("mdp", "gamma"), [(ENDLESS, 0.8), (ENDING, 1.0), (ENDING.replace(horizon=5), 0.8)])
def test_every_line_gives_the_gradient(mdp, gamma):
    forms = [
        theorem.autodiff,
        theorem.likelihood_ratio,
        theorem.reward_to_go,
        theorem.q_form,
        theorem.geometric_horizon,
    ]
    for form in [*forms, partial(theorem.with_baseline, values=[3, -1, 4, 1])]:
        np.testing.assert_allclose(call(form, mdp, gamma), call(pg.exact.gradient, mdp, gamma), atol=1e-13)
    np.testing.assert_allclose(call(theorem.cross_term, mdp, gamma), 0, atol=1e-13)


@pytest.mark.parametrize("mdp", [ENDLESS, ENDING])
@pytest.mark.parametrize("normalized", [False, True])
def test_occupancy_form(mdp, normalized):
    expected = call(pg.exact.gradient, mdp, normalized=normalized)
    np.testing.assert_allclose(call(theorem.occupancy_form, mdp, normalized=normalized), expected, atol=1e-14)
    with pytest.raises(pg.InputError, match="no horizon"):
        call(theorem.occupancy_form, mdp.replace(horizon=3))


@pytest.mark.parametrize("pitfall", ["frozen_occupancy", "stationary_form", "undiscounted_steps"])
def test_pitfalls_point_elsewhere(pitfall):
    wrong, right = call(getattr(theorem, pitfall), ENDING), call(pg.exact.gradient, ENDING)
    assert wrong @ right < (1 - 1e-5) * np.linalg.norm(wrong) * np.linalg.norm(right)


def test_frozen_occupancy_is_what_it_says():
    visits = pg.exact.occupancy(ENDLESS, network_policy, PARAMS, gamma=0.8)
    expected = complex_step(
        lambda point: visits @ (numpy_probs(point, ENDLESS.observation) * ENDLESS.mean_reward).sum(1), PARAMS
    )
    np.testing.assert_allclose(call(theorem.frozen_occupancy), expected, atol=1e-14)


def test_stationary_form_is_right_only_from_a_stationary_start():
    start = theorem.stationary_distribution(ENDLESS, network_policy, PARAMS)
    expected = call(pg.exact.gradient, ENDLESS.replace(initial=start))
    np.testing.assert_allclose(call(theorem.stationary_form), expected, atol=1e-13)
    visits = pg.exact.occupancy(ENDING, network_policy, PARAMS, gamma=1)
    np.testing.assert_allclose(
        theorem.stationary_distribution(ENDING, network_policy, PARAMS), visits / visits.sum(), atol=1e-14
    )


def test_a_truncated_sum_converges():
    short, long = (
        np.abs(call(theorem.truncated_sum, steps=n) - call(pg.exact.gradient)).max() for n in (2, 200)
    )
    assert short > 1e-2 and long < 1e-14


def test_without_gamma_t_the_field_is_not_a_gradient():
    # After Nota and Thomas (2020): two sigmoid choices in a row, paying 1 only if both go on.
    mdp = pg.TabularMDP(
        np.eye(3)[[[2, 1], [2, 2], [2, 2]]], [[0, 0], [0, 1], [0, 0]], [1, 0, 0], [0, 0, 1], np.eye(3, 2)
    )
    arguments = (mdp, lambda params, obs: pg.Categorical((params @ obs) * np.arange(2)), np.zeros(2))
    np.testing.assert_allclose(theorem.undiscounted_steps(*arguments, gamma=0.6), [0.6 / 8, 1 / 8])
    twist = theorem.asymmetry(theorem.undiscounted_steps, *arguments, gamma=0.6)
    np.testing.assert_allclose(twist, np.array([[0, -1], [1, 0]]) * (1 - 0.6) / 16, atol=1e-11)
    np.testing.assert_allclose(theorem.asymmetry(theorem.reward_to_go, *arguments, gamma=0.6), 0, atol=1e-11)


def test_an_attached_baseline_drifts_upward_whatever_the_returns():
    bandit = pg.TabularMDP(np.ones((1, 2, 1)), [[0, 1]], [1], horizon=1)
    found = theorem.attached_baseline(
        bandit,
        lambda params, obs: pg.Categorical(params[:2]),
        np.zeros(3),
        gamma=1,
        baseline=lambda params, obs: params[2],
    )
    np.testing.assert_allclose(found, [-0.25, 0.25, np.log(2)])
