"""The CPU's forms against NumPy in float64, and against JAX's own random numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pg_jax as pg
from pg_jax._xla.compiling import jit
from pg_jax._xla.cpu_forms import OUTCOME
from pg_jax._xla.rewriting import for_cpu
from pg_jax.collect import rollout

EPS = np.finfo(np.float32).eps


def is_rewritten(function, *args):
    return str(jax.make_jaxpr(for_cpu(function))(*args)) != str(jax.make_jaxpr(function)(*args))


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@st.composite
def products(draw):
    """`einsum` subscripts with batch (b), summed (k, l) and free axes in any order, and the axes' sizes."""
    batch, summed = draw(st.sampled_from(["", "b"])), draw(st.sampled_from(["k", "kl"]))
    free = draw(st.sampled_from(["", "m", "mp"])), draw(st.sampled_from(["", "n"]))
    left, right = ("".join(draw(st.permutations(batch + summed + own))) for own in free)
    sizes = {axis: draw(st.sampled_from([1, 2, 3, 11])) for axis in "bklmpn"}
    return left, right, batch + "".join(free), sizes


@settings(max_examples=60, deadline=None, derandomize=True)
@given(products())
def test_any_product_keeps_its_value(product):
    left, right, out, sizes = product
    a, b = (normal(*(sizes[axis] for axis in axes)) for axes in (left, right))
    subscripts = f"{left},{right}->{out}"
    found = jit(for_cpu(lambda a, b: jnp.einsum(subscripts, a, b)))(a, b)
    # In any order, a sum of n products errs by at most n * eps of the sum of their sizes.
    bound = sizes["k"] * sizes["l"] * EPS * np.einsum(subscripts, abs(a), abs(b))
    assert np.all(abs(found - np.einsum(subscripts, a.astype(float), b.astype(float))) <= bound)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(180, 64, 64), (50, 4, 40), (45, 90, 33), (7, 9, 2)])
def test_a_layers_gradient_in_a_vmapped_loop_keeps_its_value(rows, inputs, outputs):
    def gradients(xs, cotangent):
        def one(_, x):
            layer = jnp.zeros((inputs, outputs)), jnp.zeros(outputs)
            return None, jax.grad(lambda p: jnp.sum((x @ p[0] + p[1]) * cotangent))(layer)

        return jax.lax.scan(one, None, xs)[1]

    xs, cotangent = normal(3, 2, rows, inputs), normal(3, rows, outputs)
    assert is_rewritten(jax.vmap(gradients), xs, cotangent)
    kernel, bias = jit(for_cpu(jax.vmap(gradients)))(xs, cotangent)
    x, g = xs.astype(float), cotangent.astype(float)[:, None]
    assert np.all(abs(kernel - x.mT @ g) <= rows * EPS * (abs(x.mT) @ abs(g)))
    assert np.all(abs(bias - g.sum(2)) <= rows * EPS * abs(g).sum(2))


DRAWS = {
    "bits": lambda key, n: jax.random.bits(key, (3, 5)),
    "one number": lambda key, n: jax.random.bits(key),
    "split": lambda key, n: jax.random.key_data(jax.random.split(key, (2, 3))),
    "fold_in": lambda key, n: jax.random.key_data(jax.random.fold_in(key, n)),
    "fold_in a constant": lambda key, n: jax.random.key_data(jax.random.fold_in(key, 2**32 - 1)),
    "randint": lambda key, n: jax.random.randint(key, (4,), 0, 7),
    "an old-style key": lambda key, n: jax.random.permutation(jax.random.key_data(key), 9),
}


@pytest.mark.parametrize("name", DRAWS)
def test_random_numbers_are_jaxs_own(name):
    keys, numbers = jax.random.split(jax.random.key(5), 4), np.arange(3, dtype=np.uint32) * 2_000_000_011
    for_all = jax.vmap(jax.vmap(DRAWS[name], (None, 0)), (0, None))
    for draw, args in (DRAWS[name], (keys[0], numbers[1])), (for_all, (keys, numbers)):
        assert is_rewritten(draw, *args)
        np.testing.assert_array_equal(jax.jit(for_cpu(draw))(*args), draw(*args))


def test_other_generators_and_types_are_left_alone():
    assert not is_rewritten(jax.random.bits, jax.random.key(0, impl="rbg"))
    assert not is_rewritten(lambda key: jax.random.bits(key, (2,), jnp.uint8), jax.random.key(0))
    assert not is_rewritten(jnp.matmul, np.ones((3, 2), np.int32), np.ones((2, 3), np.int32))
    assert not is_rewritten(lambda x: x.sum(0), np.ones((0, 64), np.float32))
    assert not is_rewritten(jax.threefry_partitionable(False)(jax.random.bits), jax.random.key(0))


def test_branches_and_while_loops_are_reached():
    def wave(x):
        turned = jax.lax.while_loop(lambda y: y < 3, lambda y: y + jnp.cos(y) + 2, x)
        return jax.lax.cond(x > 0, jnp.sin, jnp.negative, turned)

    assert str(jax.make_jaxpr(for_cpu(wave))(0.5)).count("layout_constraint") == 2
    assert jax.jit(for_cpu(wave))(0.5) == jax.jit(wave)(0.5)


@pytest.mark.parametrize("name", ["Asterix-MinAtar", "FrozenLake-misc"])
@pytest.mark.slow
def test_a_rollout_of_whole_numbers_is_the_same_to_the_bit(name):
    env = pg.make_env(name)

    def act(obs):
        return pg.Categorical(jnp.zeros(env.num_actions))

    def roll(key):
        return rollout.segments(act, env, rollout.start(env, key, 3), key, 60)

    key = jax.random.key(0)
    assert OUTCOME in str(jax.make_jaxpr(roll)(key))
    assert OUTCOME not in str(jax.make_jaxpr(for_cpu(roll))(key))
    jax.tree.map(np.testing.assert_array_equal, jit(for_cpu(roll))(key), jit(roll)(key))
