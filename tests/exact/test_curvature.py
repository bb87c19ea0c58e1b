import numpy as np
import pytest

import pg_jax as pg
from tests.exact.oracles import episodes, flat, network_params, network_policy, probs_and_scores

MDP = pg.exact.random_mdp(
    1, num_states=4, num_actions=2, num_outcomes=2, num_terminal=1, num_features=2, horizon=3
)
PARAMS = network_params(0, width=1)


@pytest.mark.parametrize(
    ("mdp", "policy", "params"),
    [
        (MDP, network_policy, PARAMS),
        (MDP.replace(horizon=None), network_policy, PARAMS),
        (pg.LQG(), pg.LQG.policy, pg.LQG().init_params()),
    ],
)
def test_hessian_is_the_slope_of_the_gradient(mdp, policy, params):
    direction = {name: np.random.default_rng(0).normal(size=leaf.shape) for name, leaf in params.items()}
    above, below = (
        flat(
            pg.exact.gradient(
                mdp, policy, {name: params[name] + h * direction[name] for name in params}, gamma=0.9
            )
        )
        for h in (1e-6, -1e-6)
    )
    # Rounding leaves a central difference about 1e-16 / 1e-6 of the gradient's size.
    found = pg.exact.hessian(mdp, policy, params, gamma=0.9) @ flat(direction)
    np.testing.assert_allclose(found, (above - below) / 2e-6, atol=1e-8 * np.abs(above).max())


def test_fisher_matches_enumeration_and_gives_the_natural_gradient():
    probs, scores = probs_and_scores(MDP, PARAMS)
    expected = sum(
        chance * 0.9**t * np.outer(scores[s, a], scores[s, a])
        for chance, steps in episodes(MDP, probs)
        for t, (s, a, _, _) in enumerate(steps)
    )
    arguments = (MDP, network_policy, PARAMS)
    np.testing.assert_allclose(pg.exact.fisher(*arguments, gamma=0.9), expected, atol=1e-14)
    for damping in (0, 0.1):
        step = flat(pg.exact.natural_gradient(*arguments, gamma=0.9, damping=damping))
        residual = (expected + damping * np.eye(4)) @ step - flat(pg.exact.gradient(*arguments, gamma=0.9))
        assert np.abs(residual).max() < 1e-14 * np.abs(step).max()


def test_natural_gradient_of_a_table_is_the_centred_advantage():
    arguments = (pg.exact.random_mdp(0), pg.table_policy, 3 * np.random.default_rng(0).normal(size=(5, 3)))
    q_values = pg.exact.q_values(*arguments, gamma=0.9)
    expected = q_values - q_values.mean(axis=1, keepdims=True)
    np.testing.assert_allclose(pg.exact.natural_gradient(*arguments, gamma=0.9), expected, atol=1e-10)
