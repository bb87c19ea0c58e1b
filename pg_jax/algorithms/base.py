"""What the driver knows of an algorithm, and the settings that all algorithms share."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from pg_jax._util import checks
from pg_jax._util.checks import InputError, is_none
from pg_jax._util.settings import one_of, readers, real, setting, switch, whole, widths
from pg_jax.algorithms.normalizers import RunningMoments, merged, no_moments, normalized_obs
from pg_jax.algorithms.optimizers import Optimizer, built, is_built, read_optimizer
from pg_jax.collect import rollout
from pg_jax.collect.assembly import TIME_LIMITS
from pg_jax.collect.collectors import Segments
from pg_jax.collect.rollout import Position, Steps
from pg_jax.distributions import Distribution
from pg_jax.envs import Env
from pg_jax.networks import ACTIVATIONS, MLP
from pg_jax.networks.memory import Carry, adapted, step, then
from pg_jax.networks.own import read_network
from pg_jax.types import Actor, Collector, Policy


class Mean(NamedTuple):
    """A metric as a total and a count, so that updates add up. A count of 0 is a missing value."""

    total: Array
    count: Array | float = 1.0  # type: ignore[assignment]


Metrics = dict[str, Mean]


class Agent(NamedTuple):
    """All that acting needs: the network's parameters, and the observations' moments if they are used."""

    params: Any
    obs_moments: RunningMoments | None


class State(struct.PyTreeNode):
    """All that changes during training.

    Attributes:
        steps: Real environment steps so far, as two uint32 words, high then low. See `steps_taken`.
        position: Where the environments stand; None where every update starts new episodes.
        memory: The algorithm's own: a critic, old parameters, a replay buffer.
    """

    key: Array
    steps: Array
    agent: Agent
    opt_state: Any
    position: Position | None
    memory: Any


def steps_taken(words: Any) -> Any:
    """`State.steps` [..., 2] as int64 [...], on the host."""
    words = np.asarray(words, np.int64)
    return (words[..., 0] << 32) + words[..., 1]


def _read_policy(name: str, value: Any) -> Any:
    return None if is_none(value) else read_network(name, value)


def _read_rate(name: str, value: Any) -> Any:
    return value if callable(value) else checks.number(name, value, 0)


def _read_norm(name: str, value: Any) -> float:
    return math.inf if is_none(value) else checks.number(name, value, 0, finite=False)


class Algorithm(struct.PyTreeNode):
    """A pytree with `init` and `step`. docs/algorithms.md describes the settings."""

    name: str = struct.field(pytree_node=False)
    gamma: Any = real(0.99, 0, 1)
    time_limit: str = one_of("bootstrap", TIME_LIMITS)
    # Makes the collector from `num_envs` and `num_steps`.
    collects: Callable[[int, Any], Collector] = struct.field(pytree_node=False, default=Segments)
    num_envs: int = whole(8)
    num_steps: Any = whole(None)

    policy: Any = setting(None, _read_policy)
    hidden: tuple[int, ...] = setting((64, 64), widths)
    activation: str = one_of("tanh", ACTIVATIONS)
    channels: int = whole(0, low=0)
    normalize_obs: bool = switch(False)

    optimizer: Any = setting(optax.adam, read_optimizer)
    learning_rate: Any = setting(1e-3, _read_rate, static=False)
    # A learning rate that is a function cannot be a leaf, so it is kept here.
    schedule: Any = struct.field(pytree_node=False, default=None)
    anneal: bool = switch(False)
    max_grad_norm: Any = setting(math.inf, _read_norm, static=False)

    def init(self, key: Array, env: Env) -> State:
        """The state before training. `env` comes from `pg.make_env`."""
        raise NotImplementedError

    def first_agent(self, key: Array, env: Env) -> Agent:
        """The agent of `init(key, env)`."""
        return self.init(key, env).agent

    def step(self, state: State, env: Env, progress: Array | float = 0.0) -> tuple[State, Metrics]:
        """One update. `progress` is the share of the run's budget that is used, for annealing."""
        raise NotImplementedError

    def policy_function(self, env: Env) -> Policy:
        """`policy(params, obs)`, for an observation that is encoded and normalised."""
        raise NotImplementedError

    @property
    def collector(self) -> Collector:
        """How each update's batch comes about."""
        return self.collects(self.num_envs, self.num_steps)

    def steps_per_update(self) -> int | None:
        """The real steps in every update; None where that depends on the episodes."""
        return self.num_envs * self.num_steps if self.collector.resets else None

    def least_steps(self, env: Env) -> int:
        """The smallest budget that is accepted."""
        return self.steps_per_update() or max(self.num_envs, self.episode_limit(env))

    def episode_limit(self, env: Env) -> int:
        """The most steps in a whole episode: the time limit, or `num_steps` where that cuts episodes."""
        return rollout.episode_limit(env, None if self.steps_per_update() else self.num_steps)

    def actor(self, agent: Agent, env: Env) -> Actor:
        """The distribution of actions for one encoded observation."""
        return functools.partial(of_agent(self.policy_function(env)), agent)

    def act(self, agent: Agent, env: Env, obs: Any, key: Array | None = None) -> Array:
        """The action to give the environment for one of its observations: the likeliest, or a sample."""
        return _action(self.actor(agent, env)(env.encode(obs)), env, key)

    def act_with_carry(
        self, agent: Agent, env: Env, carry: Carry, obs: Any, key: Array | None = None
    ) -> tuple[Carry, Array]:
        """`act` for a policy with memory: the next carry, and the action."""
        carry, distribution = step(self.actor(agent, env), carry, env.encode(obs))
        return carry, _action(distribution, env, key)

    def evaluate(self, agent: Agent, env: Env, key: Array, episodes: int, greedy: bool = True) -> Array:
        """The mean undiscounted return of `episodes` whole episodes, each of which counts once."""
        env.require_fresh_episodes("evaluation")
        act = self.actor(agent, env)
        act = then(act, lambda distribution: distribution.certain()) if greedy else act
        limit = env.horizon or self.episode_limit(env)
        return jnp.mean(rollout.episode_returns(act, env, key, episodes, limit))

    def settings(self) -> dict[str, Any]:
        """Every setting by the name that `with_settings` and a sweep's grid take."""
        values = {name: getattr(self, name) for name in readers(self)}
        return values | {"learning_rate": self.schedule or self.learning_rate}

    def with_settings(self, changes: Mapping[str, Any]) -> Self:
        """A copy with some settings changed and checked, such as {"gamma": 0.9, "estimator.lam": 0.5}."""
        changed, names = self, set()
        # A new estimator or critic comes before its own settings.
        for given in sorted(changes, key=lambda name: "." in name):
            name = checks.choice(f"setting of {self.name}", given, changed.settings())
            changed = changed._with_setting(name, changes[given])
            names.add(name)
        if is_built(changed.optimizer):
            if "learning_rate" in names:
                raise InputError(
                    "learning_rate has no effect on an optimizer that already has one. Pass the factory, as "
                    "in optimizer=optax.adam."
                )
            changed = changed.replace(learning_rate=None, schedule=None)
        elif changed.learning_rate is None and changed.schedule is None:
            raise InputError("This optimizer needs a learning_rate.")
        changed._check()
        return changed

    def _with_setting(self, name: str, value: Any) -> Self:
        value = readers(self)[name](name, value)
        if name == "learning_rate":
            rate, schedule = (None, value) if callable(value) else (value, None)
            return self.replace(learning_rate=rate, schedule=schedule)
        return self.replace(**{name: value})

    def _check(self) -> None:
        """Refuses settings that do not go together."""

    def _mlp(self, outputs: int) -> MLP:
        return MLP(outputs, self.hidden, self.activation, self.channels)

    def _optimizer(self, progress: Array | float = 0.0) -> Optimizer:
        transformation = built(self.optimizer, self.schedule or self.learning_rate)
        return Optimizer(transformation, self.max_grad_norm, 1 - progress if self.anneal else 1.0)

    def _first_agent(self, env: Env, params: Any) -> Agent:
        return Agent(params, no_moments(env.blank_obs()) if self.normalize_obs else None)

    def _first_state(self, key: Array, env: Env, params: Any, opt_state: Any, memory: Any) -> State:
        if not self.collector.resets:
            env.require_fresh_episodes(self.name)
        key, start_key = jax.random.split(key)
        return State(
            key=key,
            steps=jnp.zeros(2, jnp.uint32),
            agent=self._first_agent(env, params),
            opt_state=opt_state,
            position=self.collector.start(env, start_key),
            memory=memory,
        )


