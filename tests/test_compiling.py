import jax
import jax.numpy as jnp
import numpy as np

from pg_jax._xla.compiling import jit


def row_sums(x):
    return jnp.sum((x @ jnp.ones((64, 64), x.dtype)) * x, axis=1)


def test_a_product_with_a_constant_matrix_is_right():
    # Small integers, so that float32 is exact. Plain `jax.jit` returns garbage here on jax 0.10 and 0.11.
    x = np.random.default_rng(0).integers(-3, 4, (4096, 64)).astype(np.float32)
    np.testing.assert_array_equal(jit(row_sums)(x), x.sum(axis=1) ** 2)


def test_it_works_inside_other_transformations():
    square = jit(lambda x: x * x)
    assert jax.jit(jax.grad(square))(3.0) == 6.0
    assert jax.jit(lambda: square(2.0))() == 4.0
