"""An objective of the user's own: any differentiable function of all episodes and their probabilities."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from pg_jax._util.checks import InputError
from pg_jax._util.configured import Configured, configure
from pg_jax._util.labels import label
from pg_jax._util.precision import widen
from pg_jax.collect.collectors import Episodes
from pg_jax.collect.listing import law_after
from pg_jax.types import FiniteMDP

_MOST_ROWS = 2**22


class ListedEpisodes(struct.PyTreeNode):
    """All E episodes that can occur. `probability` and `log_prob` carry gradients.

    Attributes:
        probability: [E], which sums to 1.
        returns: [E], discounted.
        start: [E], the number of the first state.
        state, action, reward, valid: [T, E]. An episode is a column, and then padding.
        log_prob, reference_log_prob: [T, E], 0 on padding. The second is None with no reference.
        gamma: The discount.
    """

    probability: Any
    returns: Any
    start: Any
    state: Any
    action: Any
    reward: Any
    valid: Any
    log_prob: Any
    reference_log_prob: Any
    gamma: Any


class OfEpisodes(struct.PyTreeNode):
    """See `of_episodes`."""

    function: Callable[[ListedEpisodes], Array] = struct.field(pytree_node=False)

    needs_reference = False
    least_group = 1

    @property
    def name(self) -> str:
        return label(self.function)

    def on(self, mdp: FiniteMDP, gamma: float, support: np.ndarray) -> "_Listed":
        # With a chance of 1 for every action, the listing holds the environment's part of each probability.
        collector, allowed, start = Episodes(1), 1.0 * support, law_after(mdp, 1.0 * support, 0)
        count, rows = collector.count(mdp, allowed, start, _MOST_ROWS)
        if count == math.inf:
            raise InputError(
                f"The objective {self.name} is a function of all episodes, and here they have more than "
                f"{_MOST_ROWS:,} steps in all. Give the MDP a shorter horizon."
            )
        listing = collector.listing(mdp, allowed, start, rows)
        steps = listing.trajectory(np.arange(len(listing.probability))).steps
        returns = gamma ** np.arange(rows) @ steps.reward
        state = steps.obs if mdp.original_state is None else mdp.original_state[steps.obs]
        parts = state[0], state, steps.action, steps.reward, steps.valid
        return _Listed(
            self, widen(ListedEpisodes(listing.probability, returns, *parts, None, None, gamma)), steps.obs
        )


def of_episodes(function: Callable[[ListedEpisodes], Array]) -> OfEpisodes:
    """The objective `function(episodes)`: a scalar from `ListedEpisodes`, written with `jax.numpy`.

    The return is `episodes.probability @ episodes.returns`. A bare function means the same as `objective=`.
    """
    configured = configure(function)
    return OfEpisodes(_WithSettings(configured) if isinstance(function, Configured) else function)


class _WithSettings:
    """Hashes by identity, where a `Configured` with float settings does not hash at all."""

    def __init__(self, function: Configured) -> None:
        self._function, self.name = function, label(function)

    def __call__(self, episodes: ListedEpisodes) -> Array:
        return self._function(episodes)


class _Listed(struct.PyTreeNode):
    objective: OfEpisodes
    episodes: ListedEpisodes
    rows: Any  # [T, E], of the policy's table

    def __call__(self, log_probs: Array, reference_log_probs: Array | None) -> Array:
        episodes = self.episodes

        def taken(table: Array) -> Array:
            return jnp.where(episodes.valid, table[self.rows, episodes.action], 0)

        probability = episodes.probability * jnp.exp(jnp.sum(taken(log_probs), axis=0))

        def where_possible(table: Array) -> Array:
            return jnp.where(probability > 0, taken(table), 0)

        reference = None if reference_log_probs is None else where_possible(reference_log_probs)
        seen = episodes.replace(
            probability=probability, log_prob=where_possible(log_probs), reference_log_prob=reference
        )
        try:
            value = configure(self.objective.function)(seen)
        except (TypeError, AttributeError) as error:
            if reference is None and "NoneType" in str(error):
                error.add_note("episodes.reference_log_prob is None unless reference= is given.")
            raise
        if not isinstance(value, Array) or value.size != 1:
            found = f"shape {value.shape}" if isinstance(value, Array) else f"a {type(value).__name__}"
            raise InputError(f"The objective {self.objective.name} must return one number, not {found}.")
        return value.reshape(())
