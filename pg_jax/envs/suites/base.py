"""What the adapters of all suites share."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from pg_jax._util.checks import InputError
from pg_jax._xla.tracing import keyed_on
from pg_jax.envs.bridge import ASSUMED_LIMIT, LIMIT, Bridge, StepResult, copy_with


class Move(NamedTuple):
    """A suite's step, with no reset. `truncated` is the suite's own time limit."""

    obs: Any
    state: Any
    reward: Array
    terminated: Array
    truncated: Any = False


class Limit(struct.PyTreeNode):
    """The one parameter of a suite that keeps its settings in the environment."""

    max_steps_in_episode: int


class Timed(NamedTuple):
    """A suite's state, and the steps since its start."""

    state: Any
    time: Array


class Suite(Bridge):
    """An environment of a suite. A subclass writes `first`, `move` and `action_space`.

    Attributes:
        task: Its name in the suite, if it was made by name. Nobody else then holds `source`.
    """

    prefix: ClassVar[str]
    takes: ClassVar[Any]  # the suite's base class
    packages: ClassVar[tuple[str, ...]]
    inner_name: ClassVar[str] = "_env"  # where a wrapper of the suite keeps what it wraps
    # Wrappers that reset or batch, as a rollout does itself.
    left_out: ClassVar[tuple[type, ...]] = ()

    def __init__(self, source: Any, task: str | None = None) -> None:
        super().__init__(source)
        self.task = task

    def first(self, key: Array, params: Any) -> tuple[Any, Any]:
        """The first (obs, state) of an episode. Keys are raw, since some suites take no others."""
        raise NotImplementedError

    def move(self, key: Array, state: Any, action: Array, params: Any) -> Move:
        raise NotImplementedError

    @property
    def own_limit(self) -> int | None:
        """The step at which the suite ends an episode, whatever our parameters say."""
        return None

    @property
    def physics(self) -> str:
        """What the name leaves open about the dynamics."""
        return ""

    @property
    def name(self) -> str:
        return f"{self.prefix}/{self.task or type(self.layers[-1]).__name__}"

    @property
    def default_params(self) -> Any:
        return Limit(self.own_limit or ASSUMED_LIMIT)

    @property
    def layers(self) -> list[Any]:
        """The wrappers from the outside in, and last the environment."""
        return list(_layers(self.source, self.inner_name))

    @property
    def is_stock(self) -> bool:
        """Whether all its classes are the suite's own, which truncate at their time limit alone."""
        return all(type(layer).__module__.partition(".")[0] in self.packages for layer in self.layers)

    @property
    def is_fixed(self) -> bool:
        """Whether its code cannot change while the process lives."""
        return self.task is not None and self.is_stock

    def stripped(self, **attributes: Any) -> Any:
        """`source` without the wrappers that are `left_out`, and with other `attributes` at its core."""
        *wrappers, env = self.layers
        env = copy_with(env, **attributes) if attributes else env
        for wrapper in reversed(wrappers):
            if not isinstance(wrapper, self.left_out):
                env = copy_with(wrapper, **{self.inner_name: env})
        return env

    def check(self, params: Any) -> None:
        """Refuses what cannot be run as one player's task."""
        limit = getattr(params, self.limit_name, None)
        if limit is None:
            raise InputError(f"{self.name} needs parameters with a {self.limit_name}, not {params!r:.80}.")
        if self.own_limit is not None and limit > self.own_limit:
            raise InputError(
                f"{self.name} ends its episodes after {self.own_limit} steps, so {LIMIT}={limit} cannot "
                "hold. Make the environment with a longer limit in its own suite, and pass that object."
            )

    def begin(self, key: Array, params: Any) -> tuple[Any, Any]:
        with self._traces():
            return _first(self, key, params)

    def advance(self, key: Array, state: Any, action: Array, params: Any) -> StepResult:
        with self._traces():
            obs, state, reward, terminated, truncated = _move(self, key, state, action, params)
        return obs, state, reward, terminated, truncated, {}

    def _traces(self) -> contextlib.AbstractContextManager[Any]:
        """Physics takes seconds to trace, so code that cannot change is traced once for all programs."""
        return keyed_on() if self.is_fixed else contextlib.nullcontext()


@functools.partial(jax.jit, static_argnums=0)
def _first(suite: Suite, key: Array, params: Any) -> tuple[Any, Any]:
    obs, state = suite.first(jax.random.key_data(key), params)
    return obs, Timed(state, jnp.int32(0)) if isinstance(params, Limit) else state


@functools.partial(jax.jit, static_argnums=0)
def _move(suite: Suite, key: Array, state: Any, action: Array, params: Any) -> Move:
    if not isinstance(params, Limit):
        return suite.move(jax.random.key_data(key), state, action, params)
    move, time = suite.move(jax.random.key_data(key), state.state, action, params), state.time + 1
    truncated = ~move.terminated & (move.truncated | (time >= params.max_steps_in_episode))
    return move._replace(state=Timed(move.state, time), truncated=truncated)


def _layers(env: Any, inner_name: str) -> Iterator[Any]:
    yield env
    if inner_name in vars(env):
        yield from _layers(vars(env)[inner_name], inner_name)
