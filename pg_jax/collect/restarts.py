"""Where the next episode's start comes from, in a segment that runs on through endings.

Each step of each column has its own key for a start, so every way gives the same starts. They differ in cost.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pg_jax._util.trees import take, where
from pg_jax.envs import Env, Outcome

# An (obs, state) up to this size is drawn ahead for every step; larger ones would fill the cache.
_SMALL_START_BYTES = 248
# One turn of the loop draws starts for this share of all columns.
_SHARE = 1 / 64

Start = tuple[Any, Any]


class Restarts(NamedTuple):
    """How B columns begin anew.

    Attributes:
        draws: Leaves [T, B, ...], for the rollout to scan over.
        follow: From a step's outcome, where it ended [B], and its row of `draws`: the next (obs, state).
    """

    draws: Any
    follow: Callable[[Outcome, Array, Any], Start]


def restarts_for(env: Env, start: Start, keys: Array) -> Restarts:
    """The cheapest way for `env`. Of `start` [B, ...] only the shapes are read, and `keys` are [T, B]."""
    if not env.traits.plain_step:
        return Restarts(None, lambda outcome, ended, _: _chosen(outcome, ended, outcome.restart))
    if env.traits.costly_reset:
        return Restarts(keys, lambda outcome, ended, keys: _on_demand(env, outcome[:2], ended, keys))
    if sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(start)) <= _SMALL_START_BYTES * keys.shape[1]:
        return Restarts(jax.vmap(jax.vmap(env.reset))(keys), _chosen)
    return Restarts(keys, lambda outcome, ended, keys: _chosen(outcome, ended, jax.vmap(env.reset)(keys)))


def _chosen(outcome: Outcome, ended: Array, start: Any) -> Start:
    return where(ended, start, (outcome.obs, outcome.state))


def _on_demand(env: Env, moved: Start, ended: Array, keys: Array) -> Start:
    """`moved` [B, ...], with a new start wherever an episode `ended`, at the cost of those starts alone."""
    return _in_blocks(jax.tree.map(lambda x: jnp.asarray(x)[None], env), moved, ended, keys)


@jax.custom_batching.custom_vmap
def _in_blocks(envs: Env, moved: Start, ended: Array, keys: Array) -> Start:
    """The columns [N] are those of one run after another, and leaves of `envs` have a row for each run."""
    size = math.ceil(_SHARE * len(ended))
    finished = jnp.cumsum(ended)

    def reset(column: Array) -> Start:
        env = jax.tree.map(lambda x: x[column * len(x) // len(ended)], envs)
        return env.reset(take(keys, column))

    def draw_block(block: Array, start: Start) -> Start:
        # A last block that is not full draws its last column again, with the same key.
        ranks = jnp.minimum(block * size + jnp.arange(size), finished[-1] - 1)
        columns = jnp.searchsorted(finished, ranks, side="right", method="compare_all")
        drawn = jax.vmap(reset)(columns)
        return jax.tree.map(lambda x, new: x.at[columns].set(new, mode="promise_in_bounds"), start, drawn)

    return jax.lax.fori_loop(0, (finished[-1] + size - 1) // size, draw_block, moved)


@_in_blocks.def_vmap
def _for_all_runs(runs: int, batched: list[Any], envs: Env, *columns: Any) -> tuple[Start, Any]:
    """Runs share one loop. Each with its own would go on for as long as that of the run with most endings."""

    def merged(tree: Any, has_runs: Any) -> Any:
        tree = jax.tree.map(
            lambda x, has: x if has else jnp.broadcast_to(x, (runs, *x.shape)), tree, has_runs
        )
        return jax.tree.map(lambda x: x.reshape(runs * x.shape[1], *x.shape[2:]), tree)

    start = _in_blocks(merged(envs, batched[0]), *map(merged, columns, batched[1:]))
    by_run = jax.tree.map(lambda x: x.reshape(runs, len(x) // runs, *x.shape[1:]), start)
    return by_run, jax.tree.map(lambda _: True, by_run)
