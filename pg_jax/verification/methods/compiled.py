"""An estimator compiled for many batches at once, through training's own surrogate."""

import dataclasses
import functools
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax._util.configured import Configured
from pg_jax._util.precision import float64
from pg_jax._xla.compiling import jit
from pg_jax._xla.jaxprs import inputs_read
from pg_jax._xla.tracing import fingerprint, keyed_on
from pg_jax.batch import Batch
from pg_jax.fingerprints import is_built_in
from pg_jax.policy import unroll
from pg_jax.surrogate import (
    Credit,
    batch_gradient,
    credit_gradient,
    credit_of,
    entropy_term,
    returns_gradient,
)
from pg_jax.types import Params, Policy
from pg_jax.verification.methods.refusals import refusals
from pg_jax.verification.problems.world import World


@dataclasses.dataclass(frozen=True)
class Traits:
    """What tracing shows of an estimator at one shape. `code` is its fingerprint.

    An eager estimator has no `program`.
    """

    code: str
    is_randomized: bool
    program: Any

    @functools.cached_property
    def is_single_precision(self) -> bool:
        """Whether anything on the way to the answer may be cast to float32."""
        return self.program is None or "f32[" in str(self.program)


class CompiledEstimator:
    """One estimator, for one call of `verify`. Rewards, gamma, critics and parameters are data.

    Its methods take `columns`, a batch [T, C], and `members` [N, B], which make N batches of those columns.
    They raise `Refusal` if the estimator turns that shape down. The surrogate's gradient is a program of its
    own, so that a new estimator compiles little. A recipe's entropy bonus is added `with_bonus`.
    """

    # Further batches that are worth running in a call that has room for them.
    spare = sys.maxsize

    def __init__(self, estimator: Configured, with_bonus: bool = True) -> None:
        self.estimator, self._with_bonus = estimator, with_bonus
        self._traits: dict[Any, Traits] = {}

    def __call__(
        self, world: World, columns: Batch, members: np.ndarray, seed: int = 0, count: int | None = None
    ) -> np.ndarray:
        """The estimates of the first `count` batches, or of all, flattened: [N, P]. Each has its own key."""
        policy, bonus, at = world.function, world.use.entropy_bonus, (columns, members, world.params)
        with float64():
            if returns_gradient(self.estimator):
                with keyed_on(self.traits(world, columns).code):
                    estimates = np.asarray(_own_gradients(policy, self.estimator, *at, np.int64(seed)))
            else:
                credit = self.credit(world, columns, members, seed, count)
                with keyed_on(world.code):
                    estimates = np.asarray(_gradients(policy, credit, *at))
            if bonus and self._with_bonus:
                with keyed_on(world.code):
                    estimates = estimates + bonus * np.asarray(_entropy_gradients(policy, *at))
        return estimates[:count] if world.scale == 1 else world.scale * estimates[:count]

    def credit(
        self, world: World, columns: Batch, members: np.ndarray, seed: int = 0, count: int | None = None
    ) -> Credit:
        """Each batch's answer, with leaves [N, T, B, ...]. Only the first `count` need be right."""
        with float64(), keyed_on(self.traits(world, columns).code):
            return _credits(self.estimator, columns, members, np.int64(seed))

    def traits(self, world: World, columns: Batch) -> Traits:
        """Those at the shape of the world's batches."""
        shape = len(columns.reward), world.batch_size, world.group_size, world.function, tuple(columns.critic)
        if shape not in self._traits:
            arguments = self.estimator, _one_batch(columns, world.batch_size), world.params
            with float64(), refusals(self.estimator):
                is_ours = is_built_in(self.estimator) and not returns_gradient(self.estimator)
                code = "" if is_ours else fingerprint(_answer, *arguments, policy=world.function).code
                leaves, tree = jax.tree.flatten(arguments)
                shapes = tuple(map(_shape_of, leaves))
                self._traits[shape] = _traits(code, world.function, tree, shapes)
        return self._traits[shape]

    def seconds(self, world: World, columns: Batch, members: np.ndarray) -> float:
        """The time for one estimate: the best of three calls, after one that compiles."""
        return min([self._timed(world, columns, members) for _ in range(4)][1:])

    def _timed(self, world: World, columns: Batch, members: np.ndarray) -> float:
        start = time.perf_counter()
        self(world, columns, members)
        return (time.perf_counter() - start) / len(members)


