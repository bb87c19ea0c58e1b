"""Q-learning, online or from a replay buffer: the value-based comparison."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax._util.settings import real, switch, whole
from pg_jax._util.trees import flatten_steps, put, take, where
from pg_jax._xla.compiling import for_any_caller
from pg_jax.algorithms.base import Algorithm, Mean, Metrics, State, advanced
from pg_jax.algorithms.coordinates import first_learner, parameters_only
from pg_jax.algorithms.normalizers import RunningMoments, normalized_obs
from pg_jax.algorithms.optimizers import Learner
from pg_jax.collect.assembly import has_no_future
from pg_jax.collect.packing import most
from pg_jax.collect.rollout import Trajectory
from pg_jax.distributions import Categorical, of_action
from pg_jax.envs import Env
from pg_jax.networks.memory import has_memory
from pg_jax.policy import as_function
from pg_jax.types import Policy


class Transitions(NamedTuple):
    obs: Any
    action: Array
    reward: Array
    ended: Array
    next_obs: Any


class Replay(NamedTuple):
    """A ring of rollouts [slots, N, ...], and the target network."""

    stored: Transitions
    slot: Array
    filled: Array
    target_params: Any
    since_sync: Array


class EpsilonGreedy(Categorical):
    """Its mode is the best action by `q_values` [..., A], even where epsilon makes all equally likely."""

    q_values: Array

    def mode(self) -> Array:
        return Categorical(self.q_values).mode()


class QLearning(Algorithm):
    """Learns Q from each fresh rollout, and acts epsilon-greedily.

    Epsilon falls from 1 to `epsilon` over the first `exploration` of the budget.
    """

    epsilon: Any = real(0.05, 0, 1)
    exploration: Any = real(0.2, 0, 1)

    def init(self, key: Array, env: Env) -> State:
        key, network_key = jax.random.split(key)
        drawn = self._network(env).init(network_key, env.blank_obs())
        learner = first_learner(self._optimizer(), parameters_only(self._network(env), drawn), drawn)
        return self._first_state(key, env, *learner, None)

    @for_any_caller
    def step(self, state: State, env: Env, progress: Array | float = 0.0) -> tuple[State, Metrics]:
        key, rollout_key, learn_key = jax.random.split(state.key, 3)
        explored = jnp.where(progress < self.exploration, jnp.divide(progress, self.exploration), 1)
        act = self.replace(epsilon=1 + explored * (self.epsilon - 1)).actor(state.agent, env)
        position, trajectory = self.collector.draw(act, env, state.position, rollout_key)
        (params, opt_state), memory, learned = self._learn(
            state, env, self._transitions(trajectory), learn_key, progress
        )
        state, metrics = advanced(
            state, trajectory.steps, params, key=key, opt_state=opt_state, position=position, memory=memory
        )
        return state, metrics | learned

    def policy_function(self, env: Env) -> Policy:
        def epsilon_greedy(params: Any, obs: Any) -> Categorical:
            q_values = self._q_values(env, params, obs)
            allowed = q_values != -jnp.inf
            best = jnp.arange(len(q_values)) == jnp.argmax(q_values)
            logits = jnp.log(self.epsilon * allowed / jnp.sum(allowed) + (1 - self.epsilon) * best)
            # A diverged network must show as one, and not act as if action 0 were best.
            return EpsilonGreedy(jnp.where(jnp.isnan(q_values), jnp.nan, logits), q_values)

        return epsilon_greedy

    def with_settings(self, changes: Mapping[str, Any]) -> Self:
        given = {checks.plain(name): value for name, value in changes.items()}
        if "recurrent" in given or has_memory(given.get("policy")):
            raise InputError(
                f"{self.name} cannot train a recurrent network: it learns from single transitions, which "
                "have no memory. Use pg.ppo(recurrent='gru') or another policy-gradient algorithm."
            )
        return super().with_settings(changes)

    def _network(self, env: Env) -> Any:
        if env.num_actions is None:
            raise InputError(
                f"{self.name} takes the maximum over discrete actions, but those of {env.name} are "
                f"{env.actions.kind}. Use pg.ppo or another policy-gradient algorithm."
            )
        return self._mlp(env.num_actions) if self.policy is None else self.policy

    def _q_values(self, env: Env, params: Any, obs: Any) -> Array:
        """[A], with -inf at masked actions: Q is read as a policy's logits are."""
        output = as_function(self._network(env))(params, obs)
        if not isinstance(output, Categorical):
            raise InputError(f"{self.name} needs a network that returns one value for each action.")
        return output.logits

    def _transitions(self, trajectory: Trajectory) -> Transitions:
        steps = trajectory.steps
        ended = has_no_future(steps, self.time_limit == "bootstrap")
        return flatten_steps(Transitions(steps.obs, steps.action, steps.reward, ended, trajectory.next_obs))

    def _learn(
        self, state: State, env: Env, fresh: Transitions, key: Array, progress: Array | float
    ) -> tuple[Learner, Any, Metrics]:
        learner = Learner(state.agent.params, state.opt_state)
        learner, metrics = self._fit(env, learner, None, False, state.agent.obs_moments, fresh, progress)
        return learner, None, {name: Mean(value) for name, value in metrics.items()}

    def _fit(
        self,
        env: Env,
        learner: Learner,
        target_params: Any,
        double_q: bool,
        moments: RunningMoments | None,
        batch: Transitions,
        progress: Array | float,
    ) -> tuple[Learner, dict[str, Array]]:
        """One optimiser step on the squared TD error of N transitions."""

        def q_values(params: Any, obs: Any) -> Array:
            return jax.vmap(lambda obs: self._q_values(env, params, normalized_obs(moments, obs)))(obs)

        following = q_values(learner.params if target_params is None else target_params, batch.next_obs)
        best = jnp.argmax(q_values(learner.params, batch.next_obs) if double_q else following, axis=-1)
        target = batch.reward + self.gamma * jnp.where(batch.ended, 0, of_action(following, best))

        def loss(params: Any) -> Array:
            return 0.5 * jnp.mean((of_action(q_values(params, batch.obs), batch.action) - target) ** 2)

        trained = parameters_only(self._network(env), learner.params)
        value, gradient = jax.value_and_grad(lambda point: loss(trained.variables(point)))(trained.point)
        moved, norm = self._optimizer(progress).descend(Learner(trained.point, learner.opt_state), gradient)
        return Learner(trained.variables(moved.params), moved.opt_state), {
            "td_loss": value,
            "gradient_norm": norm,
        }


