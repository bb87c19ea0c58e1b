"""Exact answers for finite MDPs and for LQG, in float64 whatever the caller's JAX settings."""

from pg_jax.exact.evaluation import gradient, objective, occupancy, q_values, values
from pg_jax.exact.examples import random_mdp, short_corridor
from pg_jax.exact.variance import Moments, VarianceParts, moments, variance_parts

__all__ = [
    "Moments",
    "VarianceParts",
    "gradient",
    "moments",
    "objective",
    "occupancy",
    "q_values",
    "random_mdp",
    "short_corridor",
    "values",
    "variance_parts",
]