def side_by_side(num_batches: int, batch_size: int) -> np.ndarray:
    """The members [N, B] of batches that take N * B columns in turn."""
    return np.arange(num_batches * batch_size, dtype=np.int32).reshape(num_batches, batch_size)


# Under `jit`, the trace that shows its traits also serves the compiled program.
_credit = jax.jit(credit_of)


def _answer(estimator: Configured, batch: Batch, params: Params, *, policy: Policy) -> Any:
    """All that the user's estimator has a part in."""
    if returns_gradient(estimator):
        return batch_gradient(estimator, batch, policy, params)
    return _credit(estimator, batch)


@functools.lru_cache(maxsize=256)
def _traits(code: str, policy: Policy, tree: Any, shapes: tuple[Any, ...]) -> Traits:
    def answer(key: Array, *leaves: Array) -> Any:
        estimator, batch, params = tree.unflatten(leaves)
        return _answer(estimator, batch.replace(key=key), params, policy=policy)

    # Under `jit` it is traced once for both questions.
    traced, arguments = jax.jit(answer), (jax.eval_shape(jax.random.key, 0), *shapes)
    with keyed_on(code):
        return Traits(code, inputs_read(traced, *arguments)(True)[0], jax.make_jaxpr(traced)(*arguments))


def _shape_of(leaf: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(np.shape(leaf), getattr(leaf, "dtype", float), weak_type=type(leaf) is float)


def _one_batch(columns: Batch, batch_size: int) -> Batch:
    """The shapes of one batch."""

    def resized(x: Array) -> Any:
        return jax.ShapeDtypeStruct((len(x), batch_size, *x.shape[2:]) if x.ndim else (), x.dtype)

    return jax.tree.map(resized, columns).replace(key=jax.eval_shape(jax.random.key, 0))


def _batches(columns: Batch, members: Array, seed: Array | None) -> Batch:
    """Leaves [N, T, B, ...]."""

    def pick(x: Array) -> Array:
        if not x.ndim:
            return jnp.broadcast_to(x, len(members))
        numbers = jax.lax.GatherDimensionNumbers((1, *range(3, x.ndim + 1)), (1,), (1,))
        return jax.lax.gather(x, places, numbers, (len(x), 1, *x.shape[2:]), mode="promise_in_bounds")

    places = members[..., None]
    keys = None if seed is None else jax.random.split(jax.random.key(seed), len(members))
    return jax.tree.map(pick, columns).replace(key=keys)


def _flat(gradients: Params) -> Array:
    return jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(gradients)], axis=1)


@jit
def _credits(estimator: Configured, columns: Batch, members: Array, seed: Array) -> Credit:
    return jax.vmap(functools.partial(_credit, estimator))(_batches(columns, members, seed))


@functools.partial(jit, static_argnums=0)
def _gradients(policy: Policy, credit: Credit, columns: Batch, members: Array, params: Params) -> Array:
    gradient = functools.partial(credit_gradient, policy=policy, params=params)
    return _flat(jax.vmap(gradient)(credit, _batches(columns, members, None)))


@functools.partial(jit, static_argnums=0)
def _own_gradients(
    policy: Policy, estimator: Configured, columns: Batch, members: Array, params: Params, seed: Array
) -> Array:
    gradient = functools.partial(batch_gradient, estimator, policy=policy, params=params)
    return _flat(jax.vmap(gradient)(_batches(columns, members, seed)))


@functools.partial(jit, static_argnums=0)
def _entropy_gradients(policy: Policy, columns: Batch, members: Array, params: Params) -> Array:
    def entropy(params: Params, batch: Batch) -> Array:
        distribution = unroll(policy, params, batch)
        return jnp.sum(entropy_term(distribution, batch.step_weight), where=batch.valid) / members.shape[1]

    return _flat(jax.vmap(jax.grad(entropy), (None, 0))(params, _batches(columns, members, None)))
