"""The random streams of a run, all from its seed."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

# Folded into a seed's key. Training splits that key, which takes only the small numbers.
EVALUATION, PROBING = 2**31, 2**31 + 1


def key_of(seed: Any, *streams: Any) -> Array:
    """The key of a seed, or of a stream derived from it. Only threefry draws the same under `vmap`."""
    key = jax.random.key(seed, impl="threefry2x32")
    return functools.reduce(lambda key, stream: jax.random.fold_in(key, jnp.uint32(stream)), streams, key)
