"""PGX's games for one player. The legal actions join the observation as its mask."""

from typing import Any

import jax
import pgx
from jax import Array

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax.envs.actions import Discrete
from pg_jax.envs.suites.base import Move, Suite


def task_named(text: str) -> str:
    return checks.choice("PGX game", text, pgx.available_envs())


def make(task: str) -> Any:
    return pgx.make(task)


class Adapter(Suite):
    prefix = "pgx"
    takes = pgx.Env
    packages = ("pgx",)

    def check(self, params: Any) -> None:
        if (players := self.source.num_players) != 1:
            raise InputError(
                f"{self.name} is a {'two' if players == 2 else players}-player game, but pg_jax trains one "
                "player on one reward. PGX's games for one player are 2048 and those of MinAtar."
            )
        super().check(params)

    def action_space(self, params: Any = None) -> Any:
        state = jax.eval_shape(lambda: self.source.init(jax.random.PRNGKey(0)))
        return Discrete(state.legal_action_mask.size)

    def first(self, key: Array, params: Any) -> tuple[Any, Any]:
        state = self.source.init(key)
        return _observed(state), state

    def move(self, key: Array, state: Any, action: Array, params: Any) -> Move:
        state = self.source.step(state, action, key)
        return Move(_observed(state), state, state.rewards[0], state.terminated, state.truncated)


def _observed(state: Any) -> dict[str, Array]:
    return {"observation": state.observation, "action_mask": state.legal_action_mask}
