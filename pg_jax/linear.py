"""The dense layer of the built-in networks, laid out for the small matrices of reinforcement learning."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array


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
        return x @ (kernel.T if inputs > self.outputs else kernel) + bias


def _uniform(key: Array, shape: tuple[int, ...], limit: float) -> Array:
    return jax.random.uniform(key, shape, jnp.float32, -limit, limit)
