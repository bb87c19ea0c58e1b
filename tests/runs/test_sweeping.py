import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pg_jax as pg
from pg_jax.runs import placement
from pg_jax.runs.planning import groups
from pg_jax.runs.planning.grids import read_grid
from tests.runs.toys import ENV, Runs, assert_same_bits, sweep, uneven_walk, walk


def test_every_point_gets_its_own_settings():
    grid = {"drift": [1, "2.5", 4], "num_envs": [1, 2], "Env.Gravity": np.float32([0.1, 5])}
    results = sweep(walk(noise=0), grid=grid, seeds=3, eval_episodes=1)
    assert results["episode_return"].dims == ("drift", "num_envs", "env.gravity", "seed", "step")
    assert results["env.gravity"].values.tolist() == [0.1, 5]
    updates = results["step"] // (10 * results["num_envs"])
    assert (results["eval_return"] == results["drift"] * updates).all()
    assert (results["steps_taken"] == updates * 10 * results["num_envs"]).all()
    assert (abs(results["gravity"] - results["env.gravity"]) < 1e-6).all()


def test_listed_points_may_leave_settings_out():
    points = [{"drift": 2}, {"drift": 3, "num_envs": 2}, {}, {"drift": 2}]
    results = sweep(walk(noise=0), grid=points, seeds=1, eval_episodes=1)
    assert results["eval_return"].dims == ("point", "seed", "step")
    np.testing.assert_array_equal(results["eval_return"][:, 0, -1], [20, 15, 10, 20])
    np.testing.assert_array_equal(results["drift"], [2, 3, np.nan, 2])


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.lists(st.integers(0, 2**32 - 1), min_size=1, max_size=9, unique=True), st.sampled_from([1, 2, 4]))
def test_a_seed_is_the_same_wherever_it_stands(seeds, chunk_size):
    for algorithm in (walk(), uneven_walk()):
        results = sweep(algorithm, seeds=seeds, chunk_size=chunk_size)
        assert results["seed"].values.tolist() == seeds
        for seed in seeds[::3]:
            alone, within = pg.train(algorithm, ENV, steps=100, seed=seed).curves, results.sel(seed=seed)
            np.testing.assert_array_equal(within["steps_taken"], alone["steps_taken"])
            np.testing.assert_allclose(within["draw"], alone["draw"], atol=1e-6)


@pytest.mark.parametrize("recipe", [pg.reinforce, functools.partial(pg.ppo, epochs=1)])
def test_seeds_differ_and_match_their_single_runs(recipe):
    algorithm = recipe(hidden=(), num_envs=4, num_steps=32)
    results = pg.sweep(algorithm, ENV, steps=512, seeds=4, log_points=2)
    assert len(set(results["gradient_norm"].values[:, -1])) == 4
    alone = pg.train(algorithm, ENV, steps=512, seed=3, log_points=2).curves
    np.testing.assert_array_equal(results["episode_return"].sel(seed=3), alone["episode_return"])
    np.testing.assert_allclose(results["gradient_norm"].sel(seed=3), alone["gradient_norm"], rtol=1e-4)


def test_other_floats_seeds_and_budgets_compile_nothing(compiles):
    sweep(grid={"drift": [1, 2]})
    compiles.clear()
    sweep(grid={"noise": [1, 2], "env.gravity": [1, 2]}, seeds=[5, 6, 7], steps=500)
    assert compiles == []


def test_a_diverged_run_is_marked_and_harms_no_other():
    healthy, results = sweep(walk(drift=0), chunk_size=4), sweep(walk(drift=0, fails_below=-1), chunk_size=4)
    expected = (healthy["episode_return"] < -1).any("step").values
    assert 0 < expected.sum() < 8
    np.testing.assert_array_equal(results["diverged"], expected)
    assert_same_bits(results.isel(seed=~expected), healthy.isel(seed=~expected))
    assert pg.stats.summary(results)["diverged"].item() == expected.sum()