def of_agent(function: Any) -> Any:
    """A policy or critic as a function of an `Agent`, and of an observation that is not yet normalised."""
    return adapted(function, before=_normalizing)


def _normalizing(agent: Agent, obs: Any) -> tuple[Any, Any]:
    return agent.params, normalized_obs(agent.obs_moments, obs)


def _action(distribution: Distribution, env: Env, key: Array | None) -> Array:
    action = distribution.mode() if key is None else distribution.sample(key)
    return env.native_action(distribution.for_env(action))


def read_algorithm(algorithm: Any) -> Algorithm:
    """`algorithm`, if it is one."""
    if not isinstance(algorithm, Algorithm):
        raise InputError(
            f"An algorithm such as pg.ppo() or pg.preset('ppo', env) is needed, not {algorithm!r:.100}."
        )
    return algorithm


def all_settings(algorithm: Algorithm, env: Env) -> dict[str, Any]:
    """Every value that a grid can change, by its name there."""
    fields = dataclasses.fields(env.params) if dataclasses.is_dataclass(env.params) else ()
    return algorithm.settings() | {f"env.{field.name}": getattr(env.params, field.name) for field in fields}


def advanced(state: State, steps: Steps, params: Any, **changes: Any) -> tuple[State, Metrics]:
    """`state` after an update that learned `params` from `steps`, and the episodes that ended in them."""
    high, low = state.steps
    new_low = low + jnp.sum(steps.valid, dtype=jnp.uint32)
    moments = state.agent.obs_moments
    agent = Agent(params, None if moments is None else merged(moments, steps.obs, steps.valid))
    ended = steps.terminated | steps.truncated
    episodes = jnp.sum(ended, dtype=jnp.float32)
    metrics = {
        "episode_return": Mean(jnp.sum(steps.episode_return, where=ended), episodes),
        "episode_length": Mean(jnp.sum(steps.time + 1, where=ended, dtype=jnp.float32), episodes),
    }
    return state.replace(steps=jnp.stack([high + (new_low < low), new_low]), agent=agent, **changes), metrics
