"""Reading an environment's action and observation spaces."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax._util.checks import InputError
from pg_jax.envs.protocol import gymnax_environments


class Actions(NamedTuple):
    """How many discrete actions there are, or None; and the shape and type of one."""

    number: int | None
    shape: tuple[int, ...]
    dtype: Any


def read_actions(name: str, space: Any) -> Actions:
    """From the `Discrete` or `Box` of gymnax, or of any library that gives them the same attributes."""
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if "Discrete" in kinds and hasattr(space, "n") and not getattr(space, "start", 0) and space.n > 0:
        return Actions(int(space.n), (), np.dtype(np.int32))
    if "Box" not in kinds or not all(hasattr(space, part) for part in ("low", "high", "shape")):
        raise InputError(
            f"{name}'s action space is a {type(space).__module__}.{type(space).__name__}. It must be a Box, "
            "or a Discrete with actions from 0 on, as in gymnax.environments.spaces."
        )
    is_known = not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((space.low, space.high)))
    if is_known and not np.all(np.less_equal(space.low, space.high)):
        raise InputError(f"{name}'s actions need low <= high, but low is {space.low} and high {space.high}.")
    dtype = jax.dtypes.canonicalize_dtype(getattr(space, "dtype", np.float32))
    shape = tuple(int(size) for size in np.ravel(space.shape))
    return Actions(None, shape, np.dtype(np.float32) if jnp.issubdtype(dtype, jnp.floating) else dtype)


def read_classes(env: Any, params: Any) -> Any:
    """How many values a `Discrete` observation has; for a dictionary, (key, classes) pairs; or None."""
    try:
        return _classes(env.observation_space(params)) if hasattr(env, "observation_space") else None
    except NotImplementedError:
        return None


def encoded(obs: Any, classes: Any) -> Any:
    """`obs` with floats in 32 bits, and one-hot where it has `classes`."""
    if isinstance(classes, int):
        return jax.nn.one_hot(obs, classes, dtype=jnp.float32)
    if classes and isinstance(obs, Mapping):
        return {key: encoded(value, dict(classes).get(key)) for key, value in obs.items()}
    return jax.tree.map(_narrowed, obs)


def is_outside(obs: Any, classes: Any) -> Array:
    """Whether `obs` is none of its `classes`, so that encoding it would lose it."""
    if isinstance(classes, int):
        return jnp.any((obs < 0) | (obs >= classes) | (obs != jnp.floor(obs)))
    parts = dict(classes) if classes and isinstance(obs, Mapping) else {}
    return jnp.any(jnp.array([is_outside(obs[key], each) for key, each in parts.items() if key in obs], bool))


def _classes(space: Any) -> Any:
    spaces = gymnax_environments().spaces
    if isinstance(space, spaces.Dict):
        return tuple((key, _classes(part)) for key, part in space.spaces.items())
    return int(space.n) if isinstance(space, spaces.Discrete) else None


def _narrowed(leaf: Any) -> Array:
    """Integers and booleans stay as they are, since a policy may index with them."""
    dtype = jnp.result_type(leaf)
    return jnp.asarray(leaf, jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else dtype)
