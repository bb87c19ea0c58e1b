"""Operations that XLA runs slowly on a CPU, each with an equal form that it runs faster."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

# Marks what an environment's step gives. It changes nothing by itself.
OUTCOME = "pg_jax.outcome"
# The name of a jitted function that is all quaternions and cross products.
_RIGID_BODIES = "pg_jax.rigid_bodies"

Equation = Any  # a `JaxprEqn`, whose operands here are all arrays
Form = Callable[..., Array]

# Up to this many terms, calling a matrix product costs more than its arithmetic.
_FEW_TERMS = 8
# XLA adds up a long axis in windows of this length.
_WINDOW = 32
_THREEFRY_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_THREEFRY_PARITY = 0x1BD11BDA


def faster_form(equation: Equation) -> Form | None:
    """A function of the equation's operands that gives its result, or None where it is best left alone."""
    rule = _RULES.get(equation.primitive.name)
    return rule(equation) if rule and equation.outvars[0].aval.size else None


def unfused_form(equation: Equation) -> Form | None:
    """The same for a matrix product, whose result is then stored before anything reads it."""
    is_product = equation.primitive.name == "dot_general" and equation.outvars[0].aval.size
    return _once(equation) if is_product else None


def rigid_bodies(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, marked as physics on vectors of three or four numbers, which has forms of its own."""

    def marked(*args: Any) -> Any:
        return function(*args)

    marked.__name__ = _RIGID_BODIES
    return jax.jit(marked)


def forms_within(equation: Equation, choose: Callable[[Equation], Form | None]) -> Callable[[Equation], Any]:
    """What picks the forms inside `equation`, where `choose` does outside it."""
    is_marked = choose is faster_form and equation.params.get("name") == _RIGID_BODIES
    return _rigid_body_form if is_marked else choose


def _rigid_body_form(equation: Equation) -> Form | None:
    """XLA would fuse chains of small vectors into one kernel that works each out again for every entry."""
    name = equation.primitive.name
    if name in ("concatenate", "stack"):
        return _once(equation) if equation.outvars[0].aval.size else None
    return None if name == "dot_general" else faster_form(equation)


def _stored(x: Array) -> Array:
    """`x`, worked out once and written in row order. XLA may otherwise fold it into all that read it.

    An `optimization_barrier` would not do: jax 0.10 drops those before it fuses.
    """
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


def _product(equation: Equation) -> Form | None:
    left, right, result = (v.aval for v in (*equation.invars, *equation.outvars))
    (left_sum, right_sum), (left_batch, right_batch) = equation.params["dimension_numbers"]
    if any(x.dtype != jnp.float32 for x in (left, right, result)):
        return None
    terms, count = (math.prod(left.shape[axis] for axis in axes) for axes in (left_sum, left_batch))
    sums_rows = left.ndim - 1 not in left_sum and right.ndim - 1 not in right_sum
    if 1 < terms <= _FEW_TERMS:
        multiply = _written_out
    elif terms > _FEW_TERMS and sums_rows and min(left.size, right.size) > count * terms:
        multiply = _transposed_first
    else:
        return None

    def matrices(x: Array, axes: tuple[int, ...]) -> Array:
        lead = result.shape[: len(left_batch)]
        return jnp.moveaxis(x, axes, range(len(axes))).reshape(*lead, terms, -1)

    return lambda a, b: multiply(
        matrices(a, (*left_batch, *left_sum)), matrices(b, (*right_batch, *right_sum))
    ).reshape(result.shape)


def _written_out(left: Array, right: Array) -> Array:
    """`left.mT @ right` term by term, so that it fuses with what follows, such as a bias and activation."""
    left, right = left[..., None], right[..., None, :]
    terms = [
        lax.mul(lax.index_in_dim(left, i, -3, False), lax.index_in_dim(right, i, -3, False))
        for i in range(left.shape[-3])
    ]
    return functools.reduce(lax.add, terms)


def _transposed_first(left: Array, right: Array) -> Array:
    """`left.mT @ right`, as in a weight's gradient. XLA's fast library takes no transposed left operand.

    The narrower operand is the one copied. On a tie it is the right, which cancels the transposition that
    JAX puts after a weight's gradient.
    """
    if left.shape[-1] < right.shape[-1]:
        return _stored(left.mT) @ right
    return (_stored(right.mT) @ left).mT


def _column_sums(equation: Equation) -> Form | None:
    """As in a bias's gradient. Where the rows do not fill XLA's windows, it tests each for padding."""
    x, axes = equation.invars[0].aval, tuple(equation.params["axes"])
    if x.dtype != jnp.float32 or axes != (x.ndim - 2,) or x.shape[-1] < _WINDOW:
        return None
    whole, rest = divmod(x.shape[-2], _WINDOW)
    if not whole or not rest:
        return None
    window = (*(1,) * (x.ndim - 2), _WINDOW, 1)
    return lambda x: (
        lax.reduce_window(x, 0.0, lax.add, window, window, "VALID").sum(-2) + x[..., -rest:, :].sum(-2)
    )


def _once(equation: Equation) -> Form:
    return lambda *operands: _stored(equation.primitive.bind(*operands, **equation.params))


def _outcome(equation: Equation) -> Form | None:
    """XLA would work out the dynamics again in each kernel that stores or resets a part of the outcome."""
    is_key = jnp.issubdtype(equation.invars[0].aval.dtype, jax.dtypes.prng_key)
    return _stored if equation.params["name"] == OUTCOME and not is_key else None


def _random(equation: Equation) -> Form | None:
    """JAX hashes in a loop on a CPU, which costs some 80 kernel calls for each draw. Unrolled, it is one."""
    params, key = equation.params, equation.invars[0].aval
    shape = params.get("shape", ())
    is_default = key.dtype == jax.random.key_dtype("threefry2x32") and equation.ctx.threefry_partitionable
    if not is_default or params.get("bit_width", 32) != 32 or math.prod(shape) >= 2**32:
        return None

    def draw(key: Array, folded_in: Array | None = None) -> Array:
        words = jnp.unstack(jax.random.key_data(key).reshape(*key.shape, *(1,) * len(shape), 2), axis=-1)
        counter = lax.iota(jnp.uint32, math.prod(shape)).reshape(shape) if folded_in is None else folded_in
        hashed = _threefry(*jnp.broadcast_arrays(*words, counter))
        if "bit_width" in params:
            return _stored(lax.bitwise_xor(*hashed))
        return jax.random.wrap_key_data(_stored(jnp.stack(hashed, -1)), impl="threefry2x32")

    return draw


@jax.jit
def _threefry(key0: Array, key1: Array, counter: Array) -> tuple[Array, Array]:
    """Threefry-2x32 of (0, counter) in 20 rounds (Salmon, Moraes, Dror and Shaw, 2011)."""
    add, xor, word = lax.add, lax.bitwise_xor, np.uint32
    keys = key0, key1, xor(xor(key0, key1), word(_THREEFRY_PARITY))
    x, y = key0, add(counter, key1)
    for group in range(1, 6):
        for bits in _THREEFRY_ROTATIONS[(group - 1) % 2]:
            x = add(x, y)
            y = xor(
                x, lax.bitwise_or(lax.shift_left(y, word(bits)), lax.shift_right_logical(y, word(32 - bits)))
            )
        x, y = add(x, keys[group % 3]), add(add(y, keys[(group + 1) % 3]), word(group))
    return x, y


_RULES: dict[str, Callable[[Equation], Form | None]] = {
    "dot_general": _product,
    "reduce_sum": _column_sums,
    "name": _outcome,
    # XLA takes a sine for cheap and repeats it in every kernel that needs it, but it is a library call.
    "sin": _once,
    "cos": _once,
    "random_bits": _random,
    "random_split": _random,
    "random_fold_in": _random,
}
