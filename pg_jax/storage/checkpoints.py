"""Orbax checkpoints of one run: its whole state, and what it has logged."""

import functools
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pg_jax.algorithms.base import State
from pg_jax.storage.results import Values


class Checkpoints:
    """The last two checkpoints in `path`, numbered by their logging point."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    @functools.cached_property
    def _manager(self) -> Any:
        ocp = _orbax()
        self.path.mkdir(parents=True, exist_ok=True)
        # A run belongs to one host, and must not wait for others.
        host = jax.process_index()
        options = ocp.CheckpointManagerOptions(
            max_to_keep=2,
            create=False,
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,
            multiprocessing_options=ocp.options.MultiprocessingOptions(host, active_processes={host}),
        )
        return ocp.CheckpointManager(self.path, options=options)

    def save(self, state: State, rows: list[Values]) -> None:
        """Stores `state`, which belongs to the last of `rows`."""
        leaves = [np.asarray(jax.random.key_data(x) if _is_key(x) else x) for x in jax.tree.leaves(state)]
        item = {
            "state": {str(index): leaf for index, leaf in enumerate(leaves) if leaf.size},
            "rows": {name: np.stack([row[name] for row in rows]) for name in rows[0]},
        }
        try:
            self._manager.save(len(rows), args=_orbax().args.PyTreeSave(item), force=True)
        except ValueError as error:  # how Orbax reports a full disk
            raise OSError(f"No checkpoint could be written to {self.path}: {error!s:.300}") from error

    def restore(self, fresh: State) -> tuple[State, list[Values]]:
        """The latest whole checkpoint, placed like `fresh`; or `fresh` itself, and no rows."""
        for point in sorted(self._manager.all_steps() if self.path.exists() else [], reverse=True):
            try:
                item = self._manager.restore(point, args=_orbax().args.PyTreeRestore())
            except (ValueError, FileNotFoundError, KeyError):
                warnings.warn(
                    f"Checkpoint {point} in {self.path} is damaged, and is made again.", stacklevel=2
                )
                self._manager.delete(point)
                continue
            leaves, tree = jax.tree.flatten(fresh)
            state = jax.tree.unflatten(
                tree, [_like(x, item["state"][str(i)]) if x.size else x for i, x in enumerate(leaves)]
            )
            return state, [{name: values[i] for name, values in item["rows"].items()} for i in range(point)]
        return fresh, []


def _orbax() -> Any:
    """It is slow to import, and a new run does not need it to start."""
    import orbax.checkpoint

    return orbax.checkpoint


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _like(leaf: Any, stored: Any) -> Any:
    # A copy: the loop overwrites its state in place, and NumPy's memory is not JAX's to give away.
    array = jax.device_put(np.asarray(stored), leaf.sharding, may_alias=False)
    return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf)) if _is_key(leaf) else array
