import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pg_jax as pg
from tests.runs.toys import ENV, assert_same_bits, uneven_walk, walk


def tiny(**settings):
    return pg.a2c(hidden=(), num_envs=4, num_steps=128, **settings)


def bits(state):
    plain = jax.tree.leaves(state.replace(key=jax.random.key_data(state.key)))
    return [np.asarray(leaf).tobytes() for leaf in plain]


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


def test_the_estimator_is_traced_once_until_its_constant_changes():
    calls, scale = [], 1.0

    def estimator(batch):
        calls.append(1)
        return scale * batch.reward

    algorithm = pg.a2c(estimator, hidden=(), critic=None, optimizer="sgd")
    first = pg.train(algorithm, ENV, steps=256)
    pg.train(algorithm, ENV, steps=512, seed=1)
    assert len(calls) == 1
    scale = 0.0
    assert (
        first.curves["gradient_norm"][0] > 0 == pg.train(algorithm, ENV, steps=256).curves["gradient_norm"][0]
    )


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


def interrupted(algorithm, at, **options):
    def stop(row):
        if row["step"] == at:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pg.train(algorithm, ENV, callback=stop, checkpoint_seconds=0, **options)


def test_resuming_is_continuing(tmp_path):
    algorithm, options = tiny(anneal=True), {"steps": 5120, "eval_episodes": 3}
    whole, rows = pg.train(algorithm, ENV, **options), []
    interrupted(algorithm, 2560, out=tmp_path, **options)
    resumed = pg.train(algorithm, ENV, out=tmp_path, callback=rows.append, **options)
    assert [row["step"] for row in rows] == [3072, 3584, 4096, 4608, 5120]
    again = pg.train(algorithm, ENV, out=tmp_path, callback=rows.append, **options)
    assert len(rows) == 5
    for run in (resumed, again):
        assert bits(run.state) == bits(whole.state)
        assert_same_bits(run.curves, whole.curves)
    assert_same_bits(pg.load(tmp_path).isel(seed=0), whole.curves)
    with pytest.raises(pg.InputError, match="steps was 5120 and is now 10240"):
        pg.train(algorithm, ENV, out=tmp_path, **options | {"steps": 10240})


# After an error, Orbax's reads that are still under way complain of their closed event loop.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("damaged", ["_METADATA", "*.ocdbt", "d/*"])
def test_a_cut_off_checkpoint_falls_back_to_the_one_before(tmp_path, damaged):
    interrupted(walk(), 30, out=tmp_path, steps=50)
    for file in (tmp_path / "checkpoints/seed-0/3").rglob(damaged):
        file.write_bytes(file.read_bytes()[:10])
    rows = []
    with pytest.warns(UserWarning, match="Checkpoint 3.*damaged"):
        run = pg.train(walk(), ENV, steps=50, out=tmp_path, callback=rows.append)
    assert [row["step"] for row in rows] == [30, 40, 50]
    assert_same_bits(run.curves, pg.train(walk(), ENV, steps=50).curves)


def test_progress_is_shown_only_on_request_off_a_terminal(capsys):
    pg.train(walk(), ENV, steps=100)
    assert capsys.readouterr() == ("", "")
    pg.train(walk(), ENV, steps=100, progress=True)
    assert "steps/s" in capsys.readouterr().err
