from itertools import product

import numpy as np
import pytest

import pg_jax as pg


@pytest.mark.parametrize("name", ["FrozenLake-misc", "FrozenLake-v1"])
@pytest.mark.parametrize(
    ("gamma", "horizon", "value"), [(0.99, None, 0.5420259320), (1, None, 14 / 17), (1, 100, 0.7441902878)]
)
def test_published_values_of_frozen_lake(name, gamma, horizon, value):
    mdp = pg.tabulate(name).replace(horizon=horizon)
    assert pg.exact.optimal_values(mdp, gamma=gamma)[0] == pytest.approx(value, abs=5e-11)


@pytest.mark.parametrize(("seed", "gamma"), [(0, 0.0), (1, 0.9), (2, 0.999), (3, 1.0)])
def test_matches_the_best_of_all_deterministic_policies(seed, gamma):
    mdp = pg.exact.random_mdp(seed, num_terminal=1)
    transition, live = mdp.transition, np.arange(4)
    values = [
        np.linalg.solve(np.eye(4) - gamma * transition[live, actions, :4], mdp.mean_reward[live, actions])
        for actions in product(range(3), repeat=4)
    ]
    np.testing.assert_allclose(
        pg.exact.optimal_values(mdp, gamma=gamma), [*np.max(values, axis=0), 0], atol=1e-12
    )


def test_table_over_time():
    table = pg.exact.optimal_values(pg.exact.short_corridor(horizon=4), gamma=1, by_time=True)
    assert table[:, 0].tolist() == [-3, -3, -2, -1, 0]


def test_gamma_one_avoids_traps_and_refuses_endless_gain():
    transition, terminal = np.eye(3)[[[1, 2], [1, 1], [2, 2]]], [0, 0, 1]
    mdp = pg.TabularMDP(transition, [[5, -1], [0, 0], [0, 0]], [1, 0, 0], terminal)
    np.testing.assert_array_equal(pg.exact.optimal_values(mdp, gamma=1), [-1, np.nan, 0])
    with pytest.raises(pg.InputError, match="under every policy"):
        pg.exact.optimal_values(mdp.replace(initial=[0, 1, 0]), gamma=1)
    with pytest.raises(pg.InputError, match="earn more"):
        pg.exact.optimal_values(
            pg.TabularMDP(np.eye(2)[[[0, 1], [1, 1]]], np.ones((2, 2)), [1, 0], [0, 1]), gamma=1
        )
