import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pg_jax as pg
from tests.exact.oracles import (
    complex_step,
    flat,
    iterated_values,
    linear_policy,
    network_params,
    network_policy,
    numpy_probs,
)


def random_tables(seed):
    rng = np.random.default_rng(seed)
    transition = rng.dirichlet(np.ones(5), (5, 2))
    transition = 0.8 * transition + 0.2 * np.eye(5)[4]  # so that 200 steps leave 0.8^200 = 4e-20
    terminal = np.arange(5) == 4
    return (
        transition,
        rng.normal(size=(5, 2, 5)),
        rng.dirichlet(np.ones(5)),
        terminal,
        rng.normal(size=(5, 2)),
    )


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    st.integers(0, 10**6),
    st.sampled_from([0, 0.5, 0.99, 1]),
    st.sampled_from([None, 1, 2, 7, 30]),
    st.booleans(),
)
def test_agrees_with_complex_step_through_value_iteration(seed, gamma, horizon, bootstrap):
    transition, reward, initial, terminal, obs = tables = random_tables(seed)
    mdp, params = pg.TabularMDP(*tables, horizon), network_params(seed)
    tail = np.arange(5.0) if bootstrap and horizon else None

    def values(params):
        probs = numpy_probs(params, obs)
        return iterated_values(
            transition, reward, terminal, probs, gamma, horizon or 200, 0 if tail is None else tail
        )

    arguments, keywords = (mdp, network_policy, params), {"gamma": gamma, "tail": tail}
    expected = complex_step(lambda params: initial @ values(params), params)
    np.testing.assert_allclose(flat(pg.exact.gradient(*arguments, **keywords)), expected, atol=1e-12, rtol=0)
    assert pg.exact.objective(*arguments, **keywords) == pytest.approx(initial @ values(params), abs=1e-12)
    np.testing.assert_allclose(pg.exact.values(*arguments, **keywords), values(params), atol=1e-12, rtol=0)
    q_values = pg.exact.q_values(*arguments, **keywords)
    np.testing.assert_allclose(
        (q_values * numpy_probs(params, obs)).sum(1), values(params), atol=1e-12, rtol=0
    )


@pytest.mark.parametrize(("p", "value"), [(2 - 2**0.5, -11.656854), (0.95, -44.2105), (0.05, -82.1053)])
def test_short_corridor(p, value):
    arguments = (pg.exact.short_corridor(), linear_policy, np.log([[1 - p, p]]))
    assert pg.exact.objective(*arguments, gamma=1) == pytest.approx(value, abs=5e-5)
    assert pg.exact.objective(*arguments, gamma=1) == pytest.approx((2 * p - 4) / (p * (1 - p)), rel=1e-12)
    slope = 2 - (2 * p - 4) * (1 - 2 * p) / (p * (1 - p))
    np.testing.assert_allclose(pg.exact.gradient(*arguments, gamma=1), [[-slope, slope]], atol=1e-10)


def test_gridworld_of_figure_4_1():
    cells = np.array(np.divmod(np.arange(16), 4)).T
    moved = np.clip(cells[:, None] + [[0, 1], [0, -1], [1, 0], [-1, 0]], 0, 3) @ [4, 1]
    mdp = pg.TabularMDP(
        np.eye(16)[moved], -np.ones((16, 4)), np.ones(16) / 16, np.isin(np.arange(16), (0, 15))
    )
    values = pg.exact.values(mdp, linear_policy, np.zeros((16, 4)), gamma=1)
    np.testing.assert_allclose(values[:4], [0, -14, -20, -22], atol=1e-12)


def test_tables_over_time_hold_the_values_of_shorter_horizons():
    mdp, params, tail = pg.TabularMDP(*random_tables(0), 4), network_params(0), np.arange(5.0)
    for routine in (pg.exact.values, pg.exact.q_values):
        table = routine(mdp, network_policy, params, gamma=0.9, tail=tail, by_time=True)
        for time in range(4):
            shorter = routine(mdp.replace(horizon=4 - time), network_policy, params, gamma=0.9, tail=tail)
            np.testing.assert_allclose(table[time], shorter, atol=1e-14)
        assert (table[4].T == [0, 1, 2, 3, 0]).all()


