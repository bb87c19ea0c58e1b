"""Running a policy or a critic along time, with or without memory.

Without memory, either is a plain `function(params, obs)`. With memory it is a `WithMemory`. To bind the
parameters of both kinds, use `functools.partial(function, params)`. No memory is a carry of None.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax._util.checks import InputError
from pg_jax._util.trees import over_steps, where

Carry = Any  # a pytree of arrays
Bound = Callable[[Any], Any]


class WithMemory:
    """A function of an episode's observations so far. It is hashable."""

    initial_carry: Carry

    def step(self, params: Any, carry: Carry, obs: Any) -> tuple[Carry, Any]:
        """The next carry and the output, for one observation."""
        raise NotImplementedError

    def scan(self, params: Any, carry: Carry, initial: Carry, obs: Any, starts: Array) -> tuple[Carry, Any]:
        """`step` on each row of `obs` [T, B, ...]: the carries after each, and the outputs.

        It begins with `carry` [B, ...], and takes `initial` [B, ...] wherever an episode `starts` [T, B].
        """

        def one_row(carry: Carry, row: tuple[Any, Array]) -> tuple[Carry, Any]:
            after = jax.vmap(self.step, (None, 0, 0))(params, where(row[1], initial, carry), row[0])
            return after[0], after

        return jax.lax.scan(one_row, carry, (obs, starts))[1]

    def __call__(self, params: Any, obs: Any) -> Any:
        raise InputError(
            "This network has memory, so one observation does not decide its output. In a gradient "
            "estimator, pg.unroll(policy, params, batch) gives the policy at every step."
        )


def has_memory(function: Any) -> bool:
    """Whether a policy or critic has a carry, be its parameters bound or not."""
    return isinstance(function.func if isinstance(function, functools.partial) else function, WithMemory)


def initial_carry(act: Any, obs: Any) -> Carry:
    """The carry with which an episode starts, in the precision that a step on one `obs` gives."""
    if not has_memory(act):
        return None
    # JAX remembers a NumPy array's precision by identity, so it gets copies.
    given = jax.tree.map(lambda x: jnp.asarray(np.array(x)), act.func.initial_carry)
    after = jax.eval_shape(lambda obs: step(act, given, obs)[0], obs)
    shapes = [jax.tree.map(lambda x: x.shape, carry) for carry in (given, after)]
    if len({jax.tree.structure(carry) for carry in (given, after)}) > 1 or shapes[0] != shapes[1]:
        raise InputError(
            f"A step must return a carry like the one it gets, but initial_carry has shapes {shapes[0]} "
            f"and the step returns {shapes[1]}. Both are for one observation, with no batch axis."
        )
    return jax.tree.map(lambda x, like: x.astype(like.dtype), given, after)


def initial_carries(act: Bound, obs: Any) -> Carry:
    """`initial_carry` for each of `obs` [B, ...]."""
    return jax.vmap(functools.partial(initial_carry, act))(obs) if has_memory(act) else None


def step(act: Any, carry: Carry, obs: Any) -> tuple[Carry, Any]:
    """The next carry and the output, for one observation. `act` has its parameters bound."""
    return act.func.step(*act.args, carry, obs) if has_memory(act) else (carry, act(obs))


def first_step(act: Bound, obs: Any) -> tuple[Carry, Any]:
    """`step` at the start of an episode."""
    return step(act, initial_carry(act, obs), obs)


def replay(act: Any, obs: Any, time: Array, carry: Carry = None) -> tuple[Carry, Any]:
    """The carry after each step of `obs` [T, B, ...], and the output there.

    `carry` [1, B, ...] is the one before the first row, and may be None where that row starts episodes.
    Wherever `time` [T, B] is 0, the carry is the initial one.
    """
    if not has_memory(act):
        return None, over_steps(act, obs)
    initial = initial_carries(act, jax.tree.map(lambda x: x[0], obs))
    if carry is not None:
        carry = jax.tree.map(lambda like, x: jnp.asarray(x[0], like.dtype), initial, carry)
    return act.func.scan(*act.args, initial if carry is None else carry, initial, obs, time == 0)


def adapted(function: Any, *, before: Any = None, after: Any = None) -> Any:
    """`function`, of either kind, with other inputs or another output. Equal parts give an equal result.

    `before(params, obs)` gives the inner function's, and broadcasts over the leading axes of `obs`.
    `after(output, obs)` is for one step.
    """
    kind = _AdaptedWithMemory if has_memory(function) else Adapted
    return kind(function, before or _same_inputs, after or _same_output)


def then(act: Any, function: Callable[[Any], Any]) -> Bound:
    """`act`, whose parameters are bound, with `function` applied to its output."""
    if not has_memory(act):
        return lambda obs: function(act(obs))
    return functools.partial(adapted(act.func, after=lambda output, _: function(output)), *act.args)


@dataclasses.dataclass(frozen=True)
class Adapted:
    """See `adapted`."""

    inner: Any
    before: Callable[[Any, Any], tuple[Any, Any]]
    after: Callable[[Any, Any], Any]

    def __call__(self, params: Any, obs: Any) -> Any:
        return self.after(self.inner(*self.before(params, obs)), obs)


class _AdaptedWithMemory(Adapted, WithMemory):
    @property
    def initial_carry(self) -> Carry:  # type: ignore[override]
        return self.inner.initial_carry

    def step(self, params: Any, carry: Carry, obs: Any) -> tuple[Carry, Any]:
        params, seen = self.before(params, obs)
        carry, output = self.inner.step(params, carry, seen)
        return carry, self.after(output, obs)

    def scan(self, params: Any, carry: Carry, initial: Carry, obs: Any, starts: Array) -> tuple[Carry, Any]:
        params, seen = self.before(params, obs)
        carries, outputs = self.inner.scan(params, carry, initial, seen, starts)
        return carries, over_steps(lambda step: self.after(*step), (outputs, obs))


def _same_inputs(params: Any, obs: Any) -> tuple[Any, Any]:
    return params, obs


def _same_output(output: Any, obs: Any) -> Any:
    return output
