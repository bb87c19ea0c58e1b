"""Where the next episode's start comes from, in a segment that runs on through endings.

Each step of each column has its own key for a start, so every way gives the same starts. They differ in cost.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from pg_jax._util.trees import where
from pg_jax.envs import Env, Outcome

# An (obs, state) up to this size is drawn ahead for every step; larger ones would fill the cache.
_SMALL_START_BYTES = 248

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
    if sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(start)) <= _SMALL_START_BYTES * keys.shape[1]:
        return Restarts(jax.vmap(jax.vmap(env.reset))(keys), _chosen)
    return Restarts(keys, lambda outcome, ended, keys: _chosen(outcome, ended, jax.vmap(env.reset)(keys)))


def _chosen(outcome: Outcome, ended: Array, start: Any) -> Start:
    return where(ended, start, (outcome.obs, outcome.state))
