"""The dense layer of the built-in networks, laid out for the small matrices of reinforcement learning."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

# Up to this many inputs, calling a matrix product costs more than its arithmetic.
_NARROW = 8


class Linear(nn.Module):
    """`nn.Dense`, with the kernel's longer axis last: on a CPU its gradient is then up to 4 times faster."""

    outputs: int
    scale: float = 1.0

    @nn.compact
    def __call__(self, x: Array) -> Array:
        inputs = x.shape[-1]
        # Orthogonal weights would put a QR factorisation for each layer into every compile.
        limit = self.scale * (3 / inputs) ** 0.5
        kernel = self.param("kernel", _uniform, tuple(sorted((inputs, self.outputs))), limit)
        bias = self.param("bias", nn.zeros, (self.outputs,), "float32")
        kernel = kernel.T if inputs > self.outputs else kernel
        return (_narrow_product(x, kernel) if 0 < inputs <= _NARROW else x @ kernel) + bias


@jax.custom_jvp
def _narrow_product(x: Array, kernel: Array) -> Array:
    """`x @ kernel` written out, so that it fuses with the bias and activation. Derivatives are plain."""
    return functools.reduce(jnp.add, [x[..., i, None] * row for i, row in enumerate(kernel)])


@functools.partial(_narrow_product.defjvp, symbolic_zeros=True)
def _narrow_product_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    (x, kernel), (dx, dkernel) = primals, tangents
    terms = [a @ b for a, b in ((dx, kernel), (x, dkernel)) if SymbolicZero not in (type(a), type(b))]
    return _narrow_product(x, kernel), functools.reduce(jnp.add, terms)


def _uniform(key: Array, shape: tuple[int, ...], limit: float) -> Array:
    return jax.random.uniform(key, shape, jnp.float32, -limit, limit)
