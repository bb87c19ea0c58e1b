"""Comparing the episodes of one batch with each other."""

import functools
import operator
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax._util.checks import InputError
from pg_jax._util.configured import configure
from pg_jax.batch import Batch, returns
from pg_jax.estimators.declaration import Function, as_estimator
from pg_jax.estimators.eager import some_columns
from pg_jax.surrogate import batch_gradient, is_eager, is_loss, loss_of, read_answer, returns_gradient


def need_two_episodes(name: str, batch: Batch) -> int:
    """The size of a group, or a refusal if it is 1."""
    if batch.group_size < 2:
        what = "groups of at least 2, but group_size" if batch.grouped_by else "a batch of at least 2, but B"
        raise InputError(f"{name} compares episodes, so it needs {what} = 1.")
    return batch.group_size


def per_group(estimator: Any) -> Any:
    """`estimator` on each group [T, group_size] by itself. With no groups, that is the whole batch.

    Weights are put side by side again. A loss or a gradient is the mean of the groups'.
    """
    configured = as_estimator(estimator)
    wrapper = _in_groups(configured.function)
    return wrapper if configured.function is estimator else configured.replace(function=wrapper)


def within_groups(function: Function) -> Function:
    """`per_group` for a built-in, which keeps its name."""
    wrapper = _in_groups.__wrapped__(function)
    wrapper.__name__ = function.__name__
    return cast(Function, wrapper)


def compared_returns(batch: Batch, outcome: bool) -> tuple[Array, Array | float]:
    """What episodes are compared by, and the factor on the result, which broadcast to [T, B].

    That is each row's G_t with `gamma^t`, or the `outcome` G_0, which needs no factor.
    """
    to_go = returns(batch)
    return (to_go[:1], 1.0 * batch.valid) if outcome else (to_go, batch.step_weight)


def has_outcome_setting(function: Function) -> Function:
    """Marks an estimator that needs whole episodes where its setting `outcome` is true."""
    function.needs_whole_episodes = operator.itemgetter("outcome")  # type: ignore[attr-defined]
    return function


@functools.cache
def _in_groups(function: Callable[..., Any]) -> Callable[..., Any]:
    """Cached, so that wrapping the same function again compiles nothing."""

    @functools.wraps(function)
    def wrapper(batch: Batch, *args: Any, **settings: Any) -> Any:
        names = ("policy", "params") if returns_gradient(configure(function)) else ()
        args = (*args, *(settings.pop(name) for name in names if name in settings))
        inner, (rows, columns) = configure(function, **settings), batch.reward.shape
        size, count = batch.group_size, columns // batch.group_size

        def answer(group: Batch) -> Any:
            return batch_gradient(inner, group, *args) if names else inner(group)

        def weights(group: Batch) -> Any:
            found = inner(group)
            credit = read_answer(inner, found, group)
            return credit if found is credit else credit.weights

        if count == 1:
            return answer(batch)
        if is_eager(inner):
            parts = [weights(some_columns(batch, slice(at, at + size))) for at in range(0, columns, size)]
            return jax.tree.map(lambda *each: np.concatenate(each, axis=1), *parts)
        if names or is_loss(inner):
            answers = _over_groups(answer if names else functools.partial(loss_of, inner), batch, 0)
            return jax.tree.map(lambda x: jnp.mean(x, axis=0), answers)
        return jax.tree.map(lambda x: x.reshape(rows, columns, *x.shape[3:]), _over_groups(weights, batch, 1))

    wrapper.__name__ = f"per_group({configure(function).name})"
    return wrapper


def _over_groups(function: Callable[[Batch], Any], batch: Batch, axis: int) -> Any:
    """`function` of each group, each with its own key, with the groups along `axis` of the result."""
    count = batch.reward.shape[1] // batch.group_size
    keys = None if batch.key is None else jax.random.split(batch.key, count)
    groups = jax.tree.map(
        lambda x: x.reshape(len(x), count, -1, *x.shape[2:]), batch.replace(key=None, gamma=None)
    )
    return jax.vmap(lambda group, key: function(group.replace(key=key, gamma=batch.gamma)), (1, 0), axis)(
        groups, keys
    )


def sum_of_others(x: Array, axis: int) -> Array:
    """For each entry along `axis`, the sum of all the others.

    Total less own would leave the entry's own rounding error behind, which is large where it dominates.
    """
    x = jnp.moveaxis(x, axis, 0)

    def before(x: Array) -> Array:
        return jnp.concatenate([jnp.zeros_like(x[:1]), jnp.cumsum(x[:-1], axis=0)])

    return jnp.moveaxis(before(x) + before(x[::-1])[::-1], 0, axis)