class DQN(QLearning):
    """Q-learning from a replay buffer, against a target network that is copied every `target_period` steps.

    After each rollout it takes `updates` optimiser steps, once the buffer holds `warmup` steps.
    """

    buffer_size: int = whole(50_000)
    batch_size: int = whole(64)
    updates: int = whole(1)
    warmup: int = whole(1_000, low=0)
    target_period: int = whole(500)
    double_q: bool = switch(True)

    def init(self, key: Array, env: Env) -> State:
        state = super().init(key, env)
        size = self.num_envs * self.num_steps
        one = Transitions(env.blank_obs(), jnp.int32(0), jnp.float32(0), jnp.bool_(False), env.blank_obs())
        stored = jax.tree.map(
            lambda x: jnp.zeros((-(-self.buffer_size // size), size, *x.shape), x.dtype), one
        )
        zero = jnp.int32(0)
        return state.replace(memory=Replay(stored, zero, zero, state.agent.params, zero))

    def _check(self) -> None:
        if self.warmup > self.buffer_size:
            raise InputError(f"warmup={self.warmup} is never reached with buffer_size={self.buffer_size}.")

    def _learn(
        self, state: State, env: Env, fresh: Transitions, key: Array, progress: Array | float
    ) -> tuple[Learner, Replay, Metrics]:
        replay, before = state.memory, Learner(state.agent.params, state.opt_state)
        slots, size = replay.stored.reward.shape
        # Runs that are vmapped together have all taken as many steps, so one index serves them all.
        slot = most(replay.slot)
        stored, filled = put(replay.stored, fresh, slot), jnp.minimum(replay.filled + size, slots * size)

        def fit(learner: Learner, index: Array) -> tuple[Learner, dict[str, Array]]:
            batch, moments = take(flatten_steps(stored), index), state.agent.obs_moments
            return self._fit(env, learner, replay.target_params, self.double_q, moments, batch, progress)

        draws = jax.random.randint(key, (self.updates, self.batch_size), 0, filled)
        learner, fits = jax.lax.scan(fit, before, draws)
        ready = filled >= self.warmup
        learner = where(ready, learner, before)
        since_sync = replay.since_sync + size
        syncs = since_sync >= self.target_period
        target_params = where(syncs, learner.params, replay.target_params)
        metrics = {name: Mean(ready * jnp.mean(values), jnp.float32(ready)) for name, values in fits.items()}
        return (
            learner,
            Replay(stored, (slot + 1) % slots, filled, target_params, since_sync % self.target_period),
            metrics,
        )