@pytest.mark.parametrize("horizon", [None, 6])
def test_occupancy_gives_the_objective_and_sums_to_one_with_terminal_states(horizon):
    mdp, params = pg.TabularMDP(*random_tables(1), horizon), network_params(1)
    arguments = (mdp, network_policy, params)
    rho = pg.exact.occupancy(*arguments, gamma=0.9, normalized=True)
    paid = rho @ (numpy_probs(params, mdp.observation) * mdp.mean_reward).sum(1)
    assert paid == pytest.approx(pg.exact.objective(*arguments, gamma=0.9, normalized=True), abs=1e-14)
    assert rho[4] == 0
    counted = pg.exact.occupancy(*arguments, gamma=0.9, normalized=True, count_terminal=True)
    assert counted.sum() == pytest.approx(1 - 0.9 ** (horizon or np.inf), abs=1e-14)


def test_a_vast_horizon_costs_no_more_than_the_episodes_last():
    mdp, params = pg.TabularMDP(*random_tables(2)), network_params(2)
    vast = pg.exact.gradient(mdp.replace(horizon=10**9), network_policy, params, gamma=0.9)
    np.testing.assert_allclose(
        flat(vast), flat(pg.exact.gradient(mdp, network_policy, params, gamma=0.9)), atol=1e-13
    )


def test_a_vast_horizon_that_episodes_would_reach_is_refused():
    endless = pg.TabularMDP(transition=[[[1], [1]]], reward=[[0, 1]], initial=[1], horizon=10**9)
    lqg = pg.LQG(horizon=10**9)
    for at in ((endless, pg.table_policy, np.zeros((1, 2))), (lqg, lqg.policy, lqg.init_params())):
        for call in (functools.partial(pg.exact.gradient, gamma=1), pg.sample_batch):
            with pytest.raises(pg.InputError, match="past the limit of 1,000,000"):
                call(*at)
    with pytest.raises(pg.InputError, match="past the limit of 1,000,000"):
        pg.exact.optimal_values(endless, gamma=1)


def masked_policy(params, obs):
    return pg.Categorical(jnp.where(jnp.array([True, True, False]), obs @ params, -jnp.inf))


def test_a_masked_action_is_as_good_as_absent():
    mdp, params = pg.exact.random_mdp(0), np.random.default_rng(0).normal(size=(5, 3))
    without = pg.TabularMDP(mdp.transition[:, :2], mdp.reward[:, :2], mdp.initial)
    expected = pg.exact.gradient(without, linear_policy, params[:, :2], gamma=0.9)
    found = pg.exact.gradient(mdp, masked_policy, params, gamma=0.9)
    np.testing.assert_allclose(found, np.pad(expected, [(0, 0), (0, 1)]), atol=1e-14)
    variance = pg.exact.moments(without, linear_policy, params[:, :2], gamma=0.9).variance
    assert pg.exact.moments(mdp, masked_policy, params, gamma=0.9).variance == pytest.approx(
        variance, rel=1e-12
    )


def test_gamma_one_needs_an_ending_only_where_the_policy_goes():
    # State 2 pays for ever and state 3 idles for ever; only the third action leads to state 2.
    moves = np.array([[1, 0, 2], [1, 1, 1], [2, 2, 2], [3, 3, 3]])
    reward = np.array([[1.0, 2, 0], [0, 0, 0], [1, 1, 1], [0, 0, 0]])
    mdp, params = pg.TabularMDP(np.eye(4)[moves], reward, [1, 0, 0, 0], [0, 1, 0, 0]), np.zeros((4, 3))
    np.testing.assert_allclose(pg.exact.values(mdp, masked_policy, params, gamma=1), [3, 0, np.nan, 0])
    np.testing.assert_allclose(pg.exact.gradient(mdp, masked_policy, params, gamma=1)[0], [-2, 2, 0])
    with pytest.raises(pg.InputError, match="never end.*state 2"):
        pg.exact.objective(mdp, linear_policy, params, gamma=1)


