"""Exact answers for finite MDPs and for LQG, in float64 whatever the caller's JAX settings."""

from pg_jax.exact import theorem
from pg_jax.exact.ascent import Ascent, ascend
from pg_jax.exact.baselines import optimal_baseline
from pg_jax.exact.control import optimal_values
from pg_jax.exact.curvature import fisher, hessian, natural_gradient
from pg_jax.exact.evaluation import gradient, objective, occupancy, q_values, values
from pg_jax.exact.models.examples import random_mdp, short_corridor
from pg_jax.exact.variance import Moments, VarianceParts, moments, variance_parts

__all__ = [
    "Ascent",
    "Moments",
    "VarianceParts",
    "ascend",
    "fisher",
    "gradient",
    "hessian",
    "moments",
    "natural_gradient",
    "objective",
    "occupancy",
    "optimal_baseline",
    "optimal_values",
    "q_values",
    "random_mdp",
    "short_corridor",
    "theorem",
    "values",
    "variance_parts",
]
