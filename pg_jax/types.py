"""The extension points. A new kind of thing is a new value of one of these types."""

from collections.abc import Callable
from typing import Any

from pg_jax.distributions import Distribution

Params = Any  # a pytree of arrays
Observation = Any  # a pytree of arrays

# For one observation; callers vmap.
Policy = Callable[[Params, Observation], Distribution]
# A policy with its parameters bound.
Actor = Callable[[Observation], Distribution]
