"""Results as flat tables."""

from pathlib import Path
from typing import Any

import pandas as pd

from pg_jax.storage import files
from pg_jax.storage.folder import as_results

# A spreadsheet takes a cell that begins with one of these for a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def to_pandas(results: Any) -> pd.DataFrame:
    """A `Dataset`, `Run` or folder as a table [runs * logging points, settings and metrics].

    A probed quantity has one column for each estimator, such as "variance[gae]".
    """
    dataset = as_results(results)
    if "probe" in dataset.dims:
        probed = {name: values for name, values in dataset.data_vars.items() if "probe" in values.dims}
        dataset = dataset.drop_dims("probe").assign(
            {
                f"{name}[{label}]": values.sel(probe=label, drop=True)
                for name, values in probed.items()
                for label in values["probe"].values
            }
        )
    widest = max((values.dims for values in dataset.data_vars.values()), key=len, default=())
    order = list(dict.fromkeys([*widest, *dataset.dims]))
    frame = (dataset.to_dataframe(order) if order else dataset.expand_dims("row").to_dataframe()).reset_index(
        drop=not order
    )
    return frame[[*(name for name in frame if name not in dataset.data_vars), *dataset.data_vars]]


def to_csv(results: Any, path: Any) -> Path:
    """Writes `to_pandas(results)`, or any `DataFrame`, as UTF-8 CSV, and returns the path.

    Text that a spreadsheet would run as a formula, such as "=1+1", gets an apostrophe in front.
    """
    if isinstance(results, pd.DataFrame):
        frame = results.reset_index(drop=all(name is None for name in results.index.names))
    else:
        frame = to_pandas(results)
    for name in frame.columns:
        if not pd.api.types.is_numeric_dtype(frame[name]):
            frame[name] = frame[name].map({value: _as_text(value) for value in frame[name].unique()})
    path = files.read_path("path", path)
    with files.replacing(path) as file:
        frame.rename(columns=_as_text).to_csv(file, index=False, lineterminator="\r\n")
    return path


def _as_text(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell
