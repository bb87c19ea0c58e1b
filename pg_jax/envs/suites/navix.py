"""Navix, which resets on the step after an ending."""

from typing import Any

import jax.numpy as jnp
import navix
from jax import Array
from navix.environments.registry import registry

from pg_jax._util import checks
from pg_jax.envs.actions import Discrete
from pg_jax.envs.suites.base import Move, Suite


def task_named(text: str) -> str:
    """With or without the "Navix-" that all its names begin with."""
    by_short_name = {task.removeprefix("Navix-"): task for task in registry()}
    short = text[len("Navix-") :] if text.lower().startswith(("navix-", "navix_")) else text
    return by_short_name[checks.choice("Navix environment", short, by_short_name)]


def make(task: str) -> Any:
    return navix.make(task)


class Adapter(Suite):
    prefix = "navix"
    takes = navix.environments.Environment
    packages = ("navix",)

    @property
    def own_limit(self) -> int:
        return int(self.source.max_steps)

    def action_space(self, params: Any = None) -> Any:
        return Discrete(len(self.source.action_set))

    def first(self, key: Array, params: Any) -> tuple[Any, Any]:
        timestep = self.source.reset(key)
        return timestep.observation, timestep

    def move(self, key: Array, state: Any, action: Array, params: Any) -> Move:
        # With a constant here the compiler drops Navix's own reset, which `vmap` would run at every step.
        timestep = self.source.step(state.replace(step_type=jnp.zeros_like(state.step_type)), action)
        ends = timestep.is_termination(), timestep.is_truncation()
        return Move(timestep.observation, timestep, timestep.reward, *ends)
