"""Work on padded episodes that costs their real steps, not their time limit.

The valid steps are taken in blocks, by a loop that stops when they run out.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax._util.trees import flatten_steps, put, take
from pg_jax.networks.memory import Carry, has_memory, replay

BLOCK = 256
# A network with memory takes this many rows at a time.
ROWS = 32


@jax.custom_batching.custom_vmap
def most(count: Array) -> Array:
    """`count`, and under `vmap` the largest count of all.

    A loop whose length differs between vmapped runs copies its whole carry on every turn. With one length
    for all it does not, and the extra turns must then change nothing.
    """
    return count


@most.def_vmap
def _most_over_runs(axis_size: int, in_batched: list[bool], counts: Array) -> tuple[Array, bool]:
    return most(jnp.max(counts, axis=0) if in_batched[0] else counts), False


def sum_valid(function: Callable[[Any, Array], Any], tree: Any, valid: Array) -> Any:
    """The sum of `function(steps, real)` over blocks [N, ...] of the valid steps of `tree` [T, B, ...].

    `real` [N] is false where the last block is only filled up; those steps must add nothing.
    """
    blocks = _Blocks(tree, valid)
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: function(*blocks[0])))
    return jax.lax.fori_loop(
        0, blocks.count, lambda i, total: jax.tree.map(jnp.add, total, function(*blocks[i])), zero
    )


def map_valid(function: Callable[[Any], Any], tree: Any, valid: Array) -> Any:
    """`function` of one step at the valid steps of `tree` [T, B, ...]. Padding repeats its column's first."""
    blocks = _Blocks(tree, valid)
    one_block = jax.vmap(function)
    most_blocks = -(-valid.size // blocks.size)
    shapes = jax.eval_shape(lambda: one_block(blocks[0][0]))
    empty = jax.tree.map(lambda x: jnp.zeros((most_blocks, *x.shape), x.dtype), shapes)

    def fill(i: Array, packed: Any) -> Any:
        return put(packed, one_block(blocks[i][0]), i)

    packed = flatten_steps(jax.lax.fori_loop(0, blocks.count, fill, empty))
    return take(packed, blocks.starts + valid * jnp.arange(len(valid))[:, None])


def along(act: Any, obs: Any, time: Array, carry: Carry, valid: Array | None) -> tuple[Carry, Any]:
    """`replay`, which with `valid` [T, B] costs no more than whole episodes' real steps need.

    With memory it is differentiable, and runs to the end of the longest episode.
    """
    if valid is not None and not has_memory(act):
        return None, map_valid(act, obs, valid)
    if valid is None or len(valid) <= ROWS:
        return replay(act, obs, time, carry)
    count = -(-len(valid) // ROWS)
    # Rows past the last are padding too, and show the first.
    rows = np.arange(count * ROWS).reshape(count, ROWS)
    blocks = take((obs, time), jnp.asarray(np.where(rows < len(valid), rows, 0)))
    used = most(jnp.sum(jnp.any(valid, axis=1)))
    first = jax.lax.stop_gradient(replay(act, *jax.tree.map(lambda x: x[:1], (obs, time))))
    unused = jax.tree.map(lambda x: jnp.repeat(x, ROWS, axis=0), first)

    # Run again on the way back. Else what the gradient needs would be stored for the padding too.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def one_block(carry: Carry, block: tuple[Array, tuple[Any, Array]]) -> tuple[Carry, Any]:
        found = jax.lax.cond(block[0] < used, lambda: replay(act, *block[1], carry), lambda: unused)
        return jax.tree.map(lambda x: x[-1:], found[0]), found

    found = jax.lax.scan(one_block, first[0], (ROWS * jnp.arange(count), blocks))[1]
    return jax.tree.map(lambda x: x[: len(valid)], flatten_steps(found))


class _Blocks:
    """The valid steps, episode after episode, in blocks. Each column's valid steps are its first ones."""

    def __init__(self, tree: Any, valid: Array) -> None:
        lengths = jnp.sum(valid, axis=0)
        self.flat = flatten_steps(tree)
        self.size = min(BLOCK, valid.size)
        self.ends = jnp.cumsum(lengths)
        self.starts = self.ends - lengths
        self.count = most((self.ends[-1] + self.size - 1) // self.size)

    def __getitem__(self, block: Array | int) -> tuple[Any, Array]:
        place = block * self.size + jnp.arange(self.size)
        real = place < self.ends[-1]
        place = jnp.where(real, place, 0)
        column = jnp.searchsorted(self.ends, place, side="right", method="compare_all")
        return take(self.flat, (place - take(self.starts, column)) * len(self.ends) + column), real