@pytest.mark.parametrize("x64", [False, True])
def test_results_are_float64_and_settings_stay(x64):
    mdp = pg.TabularMDP(*random_tables(3))
    params = jax.tree.map(lambda leaf: leaf.astype(np.float32), network_params(3))
    expected = pg.exact.gradient(mdp, network_policy, jax.tree.map(np.float64, params), gamma=0.9)
    with jax.enable_x64(x64), jax.default_matmul_precision("bfloat16"):
        found = pg.exact.gradient(mdp, network_policy, jax.tree.map(jnp.asarray, params), gamma=0.9)
        assert isinstance(pg.exact.objective(mdp, network_policy, params, gamma=0.9), np.float64)
        assert (jax.config.jax_enable_x64, jax.config.jax_default_matmul_precision) == (x64, "bfloat16")
    assert found["out"].dtype == np.float64
    np.testing.assert_array_equal(flat(found), flat(expected))


@pytest.mark.parametrize(("horizon", "gamma"), [(None, 1.0), (5, 0.9)])
def test_objective_and_gradient_can_be_transformed_under_x64(horizon, gamma):
    mdp, params = pg.TabularMDP(*random_tables(4), horizon), network_params(4)
    expected = flat(pg.exact.gradient(mdp, network_policy, params, gamma=gamma))
    with jax.enable_x64():
        slope = jax.jit(jax.grad(lambda point: pg.exact.objective(mdp, network_policy, point, gamma=gamma)))(
            params
        )
        stacked = jax.tree.map(lambda leaf: leaf[None], params)
        mapped = jax.jit(jax.vmap(lambda point: pg.exact.gradient(mdp, network_policy, point, gamma=gamma)))(
            stacked
        )
    np.testing.assert_allclose(flat(slope), expected, atol=1e-13)
    np.testing.assert_allclose(flat(mapped), expected, atol=1e-13)


def test_integer_leaves_get_a_gradient_of_zero():
    def policy(params, obs):
        return pg.Categorical(obs @ params["table"][:, params["order"]])

    mdp, params = pg.exact.random_mdp(0), {"order": np.arange(3), "table": np.zeros((5, 3))}
    expected = pg.exact.gradient(mdp, linear_policy, params["table"], gamma=0.9)
    for found in (
        pg.exact.gradient(mdp, policy, params, gamma=0.9),
        pg.exact.moments(mdp, policy, params, gamma=0.9).mean,
    ):
        np.testing.assert_allclose(found["table"], expected, atol=1e-14)
        np.testing.assert_array_equal(found["order"], np.zeros(3))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gamma": 1.5}, r"gamma must be in \[0, 1\]"),
        ({"gamma": np.nan}, "gamma must be a number"),
        ({"params": np.zeros((5, 2))}, "has 3 actions"),
        ({"params": np.zeros((5, 3), int)}, "floating-point"),
        ({"params": np.full((5, 3), np.nan)}, "logits in state 0"),
        ({"policy": lambda params, obs: pg.Gaussian(obs @ params, 0.0)}, "pg.Categorical"),
        ({"tail": np.zeros(5)}, "no horizon"),
        ({"mdp": "FrozenLake-misc"}, "pg.tabulate"),
    ],
)
def test_bad_input_is_named(changes, message):
    good = {"mdp": pg.exact.random_mdp(0), "policy": linear_policy, "params": np.zeros((5, 3)), "gamma": 0.9}
    with pytest.raises(pg.InputError, match=message):
        pg.exact.gradient(**good | changes)
