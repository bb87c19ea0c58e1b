"""Each run's score at each logging point, such that no failure drops out of a statistic."""

from typing import Any

import numpy as np
import xarray as xr

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax.storage.folder import as_results

FLAGS = ("diverged", "finished")

_RETURNS = ("eval_return", "episode_return")
# These are NaN wherever no episode ended.
_OF_EPISODES = ("episode_return", "episode_length")
# These are NaN from the moment that a run diverges.
_VITAL_SIGNS = ("gradient_norm", "entropy")
_LOWER_IS_BETTER = ("steps_to_threshold", "td_loss", "kl", "gradient_norm", "probe_variance", "probe_error")


def scores(results: Any, metric: str | None = None) -> xr.DataArray:
    """One metric [..., seed, step]. `diverged` and `finished` go with it as coordinates.

    From where a run diverged it has the worst score: -inf, or inf for a loss. Where no episode ended, a
    run keeps the return and length that it had.
    """
    dataset = _as_dataset(results)
    names = list(map(str, dataset.data_vars))
    if not names:
        raise InputError("These results hold no finished run yet.")
    usual = next((name for name in _RETURNS if name in names), names[0])
    name = usual if metric is None else checks.choice("metric", metric, names)
    values = dataset[name]
    if not values.sizes.get("seed"):
        raise InputError(f"Statistics are taken over seeds, but {name} has none.")
    if "diverged" not in values.coords:
        _check_no_run_is_lost(values)
    elif (failed := _failed(dataset, name)).any():
        # A figure made from whole curves, such as steps to a threshold, already has its worst value.
        is_settled = np.isinf(values) & (name not in _RETURNS and "step" not in values.dims)
        values = values.where(~failed | is_settled, np.inf if name in _LOWER_IS_BETTER else -np.inf)
        values = values.assign_coords(diverged=values["diverged"].variable | _last_of_run(failed, values))
    return _held(values) if name in _OF_EPISODES and "step" in values.dims else values


def final(results: Any, metric: str | None = None) -> xr.DataArray:
    """Each run's score [..., seed] at the last logging point."""
    values = scores(results, metric)
    return values.isel(step=-1, drop=True) if "step" in values.dims else values


def _as_dataset(results: Any) -> xr.Dataset:
    if isinstance(results, list | tuple) or (
        hasattr(results, "ndim") and not isinstance(results, xr.DataArray)
    ):
        array = np.atleast_1d(np.asarray(results, np.float64))
        results = xr.DataArray(array, dims=["seed", *(f"dim_{axis}" for axis in range(1, array.ndim))])
    dataset = as_results(results)
    return dataset.set_coords([name for name in FLAGS if name in dataset.data_vars])


def _failed(dataset: xr.Dataset, name: str) -> xr.DataArray:
    """Where a run had diverged, or was paid something that is not a number."""
    values = dataset[name]
    failed = dataset["diverged"].astype(bool)
    if "step" in values.dims:
        # Results only say whether a run diverged. It did so once its numbers stopped for good.
        stopped = values["step"] == values["step"][-1]
        for sign in {name, *_VITAL_SIGNS} & set(dataset.data_vars):
            backwards = np.isfinite(dataset[sign]).isel(step=slice(None, None, -1))  # type: ignore[attr-defined]
            stopped = stopped | (backwards.cumsum("step") == 0).isel(step=slice(None, None, -1))
        failed = failed & stopped
    if name in _RETURNS and "episode_length" in dataset:
        was_paid = dataset["episode_length"].notnull() | (name == "eval_return")
        failed = failed | (was_paid & ~np.isfinite(values) & dataset.coords.get("finished", True))
    return failed


def _last_of_run(failed: xr.DataArray, values: xr.DataArray) -> xr.Variable:
    last = failed.isel(step=-1, missing_dims="ignore")
    return last.variable.any([dim for dim in last.dims if dim not in values["diverged"].dims])


def _held(values: xr.DataArray) -> xr.DataArray:
    """With each NaN replaced by the last number before it."""
    axis = values.get_axis_num("step")
    return values.copy(data=np.take_along_axis(values.values, np.maximum(_last_known(values), 0), axis))


def _last_known(values: xr.DataArray) -> np.ndarray:
    """The index of the last logging point so far that is not NaN, or -1."""
    axis = values.get_axis_num("step")
    index = np.indices(values.shape, np.int32, sparse=True)[axis]
    return np.maximum.accumulate(np.where(np.isnan(values.values), -1, index), axis)


def _check_no_run_is_lost(values: xr.DataArray) -> None:
    """Refuses returns without their `diverged` flags, if a run may have ended in NaN by diverging."""
    if values.name not in _RETURNS or values.isnull().all():
        return
    silence, usual = values.isnull().values, 0
    if values.name == "episode_return" and "step" in values.dims:
        known = np.moveaxis(_last_known(values), values.get_axis_num("step"), -1)
        # A healthy run is silent while its episodes last, as the gaps between its numbers show.
        silence, usual = known.shape[-1] - 1 - known[..., -1], 2 * np.diff(known, prepend=-1).max()
    if np.any(silence > usual):
        raise InputError(
            f"Some runs have no {values.name} at the end, and that variable alone does not say whether they "
            f"diverged. Pass the whole results, as in pg.stats.mean(results, {values.name!r})."
        )
