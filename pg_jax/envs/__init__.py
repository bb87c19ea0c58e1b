"""The only code that knows how gymnax steps."""

from pg_jax.envs.adapter import Env, Outcome
from pg_jax.envs.making import make_env

__all__ = ["Env", "Outcome", "make_env"]
