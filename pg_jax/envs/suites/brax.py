"""Brax. Its own auto-reset replays one start for ever, so that wrapper is left out."""

import math
from typing import Any, ClassVar

import mujoco
from brax import envs
from brax.envs.wrappers import training
from jax import Array

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax._xla.cpu_forms import rigid_bodies
from pg_jax.envs.protocol import gymnax_environments
from pg_jax.envs.suites.base import Limit, Move, Suite

_EPISODE_LENGTH = 1000  # the default of `brax.envs.create`
_BACKENDS = ("generalized", "positional", "spring", "mjx")
# Brax's own physics reads a field of the model that mujoco 4 has dropped.
_HAS_ONLY_MJX = not hasattr(mujoco.MjModel, "geom_solmix")
_DOWNGRADE = 'For the other back ends, run: pip install "mujoco<4" "mujoco-mjx<4"'


def task_named(text: str) -> str:
    """A task, or "task/backend"."""
    task, slash, backend = text.partition("/")
    task = checks.choice("Brax environment", task, envs._envs)
    return f"{task}/{checks.choice('Brax back end', backend, _BACKENDS)}" if slash else task


def make(task: str) -> Any:
    task, _, backend = task.partition("/")
    if not backend and _HAS_ONLY_MJX and issubclass(envs._envs[task], envs.PipelineEnv):
        backend = "mjx"
    try:
        return envs.get_environment(task, **({"backend": backend} if backend else {}))
    except ValueError as error:
        hint = f" With mujoco 4 there is no other. {_DOWNGRADE}" if _HAS_ONLY_MJX else ""
        raise InputError(f"Brax cannot make {task}: {error}{hint}") from error


class Adapter(Suite):
    prefix = "brax"
    takes: ClassVar[Any] = envs.Env
    packages = ("brax", "mujoco_playground")
    inner_name = "env"
    left_out: ClassVar[tuple[type, ...]] = (training.AutoResetWrapper, training.VmapWrapper)

    @property
    def own_limit(self) -> int | None:
        timers = [layer for layer in self.layers if isinstance(layer, training.EpisodeWrapper)]
        return min((math.ceil(timer.episode_length / timer.action_repeat) for timer in timers), default=None)

    @property
    def physics(self) -> str:
        return getattr(self.layers[-1], "_backend", "")

    @property
    def default_params(self) -> Limit:
        return Limit(self.own_limit or _EPISODE_LENGTH)

    def check(self, params: Any) -> None:
        if any("DomainRandomization" in type(layer).__name__ for layer in self.layers):
            raise InputError(
                f"{self.name} is wrapped for domain randomisation, which makes it a batch of environments. "
                "Pass one environment; pg_jax does the batching."
            )
        if _HAS_ONLY_MJX and self.physics in set(_BACKENDS) - {"mjx"}:
            raise InputError(
                f"Brax's {self.physics} back end does not load with mujoco {mujoco.__version__}. Use "
                f'backend="mjx". {_DOWNGRADE}'
            )
        super().check(params)

    def action_space(self, params: Any = None) -> Any:
        return gymnax_environments().spaces.Box(-1.0, 1.0, (self.source.action_size,))

    def first(self, key: Array, params: Any) -> tuple[Any, Any]:
        state = self.stripped().reset(key)
        return state.obs, state

    def move(self, key: Array, state: Any, action: Array, params: Any) -> Move:
        step = self.stripped().step
        state = (rigid_bodies(step) if self.physics == "positional" else step)(state, action)
        truncated = state.info.get("truncation", 0) > 0
        return Move(state.obs, state, state.reward, (state.done > 0) > truncated, truncated)
