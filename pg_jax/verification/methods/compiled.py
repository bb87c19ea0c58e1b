"""An estimator compiled for many batches at once, through training's own `assemble` and `estimate`."""

import contextlib
import functools
import time
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax._util.checks import InputError
from pg_jax._util.configured import Configured
from pg_jax._util.precision import float64
from pg_jax._xla.compiling import jit
from pg_jax.batch import Batch
from pg_jax.collect.assembly import assemble
from pg_jax.collect.rollout import Steps
from pg_jax.distributions import Distribution
from pg_jax.estimators import CATALOGUE
from pg_jax.surrogate import batch_gradient, fields_read
from pg_jax.types import Policy


class Refusal(Exception):
    """The estimator's own code raised `error` while it was traced, as one does at a B that it cannot use."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Episodes(NamedTuple):
    """N batches of whole episodes, as `assemble` takes them: every leaf is [N, T, B, ...]."""

    steps: Steps
    distribution: Distribution
    predicted: dict[str, Any]
    next_value: Any

    def ending_at(self, time_limit: str) -> "Episodes":
        """With no value past the time limit if that is "terminal". The target is then data, not a compile."""
        if time_limit == "bootstrap":
            return self
        return self._replace(next_value=np.where(self.steps.truncated, 0, self.next_value))


class CompiledEstimator:
    """One estimator with one policy. Rewards, gamma, critics and parameters are data: one compile."""

    def __init__(self, estimator: Configured, policy: Policy, discount_steps: bool) -> None:
        self.estimator = estimator
        # A user's function is traced afresh. JAX would not notice that a helper or a global has been edited,
        # and the verdict would be on the old code.
        built_in = any(estimator.function is function for function in CATALOGUE.values())
        self._one, self._many = (_kept if built_in else _jitted)(policy, discount_steps)
        self._randomized: dict[Any, bool] = {}

    def __call__(self, episodes: Episodes, params: Any, gamma: float, seed: int = 0) -> np.ndarray:
        """Each batch's estimate, flattened: [N, P]. Every batch gets its own key."""
        with float64():
            return np.asarray(self._many(self.estimator, episodes, params, np.float64(gamma), np.int64(seed)))

    def is_randomized(self, episodes: Episodes, params: Any) -> bool:
        """Whether the estimate depends on `batch.key`. Raises what the estimator raises at this shape."""
        leaves, tree = jax.tree.flatten((episodes, params))
        shape = tree, *map(np.shape, leaves)
        if shape not in self._randomized:
            with float64():
                batch = jax.eval_shape(_first_batch, episodes)
                read = fields_read(lambda batch: self._one(self.estimator, batch, params), batch)
            self._randomized[shape] = "key" in read
        return self._randomized[shape]

    def is_single_precision(self, episodes: Episodes, params: Any) -> bool:
        """Whether anything on the way to the estimate is cast to float32."""
        with float64():
            return "f32[" in str(
                self._one.trace(self.estimator, jax.eval_shape(_first_batch, episodes), params).jaxpr
            )

    def seconds(self, episodes: Episodes, params: Any, gamma: float) -> float:
        """The time for one estimate: the best of three calls, after one that compiles."""
        with float64():
            episodes = jax.block_until_ready(jax.device_put(episodes))
        times = []
        for _ in range(4):
            start = time.perf_counter()
            size = len(self(episodes, params, gamma))
            times.append((time.perf_counter() - start) / size)
        return min(times[1:])


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """Lets the estimator's own error out in place of a `Refusal`."""
    try:
        yield
    except Refusal as refusal:
        raise refusal.error from refusal.error.__cause__


def _batch(episodes: Episodes, gamma: Array, key: Array, discount_steps: bool) -> Batch:
    return assemble(*episodes, gamma=gamma, key=key, discount_steps=discount_steps, bootstrap=True)


def _first_batch(episodes: Episodes) -> Batch:
    return _batch(jax.tree.map(lambda x: x[0], episodes), jnp.float64(1), jax.random.key(0), True)


def _is_wrong_answer(error: Exception) -> bool:
    """Whether the estimator returned, and the surrogate then turned its answer down."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return isinstance(error, InputError) and frame.f_globals["__name__"] == batch_gradient.__module__


def _jitted(policy: Policy, discount_steps: bool) -> tuple[Any, Any]:
    @jax.jit
    def one(estimator: Configured, batch: Batch, params: Any) -> Array:
        try:
            gradient = batch_gradient(estimator, batch, policy, params)
        except Exception as error:
            if _is_wrong_answer(error):
                raise
            raise Refusal(error) from None
        return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(gradient)])

    @jit
    def many(estimator: Configured, episodes: Episodes, params: Any, gamma: Array, seed: Array) -> Array:
        keys = jax.random.split(jax.random.key(seed), len(episodes.next_value))
        batches = jax.vmap(lambda each, key: _batch(each, gamma, key, discount_steps))(episodes, keys)
        return jax.vmap(one, (None, 0, None))(estimator, batches, params)

    return one, many


_kept = functools.lru_cache(maxsize=8)(_jitted)
