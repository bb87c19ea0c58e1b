"""Keeping JAX's copies of NumPy arrays up to date.

JAX narrows a float64 array once, and finds that copy again by the array's identity for as long as any traced
program holds it. So after `TABLE[0] = 5` even a new trace sees the old numbers.
"""

import gc
import weakref
from typing import Any

import numpy as np
from jax._src.dtypes import canonicalize_value

_NARROW = (np.float32, np.int32, np.uint32, np.complex64)
_SOURCES: dict[int, Any] = {}


def refresh(constant: Any) -> None:
    """If `constant`, of a traced program, is such a copy, gives it the present contents of its source."""
    # JAX's table refers weakly to both, and drops the entry when the source is gone.
    is_narrow = isinstance(constant, np.ndarray) and constant.dtype in _NARROW
    if not is_narrow or not weakref.getweakrefcount(constant):
        return
    # A source that needed no narrowing is only viewed.
    if weakref.getweakrefcount(constant.base):
        return
    if id(constant) not in _SOURCES:
        _SOURCES[id(constant)] = _source_of(constant)
        weakref.finalize(constant, _SOURCES.pop, id(constant))
    source = _SOURCES[id(constant)]()
    if source is not None:
        np.copyto(np.asarray(constant), source, casting="unsafe")


def _source_of(copy: np.ndarray) -> Any:
    """A weak reference to it. The table cannot be read, but its references can be found."""
    for reference in [each for each in gc.get_objects() if type(each) is weakref.ref]:
        array: Any = reference()
        is_wide = type(array) is np.ndarray and array.dtype.kind in "fiuc" and array.itemsize > copy.itemsize
        if is_wide and array.shape == copy.shape and canonicalize_value(array) is copy:
            return weakref.ref(array)
    return lambda: None
