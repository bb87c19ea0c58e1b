"""Whose gradient is wanted, where that is not the plain return's. Pass one as `objective=`.

An objective only says what an estimate is held against. `batch.reward` stays the environment's own.
"""

from pg_jax.objectives.best import best_of
from pg_jax.objectives.listed import ListedEpisodes, of_episodes
from pg_jax.objectives.regularized import entropy_regularized, kl_regularized

__all__ = ["ListedEpisodes", "best_of", "entropy_regularized", "kl_regularized", "of_episodes"]
