"""What a release wrote must open in every later one. Never rewrite these folders; add one for a new format.

format-1 is the `out` of `pg.sweep(pg.a2c(hidden=(4,), normalize_obs=True), "CartPole-v1", steps=512, seeds=2,
grid={"learning_rate": [0.01, 0.1]}, save_policies=True)`. results.nc is read here without pg_jax.
"""

from pathlib import Path

import numpy as np
import xarray as xr

import pg_jax as pg

FOLDER = Path(__file__).parent / "format-1"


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
