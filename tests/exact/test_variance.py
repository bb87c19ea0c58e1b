import numpy as np
import pytest

import pg_jax as pg
from tests.exact.oracles import episodes, flat, network_params, network_policy, probs_and_scores

GAMMA = 0.8
MDP = pg.exact.random_mdp(
    1, num_states=4, num_actions=2, num_outcomes=2, num_terminal=1, num_features=2, horizon=4
)
NARROW, WIDE = network_params(0, width=1), network_params(0, width=3)  # fewer and more parameters than scores
CRITIC = np.random.default_rng(0).normal(size=(5, 4))


def step_terms(params, values, lam=1.0, time_limit="terminal", discount_steps=True, total_return=False):
    """Probability [N], steps, and each step's term [N, H, P], of every episode."""
    probs, scores = probs_and_scores(MDP, params)
    critic = np.broadcast_to(0.0 if values is None else values, (5, 4)) * ~MDP.terminal
    critic[4] *= time_limit == "bootstrap"
    chances, paths = zip(*episodes(MDP, probs))
    terms = np.zeros((len(paths), 4, scores.shape[2]))
    for row, steps in zip(terms, paths):
        errors = [r + GAMMA * critic[t + 1, after] - critic[t, s] for t, (s, _, r, after) in enumerate(steps)]
        whole = sum(GAMMA**t * step[2] for t, step in enumerate(steps))
        whole += GAMMA ** len(steps) * critic[len(steps), steps[-1][3]]
        for t, (s, a, _, _) in enumerate(steps):
            advantage = sum((GAMMA * lam) ** lag * error for lag, error in enumerate(errors[t:]))
            row[t] = scores[s, a] * (whole if total_return else GAMMA ** (t * discount_steps) * advantage)
    return np.array(chances), paths, terms


SETTINGS = [
    {"values": None},
    {"values": CRITIC[0]},
    {"values": CRITIC[0], "lam": 0.0},
    {"values": CRITIC[0], "lam": 0.6, "discount_steps": False},
    {"values": None, "total_return": True},
]
BOOTSTRAPPED = [
    {"values": CRITIC, "lam": 0.7},
    {"values": CRITIC, "lam": 0.7, "time_limit": "bootstrap"},
    {"values": CRITIC[0], "total_return": True, "time_limit": "bootstrap"},
]


@pytest.mark.parametrize("params", [NARROW, WIDE])
@pytest.mark.parametrize("keywords", SETTINGS + BOOTSTRAPPED)
def test_moments_match_enumeration(params, keywords):
    chance, _, terms = step_terms(params, **keywords)
    estimates = terms.sum(axis=1)
    found = pg.exact.moments(MDP, network_policy, params, gamma=GAMMA, **keywords)
    np.testing.assert_allclose(flat(found.mean), chance @ estimates, atol=1e-13)
    assert found.variance == pytest.approx(chance @ ((estimates - chance @ estimates) ** 2).sum(1), rel=1e-12)


@pytest.mark.parametrize("keywords", SETTINGS)
def test_no_horizon_is_the_limit_of_long_ones(keywords):
    mdp = pg.exact.random_mdp(2, num_states=4, num_actions=2, num_terminal=2, num_features=2)
    endless, long = (
        pg.exact.moments(mdp.replace(horizon=horizon), network_policy, WIDE, gamma=GAMMA, **keywords)
        for horizon in (None, 200)
    )
    np.testing.assert_allclose(flat(endless.mean), flat(long.mean), atol=1e-12)
    assert endless.variance == pytest.approx(long.variance, rel=1e-12)


@pytest.mark.parametrize("params", [NARROW, WIDE])
def test_parts_match_conditional_variances_by_enumeration(params):
    chance, paths, terms = step_terms(params, CRITIC, lam=0.7)

    def explained(depth):
        """The sum over steps of E |E[term | the step's first `depth` fields]|^2."""
        total = 0.0
        for t in range(4):
            labels = [steps[t][:depth] if t < len(steps) else () for steps in paths]
            for label in set(labels):
                group = np.array([entry == label for entry in labels])
                total += np.sum((chance[group] @ terms[group, t]) ** 2) / chance[group].sum()
        return total

    parts = pg.exact.variance_parts(MDP, network_policy, params, gamma=GAMMA, values=CRITIC, lam=0.7)
    expected = np.diff([explained(0), explained(1), explained(2), chance @ (terms**2).sum((1, 2))])
    np.testing.assert_allclose([parts.state, parts.action, parts.future], expected, rtol=1e-11)
    assert (
        parts.total
        == pg.exact.moments(MDP, network_policy, params, gamma=GAMMA, values=CRITIC, lam=0.7).variance
    )


def test_parts_with_no_horizon():
    endless, long = (
        pg.exact.variance_parts(MDP.replace(horizon=horizon), network_policy, WIDE, gamma=GAMMA)
        for horizon in (None, 200)
    )
    assert vars(endless) == pytest.approx(vars(long), rel=1e-11)


@pytest.mark.parametrize("keywords", [{"total_return": True}, {"discount_steps": False}])
def test_undiscounted_scores_are_refused_where_episodes_never_end(keywords):
    mdp = pg.exact.random_mdp(0, num_states=4, num_actions=2, num_features=2)
    with pytest.raises(pg.InputError, match="never end"):
        pg.exact.moments(mdp, network_policy, WIDE, gamma=GAMMA, **keywords)
