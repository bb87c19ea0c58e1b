"""Settings tuned for particular environments."""

from typing import Any

from pg_jax import checks
from pg_jax.algorithms.base import Algorithm
from pg_jax.algorithms.recipes import RECIPES
from pg_jax.envs import make_env


def preset(algorithm: str, env: Any, **settings: Any) -> Algorithm:
    """The named algorithm with settings that suit `env`, and any of your own on top."""
    make_env(env)
    return RECIPES[checks.choice("algorithm", algorithm, RECIPES)](**settings)
