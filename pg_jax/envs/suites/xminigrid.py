"""XLand-MiniGrid. A ruleset is a part of the parameters."""

from typing import Any

import xminigrid
from jax import Array
from xminigrid import wrappers
from xminigrid.environment import Environment

from pg_jax._util import checks
from pg_jax.envs.actions import Discrete
from pg_jax.envs.suites.base import Move, Suite


def task_named(text: str) -> str:
    return checks.choice("xminigrid environment", text, xminigrid.registered_environments())


def make(task: str) -> Any:
    return xminigrid.make(task)


class Adapter(Suite):
    prefix = "xminigrid"
    takes = Environment
    packages = ("xminigrid",)
    left_out = (wrappers.GymAutoResetWrapper, wrappers.DmEnvAutoResetWrapper)
    limit_name = "max_steps"

    @property
    def default_params(self) -> Any:
        return self.source.default_params()

    def action_space(self, params: Any) -> Any:
        return Discrete(self.source.num_actions(params))

    def first(self, key: Array, params: Any) -> tuple[Any, Any]:
        timestep = self.stripped().reset(params, key)
        return timestep.observation, timestep

    def move(self, key: Array, state: Any, action: Array, params: Any) -> Move:
        timestep = self.stripped().step(params, state, action)
        terminated = timestep.last() & (timestep.discount == 0)
        return Move(
            timestep.observation, timestep, timestep.reward, terminated, timestep.last() & ~terminated
        )
