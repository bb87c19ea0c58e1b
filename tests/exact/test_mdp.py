import jax
import numpy as np
import pytest
from scipy import sparse, stats

import pg_jax as pg

TRANSITION = np.array(
    [[[0.25, 0.75, 0], [0, 0.5, 0.5]], [[1, 0, 0], [0, 0.125, 0.875]], [[0, 0, 0], [0, 0, 0]]]
)
REWARD = np.arange(18.0).reshape(3, 2, 3)
GOOD = {
    "transition": TRANSITION,
    "reward": REWARD,
    "initial": [0.25, 0.75, 0],
    "terminal": [False, False, True],
}


def changed(index, value):
    table = TRANSITION.copy()
    table[index] = value
    return table


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transition": changed((1, 0, 0), 0.9999)}, r"transition\[1, 0\] sums to 0.9999"),
        ({"transition": changed((0, 1), [-0.5, 1, 0.5])}, r"transition\[0, 1\] holds a negative"),
        ({"transition": changed((0, 0, 2), np.nan)}, "NaN"),
        ({"transition": changed((0, 0, 2), np.inf)}, "sums to inf"),
        ({"transition": TRANSITION[:, :, :2]}, r"must be \[S, A, S\]"),
        ({"transition": [[[1]], [[0, 1]]]}, "rectangular"),
        ({"transition": sparse.eye_array(4, 3)}, r"\[S \* A, S\]"),
        ({"terminal": None}, r"transition\[2, 0\] sums to 0"),
        ({"terminal": [2]}, "mask of shape"),
        ({"reward": np.zeros(3)}, "reward has shape"),
        ({"reward": np.full((3, 2), np.inf)}, "reward must be finite"),
        ({"initial": [0.5, 0.6, 0]}, "initial sums to 1.1"),
        ({"initial": [1, 0]}, "initial has shape"),
        ({"observation": np.eye(2)}, "one row for each of 3 states"),
        ({"horizon": 0}, "horizon must be at least 1"),
        ({"horizon": 2.5}, "whole number"),
    ],
)
def test_bad_tables_are_named(changes, message):
    with pytest.raises(pg.InputError, match=message):
        pg.TabularMDP(**GOOD | changes)


def test_float32_rows_are_rescaled_and_the_input_is_left_alone():
    thirds = np.full((3, 1, 3), 1 / 3, np.float32)
    mdp = pg.TabularMDP(thirds, np.zeros((3, 1)), thirds[0, 0])
    np.testing.assert_allclose(mdp.transition, 1 / 3, rtol=1e-15)
    pg.TabularMDP(**GOOD)
    assert not TRANSITION[2].any()
    assert TRANSITION.flags.writeable


@pytest.mark.parametrize("width", [2, 7])  # stored narrower than S, and at full width
def test_dense_sparse_and_listed_tables_agree(width):
    listed = pg.exact.random_mdp(0, num_states=6, num_outcomes=width, num_terminal=1)
    transition, reward = listed.transition, listed.reward
    matrices = [sparse.coo_matrix(table.reshape(18, 6)) for table in (transition, reward)]
    for tables in ((transition, reward), matrices, (matrices[0], reward)):
        mdp = pg.TabularMDP(*tables, listed.initial, listed.terminal)
        np.testing.assert_allclose(mdp.transition, transition, atol=1e-15)
        np.testing.assert_allclose(mdp.reward, reward, atol=1e-14)
        np.testing.assert_allclose(mdp.mean_reward, listed.mean_reward, atol=1e-14)


def test_replace_makes_another_environment():
    mdp = pg.TabularMDP(**GOOD)
    limited = mdp.replace(horizon="5")
    assert (mdp.default_params.max_steps_in_episode, limited.default_params.max_steps_in_episode) == (
        2**31 - 1,
        5,
    )
    assert len({mdp, limited}) == 2
    with pytest.raises(pg.InputError, match="build a new"):
        mdp.replace(reward=REWARD)


@pytest.mark.parametrize("x64", [False, True])
def test_steps_follow_the_tables_in_float32(x64):
    mdp, keys = (
        pg.TabularMDP(**GOOD, observation=np.arange(3.0), horizon=1),
        jax.random.split(jax.random.key(0), 8000),
    )
    with jax.enable_x64(x64):
        first, state = jax.vmap(mdp.reset)(keys[:4000])
        out = jax.vmap(mdp.step, (0, 0, None))(keys[4000:], state, 1)
    obs, state, reward, terminated, truncated, info = jax.device_get(out)
    assert obs.dtype == reward.dtype == np.float32
    before, after = np.asarray(first).astype(int), info["final_observation"].astype(int)
    counts, law = (
        np.bincount(3 * before + after, minlength=9),
        (mdp.initial[:, None] * TRANSITION[:, 1]).ravel(),
    )
    assert stats.chisquare(counts[law > 0], 4000 * law[law > 0]).pvalue > 1e-3
    assert (reward == REWARD[before, 1, after]).all()
    assert (terminated == (after == 2)).all()
    assert truncated.all() and (state.time == 0).all() and (obs < 2).all()


def test_an_episode_that_starts_in_a_terminal_state_returns_zero():
    mdp = pg.TabularMDP(**GOOD | {"initial": [0, 0, 1]}, horizon=3)
    assert pg.exact.objective(mdp, pg.table_policy, np.ones((3, 2)), gamma=1) == 0
    assert not pg.exact.gradient(mdp, pg.table_policy, np.ones((3, 2)), gamma=1).any()
    assert pg.exact.moments(mdp, pg.table_policy, np.ones((3, 2)), gamma=1, values=np.ones(3)).variance == 0
    _, _, reward, terminated, _ = mdp.step_env(jax.random.key(0), mdp.reset_env(jax.random.key(1))[1], 0)
    assert (reward, terminated) == (0, True)
