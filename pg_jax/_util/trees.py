"""Array operations on every leaf of a pytree."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax._util.checks import InputError


def where(condition: Array, if_true: Any, if_false: Any) -> Any:
    """`jnp.where` with `condition` on the leading axes."""

    def pick(x: Array, y: Array) -> Array:
        return jnp.where(condition.reshape(condition.shape + (1,) * (x.ndim - condition.ndim)), x, y)

    return jax.tree.map(pick, if_true, if_false)


def take(tree: Any, index: Array) -> Any:
    """The rows `index`, all in range, of every leaf."""
    return jax.tree.map(
        lambda x: x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False), tree
    )


def put(tree: Any, row: Any, index: Array) -> Any:
    """`tree` with `row` at `index` of every leaf."""
    return jax.tree.map(lambda x, new: jax.lax.dynamic_update_index_in_dim(x, new, index, 0), tree, row)


def flatten_steps(tree: Any) -> Any:
    """Leaves [T, B, ...] as [T * B, ...]."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)


def over_steps(function: Callable[[Any], Any], tree: Any) -> Any:
    """`function` of one step, on every one of `tree` [T, B, ...], as a single flat batch."""
    shape = jax.tree.leaves(tree)[0].shape[:2]
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), jax.vmap(function)(flatten_steps(tree)))


def flatten(tree: Any) -> np.ndarray:
    """A pytree as one float64 vector [P] on the host."""
    return np.concatenate([np.ravel(np.asarray(leaf, np.float64)) for leaf in jax.tree.leaves(tree)])


def require_like(name: str, given: Any, params: Any) -> None:
    """Refuses other parameters for a policy unless they are shaped like its `params`."""
    wanted = jax.tree.map(np.shape, params)
    if callable(given) != callable(params) or jax.tree.map(np.shape, given) != wanted:
        raise InputError(f"{name} must be parameters of the same policy, of shapes {wanted}.")
