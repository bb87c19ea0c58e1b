"""Advantage normalisation, as a visible wrapper around any estimator."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pg_jax._util.checks import InputError
from pg_jax._util.configured import Configured, configure
from pg_jax.batch import Batch, Weights
from pg_jax.estimators.declaration import as_estimator
from pg_jax.surrogate import Credit, credit_of, is_eager, is_loss, returns_gradient

# Keeps a spread of zero from dividing by zero, in the value and in its gradient.
LEAST_VARIANCE = 1e-16


def normalized(estimator: Any) -> Configured:
    """`estimator` with its weights [T, B] standardised over the batch's valid steps, as is usual in PPO.

    It keeps the estimator's settings. It is biased, and `verify` shows by how much. To standardise each
    group by itself, wrap it in `per_group`.
    """
    inner = as_estimator(estimator)
    if returns_gradient(inner) or is_loss(inner):
        raise InputError(f"normalized needs weights, but {inner.name} returns a gradient or a loss.")
    if is_eager(inner):
        raise InputError(f"normalized needs a JAX function, but {inner.name} is eager. Normalise inside it.")
    return inner.replace(function=_standardizing(inner.function))


def standardized(weights: Weights, valid: Array) -> tuple[Weights, Array]:
    """`weights` [T, B] with a mean of 0 and a spread of 1 over the `valid` steps, and their spread before."""
    centred = weights - jnp.mean(weights, where=valid)
    spread = jnp.sqrt(jnp.mean(centred**2, where=valid) + LEAST_VARIANCE)
    return centred / spread, spread


@functools.cache
def _standardizing(function: Callable[..., Any]) -> Callable[..., Any]:
    """Cached, so that wrapping the same function again compiles nothing."""

    @functools.wraps(function, updated=())
    def wrapper(batch: Batch, **settings: Any) -> Weights | Credit:
        inner = configure(function, **settings)
        credit = credit_of(inner, batch)
        if credit.weights is None:
            raise InputError(f"normalized needs weights, but {inner.name} returns none.")
        if batch.reward.size < 2:
            raise InputError("normalized cannot standardise a batch of one step. Use more steps or episodes.")
        weights, spread = standardized(credit.weights, batch.valid)
        # Analytic terms share the scale, so that they still add back what the weights took out.
        analytic = jax.tree.map(lambda part: part / spread, credit.replace(weights=None, value_target=None))
        result = analytic.replace(weights=weights, value_target=credit.value_target)
        return result.weights if len(jax.tree.leaves(result)) == 1 else result

    wrapper.__name__ = f"normalized({configure(function).name})"
    return wrapper