def test_sampled_evaluation_is_an_option():
    greedy, sampled = sweep(eval_episodes=1), sweep(eval_episodes=1, eval_greedy=False)
    np.testing.assert_array_equal(greedy["eval_return"], greedy["episode_return"])
    assert len(np.unique(sampled["eval_return"] - sampled["episode_return"])) == 80


def test_the_callback_sees_each_run_once_with_its_labels():
    chunks = []
    results = sweep(grid={"drift": {"slow": 1, "fast": 2}}, seeds=3, callback=chunks.append)
    assert sorted(chunk.sizes["run"] for chunk in chunks) == [2, 2, 2]
    for run in (chunk.isel(run=i) for chunk in chunks for i in range(2)):
        wanted = results["episode_return"].sel(drift=run["drift"].item(), seed=run["seed"].item())
        np.testing.assert_array_equal(run["episode_return"], wanted)


class Peek:
    labels = ["a", "b"]

    def prepare(self, algorithm, env):
        pass

    def describe(self):
        return "peek"

    def code(self, algorithm, env, state):
        return ""

    def objective_code(self, algorithm, env):
        return ""

    def with_reference(self, algorithm, env, state, run_key):
        return state

    def measure(self, algorithm, env, state, key):
        both = jnp.array([algorithm.drift, state.steps[1]])
        return {"x": state.agent.params, "both": both, "word": jax.random.key_data(key)[0] / 1}

    def results(self, found, setups, setup_of):
        return {name: np.array(x) for name, x in found.items()}


def test_probes_see_each_run_at_each_point_and_change_nothing(tmp_path):
    plain = sweep(grid={"drift": [1, 2]}, seeds=3)
    probed = sweep(grid={"drift": [1, 2]}, seeds=3, probes=Peek(), out=tmp_path)
    assert_same_bits(probed[list(plain)], plain)
    assert (probed["x"] == probed["episode_return"]).all()
    assert (probed["both"].sel(probe="a") == probed["drift"]).all()
    assert (probed["both"].sel(probe="b") == probed["step"]).all()
    alone = pg.train(walk(), ENV, steps=100, seed=2, probes=Peek()).curves
    assert (probed["word"].sel(seed=2) == alone["word"]).all()
    assert len(np.unique(probed["word"])) == 30
    assert_same_bits(pg.load(tmp_path), probed)
    assert {"x", "both[a]", "both[b]"} < set(pg.to_pandas(probed))


def test_algorithms_can_be_an_axis():
    results = sweep(grid={"algorithm": {"even": walk(noise=0), "uneven": uneven_walk()}}, seeds=2)
    np.testing.assert_array_equal(results["episode_return"].sel(algorithm="even", seed=0), np.arange(1, 11))


def test_labels_are_readable_and_never_collide():
    gae = pg.estimators.gae
    estimators = [lambda batch: 0, lambda batch: 1, "td", gae, functools.partial(gae, lam=0.5)]
    grid = read_grid({"estimator": estimators, "hidden": [(), (8, 8), 4], "anneal": [True, False]}, str)
    assert grid.coordinates() == {
        "estimator": ["<lambda>", "<lambda> #2", "td", "gae", "gae(lam=0.5)"],
        "hidden": ["none", "8x8", "4"],
        "anneal": [True, False],
    }


def test_planning_applies_settings_a_few_times_for_any_number_of_floats(monkeypatch):
    calls, applied = [], groups.applied
    monkeypatch.setattr(groups, "applied", lambda *args: calls.append(1) or applied(*args))
    rates = np.random.default_rng(0).random(20_000)
    points = [{"learning_rate": r, "estimator.lam": 1 - r, "epochs": 1 + i % 2} for i, r in enumerate(rates)]
    found = groups.grouped(pg.ppo(), pg.make_env(ENV), read_grid(points, str))
    assert len(found) == 2 and len(calls) < 10
    algorithm, _ = found[1].one(12_345)
    assert algorithm == pg.ppo().with_settings(points[12_345])


