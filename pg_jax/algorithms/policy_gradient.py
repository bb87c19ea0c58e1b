"""The one policy-gradient step: collect, estimate, update. The named algorithms are recipes over it."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax._util.configured import configure
from pg_jax._util.settings import one_of, readers, real, setting, switch, whole
from pg_jax._util.trees import put, take
from pg_jax._xla.compiling import for_any_caller
from pg_jax.algorithms import critic_slot
from pg_jax.algorithms.base import Agent, Algorithm, Metrics, State, advanced
from pg_jax.algorithms.coordinates import (
    Coordinates,
    first_learner,
    first_normal,
    in_action_units,
    parameters_only,
)
from pg_jax.algorithms.diagnostics import critic_metrics, policy_metrics
from pg_jax.algorithms.needs import REFERENCE_FIELDS, fields_needed
from pg_jax.algorithms.normalizers import ReturnScale, no_moments, normalized_obs, scaled_rewards
from pg_jax.algorithms.optimizers import Learner, Optimizer, built
from pg_jax.algorithms.reference import read_reference, reference_for
from pg_jax.algorithms.updates import Clipped, Minibatched, Problem, Samples, Update
from pg_jax.batch import Batch, take_columns
from pg_jax.collect.assembly import at_steps, to_batch, with_policy, with_reference
from pg_jax.collect.collectors import in_groups
from pg_jax.collect.packing import map_steps
from pg_jax.collect.rollout import Position, Trajectory
from pg_jax.distributions import ClippedGaussian, Distribution, Gaussian, TanhGaussian, can_squash
from pg_jax.envs import Env
from pg_jax.estimators import as_estimator
from pg_jax.estimators.application import require_fit, require_traceable
from pg_jax.networks import GaussianPolicy, SoftmaxPolicy
from pg_jax.objectives.reading import read_objective, require_batches_for
from pg_jax.objectives.regularized import penalized
from pg_jax.policy import as_function
from pg_jax.surrogate import Credit, batch_gradient, credit_of, is_loss, returns_gradient
from pg_jax.types import Collector, CriticFunction, Objective, Policy, StepObjective

_SQUASHES = {"clip": None, "tanh": TanhGaussian, "clipped_score": ClippedGaussian}


class Memory(NamedTuple):
    """Beside the policy: each part is None where it is not used.

    `past` is a ring [lag, ...] of earlier policy parameters, with the index of the oldest.
    `reference` is the reference policy.
    """

    critic: Learner | None
    return_scale: ReturnScale | None
    past: tuple[Any, Array] | None
    reference: Agent | None = None


class PolicyGradient(Algorithm):
    """A way to collect, an estimator, a critic and an update rule."""

    lag: int = whole(0, low=0)
    normalize_rewards: bool = switch(False)
    group_size: int | None = setting(None, checks.optional_count)
    objective: Objective | None = setting(None, lambda _, value: read_objective(value), static=False)
    reference: Agent | None = setting(None, read_reference, static=False)

    estimator: Any = setting(None, lambda _, value: as_estimator(value), static=False)
    discount_steps: bool = switch(False)
    critic: Any = None
    update: Update = struct.field(default_factory=Update)
    entropy_bonus: Any = real(0.0)

    squash: str = one_of("clip", _SQUASHES)
    state_dependent_std: bool = switch(False)
    log_std: Any = real(0.0, -jnp.inf)

    @property
    def collector(self) -> Collector:
        return in_groups(super().collector, self.group_size)

    @property
    def columns_at_once(self) -> int:
        """How many columns the estimator sees in one call: for a loss, those of a minibatch."""
        in_parts = is_loss(self.estimator) and isinstance(self.update, Minibatched)
        return self.num_envs // (self.update.minibatches if in_parts else 1)  # type: ignore[attr-defined]

    def init(self, key: Array, env: Env) -> State:
        policy, obs = self._first_policy(key, env), env.blank_obs()
        key, _, critic_key = jax.random.split(key, 3)
        network = self.critic_network(env, policy.params)
        critic = None
        if network is not None:
            drawn = network.init(critic_key, obs)
            critic = first_learner(self._critic_optimizer(), parameters_only(network, drawn), drawn)
        scale = ReturnScale(no_moments(jnp.float32(0)), jnp.zeros(self.num_envs, jnp.float32))
        ring = jax.tree.map(lambda x: jnp.broadcast_to(x, (self.lag, *x.shape)), policy.params)
        memory = Memory(
            critic, scale if self.normalize_rewards else None, (ring, jnp.int32(0)) if self.lag else None
        )
        state = self._first_state(key, env, *policy, memory)
        if self._uses_reference(
            env, policy.params, critic and functools.partial(network.apply, critic.params)
        ):
            return state.replace(memory=memory._replace(reference=reference_for(state.agent, self.reference)))
        return state

    def first_agent(self, key: Array, env: Env) -> Agent:
        """The agent of `init(key, env)`, without the rest of the state."""
        return self._first_agent(env, self._first_policy(key, env).params)

    @for_any_caller
    def step(self, state: State, env: Env, progress: Array | float = 0.0) -> tuple[State, Metrics]:
        key, collect_key, update_key = jax.random.split(state.key, 3)
        params, memory = state.agent.params, state.memory
        policy, network = self.policy_function(env), self.critic_network(env, params)
        trained = {"policy": self._coordinates(env, params)}
        point, of_point = trained["policy"].point, trained["policy"].of_point(policy)
        # The batch and the loss then hold the same forward pass, which the compiler shares.
        state = state.replace(agent=state.agent._replace(params=trained["policy"].variables(point)))
        position, trajectory, scale, batch = self.collect(state, env, collect_key, network)

        gives_gradient = returns_gradient(self.estimator)
        credit = Credit() if gives_gradient else credit_of(self.estimator, batch)
        learners = {"policy": Learner(point, state.opt_state)}
        optimizers = {"policy": self._optimizer(progress)}
        target = None
        if network is not None:
            trained["critic"] = parameters_only(network, memory.critic.params)
            learners["critic"] = Learner(trained["critic"].point, memory.critic.opt_state)
            optimizers["critic"] = self._critic_optimizer(progress)
            target = self._critic_target(batch) if credit.value_target is None else credit.value_target

        def credit_at(point: Any, columns: Array, key: Array) -> Credit:
            part = take_columns(batch, columns).replace(key=key)
            valid = None if self.collector.resets else part.valid
            moved = map_steps(functools.partial(of_point, point), part.obs, valid)
            return credit_of(self.estimator, with_policy(part, moved))

        problem = Problem(
            samples=Samples(batch.obs, batch.action, batch.log_prob, batch.step_weight, credit, target),
            valid=None if self.collector.resets else batch.valid,
            divisor=self.collector.loss_divisor,
            policy=of_point,
            entropy_bonus=self.entropy_bonus,
            critic_loss=lambda point, sample: self._critic_loss(
                network, trained["critic"].variables(point), sample
            ),
            optimizers=optimizers,
            estimate=batch_gradient(self.estimator, batch, of_point, point) if gives_gradient else None,
            together=self._columns_together(),
            credit_at=credit_at if is_loss(self.estimator) else None,
        )
        learners, update_metrics = self.update.apply(problem, learners, update_key)
        learners = {k: Learner(trained[k].variables(moved), opt) for k, (moved, opt) in learners.items()}

        past = memory.past and (put(memory.past[0], params, memory.past[1]), (memory.past[1] + 1) % self.lag)
        params, opt_state = learners["policy"]
        memory = Memory(learners.get("critic"), scale, past, memory.reference)
        state, metrics = advanced(
            state, trajectory.steps, params, key=key, opt_state=opt_state, position=position, memory=memory
        )
        metrics |= policy_metrics(batch, functools.partial(policy, params)) | critic_metrics(batch, target)
        return state, metrics | update_metrics

    def collect(
        self, state: State, env: Env, key: Array, critic_network: Any
    ) -> tuple[Position | None, Trajectory, ReturnScale | None, Batch]:
        """One rollout: where it ends, the raw trajectory, the reward scale after it, and its `Batch`."""
        rollout_key, batch_key = jax.random.split(key)
        (params, moments), memory = state.agent, state.memory
        act = self.actor(Agent(take(*memory.past) if memory.past else params, moments), env)
        position, raw = self.collector.draw(act, env, state.position, rollout_key)

        scale, reward = memory.return_scale, raw.steps.reward
        if scale is not None:
            scale, reward = scaled_rewards(scale, raw.steps, self.gamma)
        scaled = raw.replace(steps=raw.steps._replace(reward=reward))
        batch = to_batch(
            scaled.map_obs(functools.partial(normalized_obs, moments)),
            functools.partial(self.policy_function(env), params),
            None if critic_network is None else functools.partial(critic_network.apply, memory.critic.params),
            on_policy=not self.lag,
            key=batch_key,
            gamma=self.gamma,
            discount_steps=self.discount_steps,
            bootstrap=self.time_limit == "bootstrap",
            group_size=self.group_size,
        )
        if memory.reference is not None:
            batch = with_reference(batch, at_steps(raw, self.actor(memory.reference, env), raw.steps.obs))
        return position, raw, scale, batch

    def policy_function(self, env: Env) -> Policy:
        policy, squashed = as_function(self._policy_network(env)), _SQUASHES[self.squash]

        def bounded(params: Any, obs: Any) -> Distribution:
            distribution = policy(params, obs)
            if type(distribution) is not Gaussian:
                return distribution
            mean, log_std = distribution.mean, distribution.log_std + self.log_std
            return (
                Gaussian(mean, log_std) if squashed is None else squashed(mean, log_std, *env.action_bounds())
            )

        return bounded if env.actions.is_bounded else policy

    def critic_network(self, env: Env, params: Any) -> Any:
        """The critic's network, or None where there is none to train. `params` are the policy's."""
        network = None if self.critic is None else self.critic.network
        if network == "auto":
            bootstraps = self.collector.resets or self.time_limit == "bootstrap"
            read = fields_needed(self.estimator, self.policy_function(env), params, env, self.collector)
            network = critic_slot.needed_critic(read, bootstraps)
        if network == "q" and env.actions.number is None:
            raise InputError(
                f"critic='q' needs discrete actions, but those of {env.name} are {env.actions.kind}."
            )
        return (
            self._mlp(1 if network == "value" else env.num_actions or 0)
            if isinstance(network, str)
            else network
        )

    def settings(self) -> dict[str, Any]:
        values = super().settings() | {name: getattr(self.update, name) for name in readers(self.update)}
        estimator = {} if self.estimator is None else self.estimator.settings
        values |= {f"estimator.{name}": value for name, value in estimator.items()}
        critic = {} if self.critic is None else critic_slot.critic_settings(self.critic)
        return values | {"critic": self.critic} | {f"critic.{name}": value for name, value in critic.items()}

    def with_settings(self, changes: Mapping[str, Any]) -> Self:
        given = {checks.plain(name): value for name, value in changes.items()}
        # A preset's scaling would change what a penalty weighs against the rewards.
        is_penalized = isinstance(read_objective(given.get("objective")), StepObjective)
        base = self.replace(normalize_rewards=False) if is_penalized else self
        changed = super(PolicyGradient, base).with_settings(changes)
        if "clip" in given and is_loss(changed.estimator):
            raise InputError(
                f"clip has no effect on {changed.estimator.name}: a loss does its own clipping. Give the "
                "loss a keyword, and set that as estimator.clip."
            )
        return changed

    def _with_setting(self, name: str, value: Any) -> Self:
        part, _, inner = name.partition(".")
        if part == "estimator" and inner:
            return self.replace(estimator=configure(self.estimator, **{inner: value}))
        if part == "critic" and inner:
            return self.replace(critic=critic_slot.with_critic_setting(self.critic, inner, value))
        if part == "critic":
            return self.replace(critic=critic_slot.read_critic(value, self.critic))
        if name in readers(self.update):
            return self.replace(update=self.update.replace(**{name: readers(self.update)[name](name, value)}))
        return super()._with_setting(name, value)

    def _check(self) -> None:
        require_traceable(self.estimator)
        require_fit(self.estimator, self.collector)
        require_batches_for(self.objective, self.collector, self.time_limit)
        if self.normalize_rewards and isinstance(self.objective, StepObjective):
            raise InputError(
                "normalize_rewards would change what the objective's penalty weighs against the rewards. "
                "Set it to False."
            )
        if self.critic is not None:
            critic_slot.check_critic(
                self.critic, self.optimizer, self.settings()["learning_rate"] is not None
            )
        if not isinstance(self.update, Minibatched):
            return
        if returns_gradient(self.estimator):
            raise InputError(
                f"{self.estimator.name} returns a gradient, but {self.name} needs weights, which it applies "
                "again as the policy moves. Use pg.reinforce or pg.a2c."
            )
        if is_loss(self.estimator) and not isinstance(self.update, Clipped):
            raise InputError(
                f"{self.estimator.name} is a loss, but {self.name} needs weights. Use pg.ppo or pg.grpo."
            )
        if together := self._columns_together():
            size, what = self.num_envs // together, "the number of groups" if self.group_size else "num_envs"
        else:
            size, what = self.num_envs * self.num_steps, "num_envs * num_steps"
        if size % self.update.minibatches:
            raise InputError(f"minibatches={self.update.minibatches} does not divide {what} = {size}.")

    def _first_policy(self, key: Array, env: Env) -> Learner:
        drawn = self._policy_network(env).init(jax.random.split(key, 3)[1], env.blank_obs())
        return first_learner(self._optimizer(), self._coordinates(env, drawn), drawn)

    def _columns_together(self) -> int | None:
        """Episodes, groups and the columns that a loss reads stay whole in a minibatch."""
        return (self.group_size or 1) if is_loss(self.estimator) or not self.collector.resets else None

    def _uses_reference(self, env: Env, params: Any, critic: CriticFunction | None) -> bool:
        if self.objective is not None or self.reference is not None:
            return True
        read = fields_needed(self.estimator, self.policy_function(env), params, env, self.collector, critic)
        return bool(read & REFERENCE_FIELDS)

    def _policy_network(self, env: Env) -> Any:
        if self.policy is not None:
            return self.policy
        shape = (self.hidden, self.activation, self.channels)
        if env.actions.is_bounded:
            return GaussianPolicy(env.action_size, *shape, self.state_dependent_std)
        return SoftmaxPolicy(env.actions.number or env.actions.sizes, *shape)

    def _coordinates(self, env: Env, params: Any) -> Coordinates:
        if self.policy is not None or not env.actions.is_bounded:
            return parameters_only(self._policy_network(env), params)
        low, high = env.action_bounds()
        if self.squash == "tanh":
            is_squashed = can_squash(low, high)
            low, high = jnp.where(is_squashed, -1, low), jnp.where(is_squashed, 1, high)
        return in_action_units(params, *first_normal(low, high))

    def _critic_optimizer(self, progress: Array | float = 0.0) -> Optimizer:
        own, rate = self.critic.optimizer, self.critic.learning_rate
        transformation = built(
            own or self.optimizer, self.settings()["learning_rate"] if rate is None else rate
        )
        # An optimiser of the critic's own is used just as it is.
        return (
            Optimizer(transformation)
            if own
            else self._optimizer(progress)._replace(transformation=transformation)
        )

    def _critic_target(self, batch: Batch) -> Any:
        target = self.critic.target(penalized(batch, self.objective))
        if any(jnp.shape(leaf)[:2] != batch.reward.shape for leaf in jax.tree.leaves(target)):
            raise InputError(
                f"The critic's target {self.critic.target.name} returned {jax.tree.map(jnp.shape, target)}, "
                f"but every part must begin with [T, B] = {batch.reward.shape}."
            )
        return jax.lax.stop_gradient(target)

    def _critic_loss(self, network: Any, params: Any, sample: Samples) -> Array:
        loss = self.critic.loss(network.apply(params, sample.obs), sample.action, sample.target)
        if jnp.size(loss) != 1:
            raise InputError(
                f"The critic's loss is one number for one step, but has shape {jnp.shape(loss)}."
            )
        return jnp.reshape(loss, ())
