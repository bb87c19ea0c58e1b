"""Craftax, which folds its time limit into `done`."""

from typing import Any

import numpy as np
from craftax.craftax_env import make_craftax_env_from_name
from craftax.environment_base.environment_bases import EnvironmentAutoReset, EnvironmentNoAutoReset
from jax import Array

from pg_jax._util import checks
from pg_jax.envs.suites.base import Move, Suite

_TASKS = [f"Craftax-{game}{view}-v1" for game in ("", "Classic-") for view in ("Symbolic", "Pixels")]


def task_named(text: str) -> str:
    return checks.choice("Craftax environment", text, _TASKS)


def make(task: str) -> Any:
    return make_craftax_env_from_name(task, auto_reset=False)


class Adapter(Suite):
    prefix = "craftax"
    takes = (EnvironmentAutoReset, EnvironmentNoAutoReset)
    packages = ("craftax",)
    limit_name = "max_timesteps"

    @property
    def default_params(self) -> Any:
        return self.source.default_params

    def action_space(self, params: Any = None) -> Any:
        return self.source.action_space(params)

    def observation_space(self, params: Any) -> Any:
        return self.source.observation_space(params)

    def first(self, key: Array, params: Any) -> tuple[Any, Any]:
        return self.source.reset_env(key, params)

    def move(self, key: Array, state: Any, action: Array, params: Any) -> Move:
        obs, state, reward, done, _ = self.source.step_env(key, state, action, params)
        terminated = done & self.source.is_terminal(
            state, params.replace(max_timesteps=np.iinfo(np.int32).max)
        )
        return Move(obs, state, reward, terminated, done & ~terminated)
