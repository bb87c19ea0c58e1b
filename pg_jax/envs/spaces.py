"""Reading an environment's observation space."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pg_jax.envs.protocol import gymnax_environments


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
