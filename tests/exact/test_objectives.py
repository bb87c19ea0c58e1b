"""Each objective's value and gradient, against episodes listed by plain recursion."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pg_jax as pg
from pg_jax.objectives import best_of, entropy_regularized, kl_regularized
from tests import episodes as oracle

SHAPE = 4, 2


def problem(seed):
    mdp = pg.exact.random_mdp(
        seed, num_states=4, num_actions=2, num_outcomes=2, num_terminal=1, horizon=2 + seed % 2
    )
    return mdp, *np.random.default_rng(seed).normal(size=(2, *SHAPE))


def mean_variance(episodes):
    mean = episodes.probability @ episodes.returns
    surprise = episodes.log_prob.sum(0) - episodes.reference_log_prob.sum(0)
    return mean - episodes.probability @ (0.3 * (episodes.returns - mean) ** 2 + 0.1 * surprise**2)


def by_hand(name, mdp, reference, gamma):
    anchor = np.array([oracle.log_softmax(row) for row in reference])

    def value(params):
        episodes = oracle.every_episode(mdp, lambda states: params[states[-1]])
        if name == "best":
            return oracle.best_of(episodes, 2, gamma, mdp.initial)
        chance, paid = (
            np.array([e.probability for e in episodes]),
            np.array([e.paid(gamma) for e in episodes]),
        )
        logs = [np.array(e.log_probs) for e in episodes]
        ratios = [own - anchor[e.states[:-1], e.actions] for own, e in zip(logs, episodes)]
        if name == "own":
            surprise = np.array([each.sum() for each in ratios])
            return chance @ paid - chance @ (0.3 * (paid - chance @ paid) ** 2 + 0.1 * surprise**2)
        penalties = [each @ gamma ** np.arange(len(each)) for each in (ratios if name == "kl" else logs)]
        return chance @ (paid - 0.3 * np.array(penalties))

    return value


OBJECTIVES = {
    "entropy": entropy_regularized(0.3),
    "kl": kl_regularized(0.3),
    "best": best_of(2),
    "own": mean_variance,
}


@pytest.mark.parametrize("name", OBJECTIVES)
@settings(derandomize=True, deadline=None, max_examples=4)
@given(seed=st.integers(0, 1000), gamma=st.sampled_from([1.0, 0.7]))
def test_value_and_gradient_agree_with_listed_episodes(name, seed, gamma):
    mdp, params, reference = problem(seed)
    asked, value = (
        {"gamma": gamma, "objective": OBJECTIVES[name], "reference": reference},
        by_hand(name, mdp, reference, gamma),
    )
    assert pg.exact.objective(mdp, pg.table_policy, params, **asked) == pytest.approx(
        value(params), abs=1e-12
    )
    found = pg.exact.gradient(mdp, pg.table_policy, params, **asked)
    np.testing.assert_allclose(found, oracle.complex_step(value, params), atol=1e-12)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_under_the_callers_transformations(name):
    mdp, params, reference = problem(1)
    asked = {"gamma": 0.9, "objective": OBJECTIVES[name], "reference": reference}
    wanted = oracle.complex_step(by_hand(name, mdp, reference, 0.9), params)
    with jax.enable_x64():
        by_grad = jax.jit(jax.grad(lambda p: pg.exact.objective(mdp, pg.table_policy, p, **asked)))(params)
        mapped = jax.vmap(lambda p: pg.exact.gradient(mdp, pg.table_policy, p, **asked))(params[None])
    np.testing.assert_allclose(by_grad, wanted, atol=1e-12)
    np.testing.assert_allclose(mapped[0], wanted, atol=1e-12)


def test_pass_at_k_where_the_episodes_are_far_too_many_to_list():
    lake = pg.tabulate("FrozenLake-misc")
    params = np.random.default_rng(0).normal(size=(lake.observation[0].size, lake.num_actions))
    at = lake, pg.table_policy, params
    chance, slope = pg.exact.objective(*at, gamma=1), pg.exact.gradient(*at, gamma=1)
    assert pg.exact.objective(*at, gamma=1, objective=best_of(8)) == pytest.approx(
        1 - (1 - chance) ** 8, rel=1e-11
    )
    found = pg.exact.gradient(*at, gamma=1, objective="Best_Of(k=8)")
    np.testing.assert_allclose(found, 8 * (1 - chance) ** 7 * slope, atol=1e-13)


def test_a_kl_penalty_with_no_horizon_has_the_known_optimum():
    # One state: the best policy is the reference tilted by exp(reward / beta).
    mdp, reference = pg.TabularMDP(np.ones((1, 3, 1)), [[0.0, 1.0, 0.5]], [1.0]), np.array([[0.3, -1.0, 0.0]])
    asked = {"gamma": 0.5, "objective": kl_regularized(0.5), "reference": reference}
    best = pg.exact.ascend(mdp, pg.table_policy, reference, learning_rate=2.0, updates=60, **asked).params
    shift = best - reference - mdp.reward / 0.5
    assert np.ptp(shift) < 1e-6


def test_an_edit_of_ones_own_objective_is_seen():
    mdp, params, _ = problem(0)
    factor = [1.0]

    def scaled(episodes):
        return factor[0] * episodes.probability @ episodes.returns

    once = pg.exact.objective(mdp, pg.table_policy, params, gamma=1, objective=scaled)
    factor[0] = 2.0
    assert pg.exact.objective(mdp, pg.table_policy, params, gamma=1, objective=scaled) == pytest.approx(
        2 * once
    )


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"objective": kl_regularized(0.1)}, "needs reference="),
        (
            {"objective": kl_regularized(0.1), "reference": np.tile([0, -1e4], (4, 1))},
            "gives action 1 no chance",
        ),
        ({"objective": kl_regularized(0.1), "reference": np.zeros(3)}, "reference must be parameters"),
        ({"objective": lambda episodes: episodes.returns}, "must return one number"),
        ({"objective": best_of(2), "tail": np.ones(4)}, "takes no tail"),
        ({"objective": "kl_regularised(0.1)"}, "Did you mean 'kl_regularized'"),
        ({"objective": best_of}, "needs its k"),
        ({"objective": 3}, "pg.objectives"),
    ],
)
def test_bad_input_is_refused_by_name(asked, message):
    mdp, params, _ = problem(0)
    with pytest.raises(pg.InputError, match=message):
        pg.exact.gradient(mdp, pg.table_policy, params, gamma=1, **asked)


def test_an_action_that_both_policies_mask_is_no_obstacle():
    mdp, params, reference = problem(2)

    def masked(params, obs):
        return (obs @ params).at[1].add(jnp.where(obs[0] > 0, -jnp.inf, 0))

    def nearly(table):
        return table + np.where(np.arange(8).reshape(SHAPE) == 1, -200, 0)

    for objective in (kl_regularized(0.2), entropy_regularized(0.2), best_of(2)):
        found = pg.exact.gradient(mdp, masked, params, gamma=1, objective=objective, reference=reference)
        wanted = pg.exact.gradient(
            mdp, pg.table_policy, nearly(params), gamma=1, objective=objective, reference=nearly(reference)
        )
        np.testing.assert_allclose(found, wanted, atol=1e-12)
