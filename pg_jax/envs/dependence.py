"""What an output of an environment depends on: whatever survives dead-code elimination in its trace."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pg_jax._xla.jaxprs import inputs_read
from pg_jax.envs.adapter import Env


class Dependence(NamedTuple):
    """Which leaves of the state bear on an output, now or later, and what else does."""

    leaves: list[bool]
    action: bool
    random_steps: bool
    random_start: bool

    @property
    def is_clock(self) -> bool:
        """Whether the output follows from the number of steps alone."""
        return not (self.action or self.random_steps or self.random_start)


def dependence(env: Env, step: Callable[[Env, Array, Any, Array], tuple[Any, Any]]) -> Dependence:
    """Of the output of `step(env, key, state, action) -> (output, state)`."""
    key, (_, state), action = jax.eval_shape(
        lambda env: (k := jax.random.key(0), env.reset(k), env.blank_action()), env
    )
    leaves, tree = jax.tree.flatten(state)

    def flat_step(key: Array, action: Array, leaves: list[Array], env: Env) -> tuple[Any, list[Array]]:
        output, after = step(env, key, jax.tree.unflatten(tree, leaves), action)
        return output, jax.tree.leaves(after)

    reads, needed = inputs_read(flat_step, key, action, leaves, env), [False] * len(leaves)
    while True:
        random, steered, *used = reads((True, needed))
        grown = [old or new for old, new in zip(needed, used)]
        if grown == needed:
            drawn = any(is_needed and is_drawn for is_needed, is_drawn in zip(needed, drawn_at_start(env)[1]))
            return Dependence(needed, steered, random, drawn)
        needed = grown


def drawn_at_start(env: Env) -> tuple[bool, list[bool]]:
    """Whether the first observation is random, and whether each leaf of the first state is."""
    key = jax.eval_shape(lambda: jax.random.key(0))

    def flat_reset(key: Array, env: Env) -> tuple[Any, list[Array]]:
        obs, state = env.reset(key)
        return obs, jax.tree.leaves(state)

    reads, leaves = inputs_read(flat_reset, key, env), jax.eval_shape(flat_reset, key, env)[1]
    return reads((True, False))[0], [
        is_key(leaf) or reads((False, [other is leaf for other in leaves]))[0] for leaf in leaves
    ]


def is_key(leaf: Any) -> bool:
    """Whether a leaf of a state is a random key."""
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def select(leaves: list[Any], mask: list[bool]) -> list[Any]:
    """The leaves where `mask` holds."""
    return [leaf for leaf, keep in zip(leaves, mask) if keep]


def restore(selected: list[Array], start: list[Array], mask: list[bool]) -> list[Array]:
    """A whole state: `selected` where `mask` holds, and the first state's leaves elsewhere."""
    remaining = iter(selected)
    return [next(remaining) if keep else leaf for leaf, keep in zip(start, mask)]
