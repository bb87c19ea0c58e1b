"""What a release wrote must open in every later one. Never rewrite these folders; add one for a new format.

format-1 is the `out` of `pg.sweep(pg.a2c(hidden=(4,), normalize_obs=True), "CartPole-v1", steps=512, seeds=2,
grid={"learning_rate": [0.01, 0.1]}, save_policies=True)`. results.nc is read here without pg_jax.

release-0.1.0 holds unfinished folders and saved policies, of format 1 too. Its make.py wrote them.
"""

import runpy
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr

import pg_jax as pg
from pg_jax.storage.identity import describe, differences

FOLDER = Path(__file__).parent / "format-1"
RELEASE = Path(__file__).parent / "release-0.1.0"
MADE = runpy.run_path(str(RELEASE / "make.py"))


def test_results_open_whole():
    results = pg.load(FOLDER)
    assert dict(results.sizes) == {"learning_rate": 2, "seed": 2, "step": 2}
    xr.testing.assert_equal(results, xr.load_dataset(FOLDER / "results.nc", engine="h5netcdf"))


def test_a_policy_acts_as_its_stored_arrays_say():
    with np.load(FOLDER / "chunks" / "0-0-4.npz") as chunk:
        stored = {name.rpartition("MLP_0/")[2]: chunk[name][3] for name in chunk.files if "/" in name}
    obs = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32) / 10
    x = (obs - stored["policy/obs_moments/mean"]) / np.sqrt(stored["policy/obs_moments/variance"])
    hidden = np.tanh(x @ stored["Linear_0/kernel"] + stored["Linear_0/bias"])
    expected = np.argmax(hidden @ stored["Linear_1/kernel"].T + stored["Linear_1/bias"], axis=1)
    assert set(expected) == {0, 1}
    np.testing.assert_array_equal(
        pg.load_policy(FOLDER, seed=1, point={"learning_rate": 0.1}).act(obs), expected
    )


@pytest.mark.parametrize("name", ["gaussian", "tanh", "dqn"])
def test_a_saved_policy_acts_as_it_did(name):
    policy, seen = pg.load_policy(RELEASE / f"{name}.npz"), dict(np.load(RELEASE / "actions.npz"))
    for kind, key in (("likeliest", None), ("sampled", jax.random.key(0))):
        np.testing.assert_allclose(policy.act(seen[f"{name}/obs"], key), seen[f"{name}/{kind}"], atol=1e-6)


def assert_ends_as_the_release_did(results, name):
    """That release averaged each batch's explained variance, which is now pooled."""
    expected = xr.load_dataset(RELEASE / f"{name}-uninterrupted.nc", engine="h5netcdf")
    results, expected = (each.drop_vars("explained_variance") for each in (results, expected))
    xr.testing.assert_allclose(results, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("name", "env"), [("ppo", "Pendulum-v1"), ("reinforce", "CartPole-v1")])
def test_an_unfinished_run_goes_on_from_its_checkpoint(tmp_path, name, env):
    out, rows = shutil.copytree(RELEASE / name, tmp_path / "hidden=[4]"), []
    algorithm, options = getattr(pg, name)(**MADE[name.upper()]), {"steps": 256, "log_points": 4, "out": out}
    with pytest.raises(pg.InputError, match="format 1.*same_code=True"):
        pg.train(algorithm, env, **options)
    with pytest.raises(pg.InputError, match="gamma was 0.99 and is now 0.5"):
        pg.train(algorithm.with_settings({"gamma": 0.5}), env, same_code=True, **options)
    run = pg.train(algorithm, env, same_code=True, callback=rows.append, **options)
    assert [row["step"] for row in rows] == [192, 256]
    assert_ends_as_the_release_did(run.curves, name)
    assert pg.train(algorithm, env, **options).curves.identical(run.curves)
    assert (out / "checkpoints/seed-0/2").is_dir()


def test_objects_that_format_1_gave_as_text_show_no_difference():
    old = {"first": {"name": "relu"}, "again": "relu", "dtype": "dtype('float32')", "critic": "value"}
    new = describe({"first": jax.nn.relu, "again": jax.nn.relu, "dtype": np.dtype("f4"), "critic": pg.MLP(1)})
    assert list(differences(old, new, names=True, absent=False)) == ["critic was value and is now MLP"]


def test_an_unfinished_sweep_runs_only_what_is_missing(tmp_path):
    out, chunks = shutil.copytree(RELEASE / "sweep", tmp_path / "sweep"), []
    with pytest.warns(UserWarning, match="holds 2 of 3 runs"):
        pg.load(out)
    options = {"steps": 256, "log_points": 4, "seeds": 3, "out": out, "callback": chunks.append}
    results = pg.sweep(pg.a2c(**MADE["A2C"]), "CartPole-v1", same_code=True, **options)
    assert [chunk["seed"].item() for chunk in chunks] == [2]
    assert_ends_as_the_release_did(results, "sweep")
    assert pg.load(out).identical(results)
