"""An estimator compiled for many batches at once, through training's own surrogate."""

import contextlib
import dis
import functools
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax._util.checks import InputError
from pg_jax._util.configured import Configured
from pg_jax._util.precision import float64
from pg_jax._util.trees import over_steps
from pg_jax._xla.compiling import jit
from pg_jax.batch import Batch
from pg_jax.estimators import CATALOGUE
from pg_jax.surrogate import WrongAnswer, batch_gradient, credit_of, entropy_term, fields_read
from pg_jax.types import Params, Policy
from pg_jax.verification.problems.world import World

_RAISE = dis.opmap["RAISE_VARARGS"]
_ARRAY_LIBRARIES = ("jax", "jaxlib", "numpy", "flax")


class Refusal(Exception):
    """The estimator turned a shape down on purpose with `error`, as one does at a B that it cannot use."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class CompiledEstimator:
    """One estimator with one policy. Rewards, gamma, critics and parameters are data: one compile a shape.

    Its methods take `columns`, a batch [T, C], and `members` [N, B], which make N batches of those columns.
    """

    def __init__(self, estimator: Configured, policy: Policy, has_bonus: bool = False) -> None:
        self.estimator = estimator
        # A user's function is traced afresh. JAX would not notice that a helper or a global has been edited,
        # and the verdict would be on the old code.
        built_in = any(estimator.function is function for function in CATALOGUE.values())
        self._one, self._many, self._weights = (_kept if built_in else _jitted)(policy, has_bonus)
        self._randomized: dict[Any, bool] = {}

    def __call__(self, world: World, columns: Batch, members: np.ndarray, seed: int = 0) -> np.ndarray:
        """Each batch's estimate, flattened: [N, P]. Every batch gets its own key."""
        numbers = np.float64(world.use.entropy_bonus), np.int64(seed)
        with float64():
            estimates = np.asarray(self._many(self.estimator, columns, members, world.params, *numbers))
        return estimates if world.scale == 1 else world.scale * estimates

    def weights(self, columns: Batch, members: np.ndarray) -> np.ndarray | None:
        """Each batch's weights [N, T, B], if the estimator gives any."""
        with float64():
            weights = self._weights(self.estimator, columns, members)
        return None if weights is None else np.asarray(weights)

    def is_randomized(self, world: World, columns: Batch) -> bool:
        """Whether the estimate depends on `batch.key`. Raises what the estimator raises at this shape."""
        shape = len(columns.reward), world.batch_size, tuple(columns.critic)
        if shape not in self._randomized:
            with float64():
                one, batch = self._one_batch(world, columns)
                self._randomized[shape] = "key" in fields_read(one, batch)
        return self._randomized[shape]

    def is_single_precision(self, world: World, columns: Batch) -> bool:
        """Whether anything on the way to the estimate is cast to float32."""
        with float64():
            one, batch = self._one_batch(world, columns)
            return "f32[" in str(jax.make_jaxpr(one)(batch))

    def seconds(self, world: World, columns: Batch, members: np.ndarray) -> float:
        """The time for one estimate: the best of three calls, after one that compiles."""
        times = []
        for _ in range(4):
            start = time.perf_counter()
            self(world, columns, members)
            times.append((time.perf_counter() - start) / len(members))
        return min(times[1:])

    def _one_batch(self, world: World, columns: Batch) -> tuple[Any, Batch]:
        def one(batch: Batch) -> Array:
            return self._one(self.estimator, batch, world.params, np.float64(world.use.entropy_bonus))

        members = np.zeros(world.batch_size, np.int32)
        return one, jax.eval_shape(lambda columns: _batch_of(columns, members, jax.random.key(0)), columns)


def side_by_side(num_batches: int, batch_size: int) -> np.ndarray:
    """The members [N, B] of batches that take N * B columns in turn."""
    return np.arange(num_batches * batch_size, dtype=np.int32).reshape(num_batches, batch_size)


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """Lets the estimator's own error out in place of a `Refusal`."""
    try:
        yield
    except Refusal as refusal:
        raise refusal.error from refusal.error.__cause__


def _is_deliberate(error: BaseException) -> bool:
    """Whether `error` says "not for me", and comes from a `raise` or `assert` outside the array libraries."""
    while isinstance(error, InputError) and error.__cause__ is not None:
        error = error.__cause__
    place = error.__traceback__
    while place is not None and place.tb_next is not None:
        place = place.tb_next
    if place is None or isinstance(error, WrongAnswer):
        return False
    library = place.tb_frame.f_globals.get("__name__", "").partition(".")[0]
    is_stated = place.tb_frame.f_code.co_code[place.tb_lasti] == _RAISE and library not in _ARRAY_LIBRARIES
    return is_stated and isinstance(error, ValueError | AssertionError | NotImplementedError)


def _batch_of(columns: Batch, members: Any, key: Array) -> Batch:
    def pick(x: Array) -> Array:
        return x.at[:, members].get(mode="promise_in_bounds", wrap_negative_indices=False) if x.ndim else x

    return jax.tree.map(pick, columns).replace(key=key)


def _batches_of(columns: Batch, members: Array, seed: Array | int) -> Batch:
    keys = jax.random.split(jax.random.key(seed), len(members))
    return jax.vmap(_batch_of, (None, 0, 0))(columns, members, keys)


def _jitted(policy: Policy, has_bonus: bool) -> tuple[Any, Any, Any]:
    def entropy(params: Params, batch: Batch) -> Array:
        distribution = over_steps(functools.partial(policy, params), batch.obs)
        return (
            jnp.sum(entropy_term(distribution, batch.step_weight), where=batch.valid) / batch.valid.shape[1]
        )

    @jax.jit
    def one(estimator: Configured, batch: Batch, params: Params, bonus: Array) -> Array:
        try:
            gradient = batch_gradient(estimator, batch, policy, params)
        except Exception as error:
            if _is_deliberate(error):
                raise Refusal(error) from None
            raise
        if has_bonus:
            gradient = jax.tree.map(lambda g, h: g + bonus * h, gradient, jax.grad(entropy)(params, batch))
        return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(gradient)])

    @jit
    def many(
        estimator: Configured, columns: Batch, members: Array, params: Params, bonus: Array, seed: Array
    ) -> Array:
        return jax.vmap(one, (None, 0, None, None))(
            estimator, _batches_of(columns, members, seed), params, bonus
        )

    @jit
    def weights(estimator: Configured, columns: Batch, members: Array) -> Array | None:
        return jax.vmap(lambda batch: credit_of(estimator, batch).weights)(_batches_of(columns, members, 0))

    return one, many, weights


_kept = functools.lru_cache(maxsize=8)(_jitted)
