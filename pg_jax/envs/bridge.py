"""gymnax 1.1's interface over an environment that has another."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pg_jax._util.trees import where

FINAL = "final_observation"
LIMIT = "max_steps_in_episode"
# Whole episodes need a bound. This is it for a task that states none.
ASSUMED_LIMIT = 10_000

# (obs, state, reward, terminated, truncated, info)
StepResult = tuple[Any, Any, Array, Array, Array, Any]


class Bridge:
    """A subclass writes `begin`, `advance`, `action_space` and `default_params`.

    Two bridges to one `source` are equal, so they share compiled programs.
    """

    plain_step = True  # `step` is only `advance` and `reset`
    limit_name = LIMIT  # the parameter that is the time limit

    def __init__(self, source: Any) -> None:
        self.source = source

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Bridge) and type(other) is type(self) and other.source is self.source

    def __hash__(self) -> int:
        return id(self.source)

    @property
    def default_params(self) -> Any:
        raise NotImplementedError

    def action_space(self, params: Any) -> Any:
        raise NotImplementedError

    def reset(self, key: Array, params: Any = None) -> tuple[Any, Any]:
        """The first (obs, state) of an episode."""
        return self.begin(key, self.default_params if params is None else params)

    def begin(self, key: Array, params: Any) -> tuple[Any, Any]:
        raise NotImplementedError

    def advance(self, key: Array, state: Any, action: Array, params: Any) -> StepResult:
        """One step, with no reset: after an ending `obs` is the final observation."""
        raise NotImplementedError

    def step(self, key: Array, state: Any, action: Array, params: Any = None) -> StepResult:
        """One step, and after an ending a reset."""
        params = self.default_params if params is None else params
        step_key, reset_key = jax.random.split(key)
        obs, state, reward, terminated, truncated, info = self.advance(step_key, state, action, params)
        start, moved = jax.tree.map(jnp.asarray, (self.reset(reset_key, params), (obs, state)))
        shown, state = where(jnp.any(terminated | truncated), start, moved)
        return shown, state, reward, terminated, truncated, {**info, FINAL: obs}


def copy_with(thing: Any, **attributes: Any) -> Any:
    """A shallow copy of an environment or a wrapper, with other attributes or methods."""
    # JAX finds a jitted method's trace by the object's hash, which a dataclass would share with its copy.
    kind: Any = type(type(thing).__name__, (type(thing),), {})
    kind.__eq__, kind.__hash__ = object.__eq__, object.__hash__
    copy = object.__new__(kind)
    vars(copy).update(vars(thing), **attributes)
    return copy
