import functools
import resource

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pg_jax as pg
from tests.runs.toys import ENV, assert_same_bits, bits, uneven_walk, walk


def tiny(**settings):
    return pg.a2c(hidden=(), num_envs=4, num_steps=128, **settings)


def test_the_budget_is_rounded_down_and_reported():
    run = pg.train(tiny(), ENV, steps=10_000)
    assert run.steps == run.curves["step"][-1] == 9_728
    np.testing.assert_array_equal(run.curves["step"], run.curves["steps_taken"])
    assert "9,728 steps" in repr(run)
    with pytest.raises(pg.InputError, match="steps=100 is below one update.*512"):
        pg.train(tiny(), ENV, steps=100)


def test_nothing_is_logged_before_an_episode_ends():
    run = pg.train(pg.a2c(hidden=(), num_envs=1, num_steps=50), "MountainCar-v0", steps=200)
    np.testing.assert_array_equal(run.curves["episode_return"], [np.nan, np.nan, np.nan, -200])


def test_logging_and_evaluating_do_not_change_training():
    options = [{}, {"log_points": 2, "eval_episodes": 3}, {"log_points": 20, "eval_episodes": 3}]
    runs = [pg.train(tiny(anneal=True), ENV, steps=20 * 512, **each) for each in options]
    assert bits(runs[0].state) == bits(runs[1].state) == bits(runs[2].state)
    assert runs[1].curves["eval_return"][-1] == runs[2].curves["eval_return"][-1]
    assert "eval_return" not in runs[0].curves


def test_a_run_is_init_and_step_in_a_plain_loop():
    algorithm, env = walk(), pg.make_env(ENV)
    state, seen = algorithm.init(jax.random.key(7), env), []
    for _ in range(6):
        state, metrics = algorithm.step(state, env)
        seen.append(metrics["episode_return"].total)
    curves = pg.train(algorithm, ENV, steps=60, seed=7, log_points=3).curves
    np.testing.assert_allclose(curves["episode_return"], np.reshape(seen, (3, 2)).mean(1), rtol=1e-6)
    np.testing.assert_allclose(curves["progress"], np.array([0.5, 2.5, 4.5]) / 6, rtol=1e-6)


def test_the_step_counter_passes_31_and_32_bits():
    assert pg.train(walk(num_steps=512, first_step=2**31 - 512), ENV, steps=1024).steps == 2_147_484_160
    run = pg.train(walk(num_steps=2**30), ENV, steps=10 * 2**30)
    assert run.steps == run.curves["step"][-1] == 10 * 2**30
    uneven = uneven_walk().with_settings({"first_step": 2**32 - 50})
    assert 0 <= pg.train(uneven, ENV, steps=2**32 + 50).steps - (2**32 + 50) < 20


def test_whole_episodes_run_until_each_point_is_reached():
    few, many = (pg.train(uneven_walk(), ENV, steps=200, log_points=points) for points in (2, 50))
    assert bits(few.state) == bits(many.state)
    beyond = many.curves["steps_taken"] - many.curves["step"]
    assert ((beyond >= 0) & (beyond < 20)).all()
    # Points are 4 steps apart, so most updates pass several, and leave no gap in the curve.
    assert (np.diff(many.curves["steps_taken"]) == 0).any()
    assert np.isfinite(many.curves["episode_return"]).all()


def test_another_seed_float_or_budget_compiles_nothing(compiles):
    pg.train(tiny(), ENV, steps=1024, eval_episodes=2)
    compiles.clear()
    other = tiny(learning_rate=0.1, gamma=1)
    pg.train(other, ENV, steps="5e3", seed=9, log_points=3, eval_episodes=2, env_params={"gravity": 3})
    assert compiles == []


def test_sums_over_millions_of_updates_stay_accurate():
    run = pg.train(walk(drift=0, noise=0), ENV, steps=4e7, log_points=1, env_params={"gravity": 0.1})
    np.testing.assert_allclose(run.curves["gravity"], [0.1], rtol=2e-7)


def test_a_run_has_a_final_score_if_any_episode_ended():
    run = pg.train(pg.a2c(hidden=(), num_envs=1, num_steps=50), "MountainCar-v0", steps=250)
    assert np.isnan(run.curves["episode_return"][-1]) and "episode_return -200" in repr(run)


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [
        (
            pg.reinforce(),
            {"env_params": {"max_steps_in_episode": 10**9}},
            "1,000,000,000 steps is past the limit",
        ),
        (
            pg.a2c(),
            {"env_params": {"max_steps_in_episode": 10**9}, "eval_episodes": 1},
            "steps is past the limit",
        ),
        (pg.a2c(hidden=(10**6, 10**6)), {}, "parameters is past the limit"),
        (pg.dqn(buffer_size=10**9), {}, "buffer_size=1,000,000,000 is past the limit"),
        (pg.dqn(buffer_size=10**8), {}, r"needs at least 4.\d GB, but this process has 3.0 GB"),
        (pg.a2c(num_envs=10**8), {}, "needs at least .* GB, but this process has 3.0 GB"),
    ],
)
def test_what_is_past_a_limit_is_refused_before_anything_compiles(
    algorithm, options, message, compiles, monkeypatch
):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (3 * 10**9, -1))
    for call in (pg.train, functools.partial(pg.sweep, seeds=2)):
        with pytest.raises(pg.InputError, match=message):
            call(algorithm, ENV, steps=1e10, **options)
    assert compiles == []


def test_results_grow_only_with_the_logging_points():
    small = pg.train(walk(), ENV, steps=100, log_points=5)
    assert small.curves.nbytes == pg.train(walk(num_envs=64), ENV, steps=640_000, log_points=5).curves.nbytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": pg.a2c(lambda batch: batch.reward[0])}, r"\[T, B\]"),
        ({"algorithm": pg.ppo}, r"pg.ppo\(\)"),
        ({"env": "CartPol"}, "Did you mean 'CartPole-v1'"),
        ({"steps": 1000.5}, "whole number"),
        ({"steps": 1e30}, "more than the"),
        ({"seed": -1}, "at least 0"),
        ({"seed": 2**32}, r"below 2\*\*32"),
        ({"log_points": 0}, "at least 1"),
        ({"probes": ["gae"]}, "pg.Probe"),
        ({"callback": 3}, "function"),
    ],
)
def test_bad_input_is_refused_before_anything_compiles(options, message, compiles, tmp_path):
    given = {"algorithm": tiny(), "env": pg.make_env(ENV), "steps": 1024, "out": tmp_path / "run"} | options
    compiles.clear()
    with pytest.raises(pg.InputError, match=message):
        pg.train(**given)
    assert compiles == []
    assert not (tmp_path / "run").exists()


def test_x64_in_the_caller_changes_nothing():
    plain = pg.train(walk(), ENV, steps=100)
    with jax.enable_x64(True):
        assert_same_bits(plain.curves, pg.train(walk(), ENV, steps=100).curves)
        assert jnp.zeros(1).dtype == np.float64


def test_progress_is_shown_only_on_request_off_a_terminal(capsys):
    pg.train(walk(), ENV, steps=100)
    assert capsys.readouterr() == ("", "")
    pg.train(walk(), ENV, steps=100, progress=True)
    assert "steps/s" in capsys.readouterr().err
