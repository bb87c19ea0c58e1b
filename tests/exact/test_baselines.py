import numpy as np
import pytest

import pg_jax as pg
from tests.exact.oracles import network_params, network_policy, probs_and_scores

MDP = pg.exact.random_mdp(1, num_states=4, num_actions=2, num_terminal=1, num_features=2)


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize(("horizon", "by_time"), [(None, False), (4, False), (4, True)])
def test_no_change_to_the_optimal_baseline_lowers_the_variance(horizon, by_time, width):
    arguments = (MDP.replace(horizon=horizon), network_policy, network_params(0, width=width))
    best, textbook = (
        pg.exact.optimal_baseline(*arguments, gamma=0.9, by_time=by_time, per_step=per_step)
        for per_step in (False, True)
    )
    change = np.random.default_rng(0).normal(size=best.shape)
    least, above, below, plain = (
        pg.exact.moments(*arguments, gamma=0.9, values=values).variance
        for values in (best, best + change, best - change, textbook)
    )
    # The variance is quadratic in the baseline, so it is symmetric only about its minimum.
    assert above == pytest.approx(below, rel=1e-12)
    assert least < min(above, plain)


def test_per_step_baseline_is_the_textbook_formula():
    arguments = (MDP, network_policy, network_params(0))
    probs, scores = probs_and_scores(MDP, arguments[2])
    weights = probs * (scores**2).sum(2)
    expected = (weights * pg.exact.q_values(*arguments, gamma=0.9)).sum(1) / weights.sum(1)
    np.testing.assert_allclose(
        pg.exact.optimal_baseline(*arguments, gamma=0.9, per_step=True), expected, atol=1e-13
    )
