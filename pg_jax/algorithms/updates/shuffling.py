"""A random permutation without a sort: a keyed bijection, worked out for each index by itself."""

import math

import jax
import jax.numpy as jnp
from jax import Array

# Two indices stay related with a chance of 1 / width for every two rounds; enough are taken for 2^-12.
_BITS = 12


def permutation(key: Array, size: int) -> Array:
    """The numbers below `size` in a random order, [size]. It mixes well where `size` is not a prime.

    An index is a cell of a rectangle with `size` cells. Each round of this Feistel network shifts every
    row by a hash of its number, which is a bijection, and then swaps rows for columns.
    """
    width = next(n for n in range(math.isqrt(size), 0, -1) if size % n == 0)
    height = size // width
    rounds = 2 * max(3, math.ceil(_BITS / math.log2(max(width, 2))))
    index = jnp.arange(size, dtype=jnp.uint32)
    row, column = index // width, index % width
    for salt in jax.random.bits(key, (rounds,), jnp.uint32):
        row, column = (column + _hash(row + salt) % width) % width, row
        height, width = width, height
    return (row * width + column).astype(jnp.int32)


def _hash(x: Array) -> Array:
    """MurmurHash3's 32-bit finaliser (Austin Appleby)."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
