"""Scoped floating-point settings. They hold for one thread and one block, and leave the caller's alone."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import numpy as np

from pg_jax._util.checks import InputError


@contextmanager
def float64() -> Iterator[None]:
    """Exact arithmetic: 64 bits and full-precision products, on the CPU if the device has no float64."""
    with ExitStack() as stack:
        stack.enter_context(jax.enable_x64(True))
        stack.enter_context(jax.default_matmul_precision("highest"))
        if jax.default_backend() not in ("cpu", "gpu"):
            stack.enter_context(jax.default_device(_cpu()))
        yield


def _cpu() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError as error:
        backend = jax.default_backend()
        raise InputError(
            f"Exact results need float64, which {backend} lacks, and JAX has no CPU back end here. "
            f"Set JAX_PLATFORMS={backend},cpu."
        ) from error


@contextmanager
def float32() -> Iterator[None]:
    """Rollouts and training: several gymnax environments fail, or change, under x64."""
    with jax.enable_x64(False):
        yield


def widen(tree: Any) -> Any:
    """`tree` with its floating leaves as float64: NumPy arrays, unless they are being traced."""

    def widen_leaf(leaf: Any) -> Any:
        array = leaf if isinstance(leaf, jax.core.Tracer) else np.asarray(leaf)
        return array.astype(np.float64) if jax.dtypes.issubdtype(array.dtype, np.floating) else array

    return jax.tree.map(widen_leaf, tree)
