"""Applying an estimator to a batch, and which batches it may be applied to."""

import inspect
from collections.abc import Callable
from typing import Any

from pg_jax._util.checks import InputError
from pg_jax._util.configured import Configured
from pg_jax._xla.compiling import for_any_caller, is_traced
from pg_jax.batch import Batch
from pg_jax.collect.assembly import with_policy
from pg_jax.estimators.declaration import as_estimator
from pg_jax.policy import as_function, unroll
from pg_jax.surrogate import batch_gradient, is_eager, marked
from pg_jax.types import Collector, Params, Policy


def estimate(estimator: Any, batch: Batch, policy: Any, params: Params) -> Params:
    """One batch's estimate of the gradient at `params`: a pytree like them, the mean over the B columns.

    `estimator` is a function or a built-in's name. It sees `log_prob` and `distribution` at `params`, so a
    batch that was drawn at others is off-policy. `behaviour_log_prob` and the critic stay as they are.
    """
    # Called eagerly, the estimator gets concrete arrays, and nothing is fused.
    at_params = for_any_caller(_at_params) if is_traced() else _at_params
    return at_params(as_estimator(estimator), batch, as_function(policy), params)


def _at_params(estimator: Configured, batch: Batch, policy: Policy, params: Params) -> Params:
    batch = with_policy(batch, unroll(policy, params, batch))
    return batch_gradient(estimator, batch, policy, params)


def whole_episodes(estimator: Any) -> Any:
    """Marks an estimator that needs one episode, from its first step, in each column of the batch [T, B].

    `verify` then checks it on such batches alone, and algorithms that collect segments refuse it.
    """
    return marked(
        as_estimator(estimator) if isinstance(estimator, str) else estimator, "needs_whole_episodes"
    )


def needs_whole_episodes(estimator: Configured) -> bool:
    """Whether `estimator`, or one that it wraps, was marked with `whole_episodes`."""

    def is_marked(function: Callable[..., Any]) -> bool:
        return hasattr(function, "needs_whole_episodes")

    mark = getattr(inspect.unwrap(estimator.function, stop=is_marked), "needs_whole_episodes", False)
    return bool(mark(estimator.settings) if callable(mark) else mark)


def require_fit(estimator: Configured, collector: Collector) -> None:
    """Refuses an estimator that cannot use the collector's batches."""
    if collector.resets and needs_whole_episodes(estimator):
        raise InputError(
            f"{estimator.name} needs whole episodes (marked with pg.whole_episodes), but these batches "
            f"are {collector.kind}, which run on through resets. Use whole episodes, as pg.reinforce does, "
            "or make it stop at resets with batch.continues and drop the mark."
        )


def require_traceable(estimator: Configured) -> None:
    """Refuses an eager estimator, where one has to be compiled."""
    if is_eager(estimator):
        raise InputError(
            f"{estimator.name} runs eagerly, through pg.from_numpy or pg.from_torch, so it works in verify "
            "and compare alone. Training and probes are compiled: write it with jax.numpy for them."
        )
