"""The only code that knows how gymnax and the other suites step."""

from pg_jax.envs.actions import Actions
from pg_jax.envs.adapter import Env, Outcome
from pg_jax.envs.making import make_env, name_to_remake
from pg_jax.envs.protocol import Environment

__all__ = ["Actions", "Env", "Environment", "Outcome", "make_env", "name_to_remake"]
