"""MuJoCo Playground, which steps as Brax does and borrows its wrappers."""

from typing import Any

from brax.envs.wrappers import training
from mujoco_playground import MjxEnv, registry, wrapper

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax.envs.suites import brax
from pg_jax.envs.suites.base import Limit


def task_named(text: str) -> str:
    families = registry.dm_control_suite, registry.locomotion, registry.manipulation
    return checks.choice(
        "Playground environment", text, [task for each in families for task in each.ALL_ENVS]
    )


def make(task: str) -> Any:
    env = registry.load(task, config_overrides={"impl": "jax"})
    length, repeat = env._config.episode_length, env._config.get("action_repeat", 1)
    return env if repeat == 1 else training.EpisodeWrapper(env, length, repeat)


class Adapter(brax.Adapter):
    prefix = "playground"
    takes = MjxEnv
    left_out = (*brax.Adapter.left_out, wrapper.BraxAutoResetWrapper)

    @property
    def default_params(self) -> Limit:
        stated = getattr(self.layers[-1], "_config", {}).get("episode_length")
        return Limit(stated) if stated and not self.own_limit else super().default_params

    def check(self, params: Any) -> None:
        if (impl := self.source.mjx_model.impl.value) != "jax":
            raise InputError(
                f"{self.name} was made with impl={impl!r}, whose state cannot be reset one environment at a "
                'time. Load it with config_overrides={"impl": "jax"}.'
            )
        super().check(params)