def test_a_setting_may_be_a_float_in_one_estimator_and_a_count_in_another():
    def floating(batch, *, k=1.0): ...

    def counting(batch, *, k=1): ...

    grid = read_grid({"estimator": [floating, counting], "estimator.k": [1, 2, 3]}, str)
    found = groups.grouped(pg.a2c(), pg.make_env(ENV), grid)
    assert [group.points.tolist() for group in found] == [[0, 1, 2], [3], [4], [5]]
    assert [g.one(p)[0].estimator.settings["k"] for g in found for p in g.points] == [1, 2, 3, 1, 2, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"drfit": [1]}}, "Did you mean 'drift'"),
        ({"grid": {"env.gravty": [1]}}, "Did you mean 'gravity'"),
        ({"grid": {"gamma": [0.5, 1.5, 0.9]}}, r"gamma must be in \[0, 1\]"),
        ({"grid": {"gamma": [0.5, np.nan]}}, "must be a number"),
        ({"grid": {"gamma": [0.5, 0.5]}}, "twice"),
        ({"grid": {"gamma": [0.5], "GAMMA": [0.6]}}, "twice"),
        ({"grid": {"gamma": 0.5}}, "list of values"),
        ({"grid": {"gamma": []}}, "no values"),
        ({"grid": []}, "one or more points"),
        ({"grid": {"num_envs": [1, 100]}}, "below one update"),
        ({"grid": {"gamma": [0.5, 0.9], "drift": [1, 2]}}, "varies gamma, but training .* never reads it"),
        ({"grid": [{"gamma": 0.5, "drift": 1}, {"gamma": 0.9, "drift": 2}]}, "varies gamma"),
        ({"grid": {"anneal": [True, False]}}, "varies anneal"),
        ({"seeds": 0}, "at least 1"),
        ({"seeds": []}, "empty"),
        ({"seeds": [1, 2, 1]}, "Seed 1 is given 2 times"),
        ({"seeds": 10**12}, "too many"),
        ({"chunk_size": 0}, "at least 1"),
        ({"devices": []}, "local_devices"),
        ({"save_policies": True}, "needs a folder"),
    ],
)
def test_bad_input_is_refused_before_any_run(options, message):
    made = Runs()
    with pytest.raises(pg.InputError, match=message):
        sweep(callback=made, **options)
    assert made == []


@pytest.mark.parametrize("recipe", [pg.reinforce, pg.a2c])
def test_a_parameter_that_the_environment_never_reads_is_refused(recipe, compiles):
    grid = {"env.gravity": [5.0, 9.0], "env.masscart": [1.0, 2.0]}
    with pytest.raises(pg.InputError, match="varies env.masscart"):
        pg.sweep(recipe(hidden=()), ENV, steps=1000, seeds=1, grid=grid)
    assert compiles == []


def test_a_device_that_does_not_say_its_memory_needs_a_chunk_size():
    device = types.SimpleNamespace(platform="tpu", memory_stats=lambda: None)
    with pytest.raises(pg.InputError, match="TPU does not say how much memory.*chunk_size="):
        placement.runs_per_chunk(placement.Placement((device,)), 100, 1000)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 10**6), st.integers(1, 10**8), st.sampled_from([1, 8]))
def test_chunks_fit_an_accelerator_and_leave_none_idle(runs, run_bytes, devices):
    device = types.SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 2**34})
    size = placement.runs_per_chunk(placement.Placement((device,) * devices), runs, run_bytes)
    assert size % devices == 0 and 0 < size < runs + devices
    assert size // devices * run_bytes < 2**34


@pytest.mark.parametrize(("runs", "size"), [(1, 1), (4, 1), (8, 2), (9, 3)])
def test_small_sweeps_are_spread_over_the_cores(monkeypatch, runs, size):
    monkeypatch.setattr(placement, "cores", lambda: 4)
    assert placement.runs_per_chunk(placement.place(jax.devices("cpu")[:1]), runs, 1000) == size


def test_chunks_are_not_filled_up_where_smaller_ones_come_out_even(monkeypatch):
    monkeypatch.setattr(placement, "cores", lambda: 2)
    four_fit = placement._CPU_CHUNK_BYTES // 4
    assert placement.runs_per_chunk(placement.place(jax.devices("cpu")[:1]), 30, four_fit) == 3
