import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from pg_jax.networks import Linear


@pytest.mark.parametrize(("inputs", "outputs"), [(3, 5), (5, 2), (12, 2), (9, 9)])
def test_it_is_an_affine_map_with_the_right_derivatives(inputs, outputs):
    with jax.enable_x64():
        rng, layer = np.random.default_rng(0), Linear(outputs)
        kernel, bias, x = (rng.normal(size=shape) for shape in ((inputs, outputs), outputs, inputs))
        params = {"params": {"kernel": kernel.T if inputs > outputs else kernel, "bias": bias}}
        np.testing.assert_allclose(layer.apply(params, x), x @ kernel + bias, atol=1e-14)
        check_grads(jax.jit(lambda params, x: jnp.tanh(layer.apply(params, x))), (params, x), order=2)
