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
from pg_jax._util.settings import readers, real, setting, switch, whole
from pg_jax._util.trees import put, take
from pg_jax._xla.compiling import for_any_caller
from pg_jax.algorithms import critic_slot
from pg_jax.algorithms.actor_critic import ActorCritic, CriticInUse
from pg_jax.algorithms.base import Agent, Metrics, State, advanced, of_agent
from pg_jax.algorithms.coordinates import Coordinates, first_learner, parameters_only
from pg_jax.algorithms.diagnostics import critic_metrics, policy_metrics
from pg_jax.algorithms.needs import REFERENCE_FIELDS, fields_needed
from pg_jax.algorithms.normalizers import ReturnScale, no_moments, normalized_obs, scaled_rewards
from pg_jax.algorithms.optimizers import Learner, Optimizer, built
from pg_jax.algorithms.reference import Reference, read_reference, reference_for
from pg_jax.algorithms.updates import History, Problem, Samples, Update
from pg_jax.batch import Batch, take_columns
from pg_jax.collect.assembly import at_steps, batch_and_carry, with_policy, with_reference
from pg_jax.collect.collectors import in_groups
from pg_jax.collect.rollout import Position, Trajectory
from pg_jax.envs import Env
from pg_jax.estimators import as_estimator
from pg_jax.estimators.application import require_fit, require_traceable
from pg_jax.fingerprints import is_built_in
from pg_jax.networks.memory import Carry, adapted, has_memory, initial_carries
from pg_jax.objectives.reading import read_objective, require_batches_for
from pg_jax.objectives.regularized import penalized
from pg_jax.surrogate import Credit, batch_gradient, credit_of, is_loss, returns_gradient
from pg_jax.types import Collector, CriticFunction, Objective, Params, Policy, StepObjective


class Memory(NamedTuple):
    """Beside the policy: each part is None where it is not used.

    `past` is a ring [lag, ...] of earlier policy parameters, with the index of the oldest.
    `reference` is the reference policy.
    """

    critic: Learner | None
    return_scale: ReturnScale | None
    past: tuple[Any, Array] | None
    reference: Agent | None = None


class Collected(NamedTuple):
    """One rollout: where it ends, its raw steps, the reward scale after it, and its batch.

    `critic_carry` [1, B, ...] is that of a critic with memory, before the first row.
    """

    position: Position | None
    trajectory: Trajectory
    scale: ReturnScale | None
    batch: Batch
    critic_carry: Carry


def _read_bonus(name: str, value: Any) -> Any:
    if callable(value):
        raise InputError(
            f"{name} is a number. For a schedule, give final_entropy_bonus too: the bonus then moves from "
            "one to the other in a straight line, over the run's budget."
        )
    return None if name != "entropy_bonus" and checks.is_none(value) else checks.number(name, value, 0)


class PolicyGradient(ActorCritic):
    """A way to collect, an estimator, a critic and an update rule."""

    lag: int = whole(0, low=0)
    normalize_rewards: bool = switch(False)
    group_size: int | None = setting(None, checks.optional_count)
    objective: Objective | None = setting(None, lambda _, value: read_objective(value), static=False)
    reference: Reference | None = setting(None, read_reference, static=False)

    estimator: Any = setting(None, lambda _, value: as_estimator(value), static=False)
    discount_steps: bool = switch(False)
    update: Update = struct.field(default_factory=Update)
    entropy_bonus: Any = setting(0.0, _read_bonus, static=False)
    final_entropy_bonus: Any = setting(None, _read_bonus, static=False)
    value_coefficient: Any = real(1.0)

    @property
    def collector(self) -> Collector:
        return in_groups(super().collector, self.group_size)

    @property
    def columns_at_once(self) -> int:
        """How many columns the estimator sees in one call: for a loss, those of a minibatch."""
        return self.num_envs // (self.update.parts if is_loss(self.estimator) else 1)

    def init(self, key: Array, env: Env) -> State:
        policy, obs = self._first_policy(key, env), env.blank_obs()
        key, _, critic_key = jax.random.split(key, 3)
        critic, learner = self.critic_in_use(env, policy.params), None
        if critic is not None and not critic.is_shared:
            drawn = critic.network.init(critic_key, obs)
            learner = first_learner(self._critic_optimizer(), parameters_only(critic.network, drawn), drawn)
        scale = ReturnScale(no_moments(jnp.float32(0)), jnp.zeros(self.num_envs, jnp.float32))
        ring = jax.tree.map(lambda x: jnp.broadcast_to(x, (self.lag, *x.shape)), policy.params)
        memory = Memory(
            learner, scale if self.normalize_rewards else None, (ring, jnp.int32(0)) if self.lag else None
        )
        state = self._first_state(key, env, *policy, memory)
        if self._uses_reference(env, policy.params, critic and critic.at(state)):
            state = state.replace(
                memory=memory._replace(
                    reference=reference_for(state.agent, self.policy_network(env), self.reference)
                )
            )
        return state.replace(position=state.position and self._with_carries(state, env, critic))

    def first_agent(self, key: Array, env: Env) -> Agent:
        return self._first_agent(env, self._first_policy(key, env).params)

    @for_any_caller
    def step(self, state: State, env: Env, progress: Array | float = 0.0) -> tuple[State, Metrics]:
        key, collect_key, update_key = jax.random.split(state.key, 3)
        params, memory = state.agent.params, state.memory
        critic, trained = self.critic_in_use(env, params), {"policy": self._coordinates(env, params)}
        point = trained["policy"].point
        learners = {"policy": Learner(point, state.opt_state)}
        if memory.critic is not None:
            assert critic is not None
            trained["critic"] = parameters_only(critic.network, memory.critic.params)
            learners["critic"] = Learner(trained["critic"].point, memory.critic.opt_state)
        # The batch and the loss then hold the same forward pass, which the compiler shares.
        state = state.replace(agent=state.agent._replace(params=trained["policy"].variables(point)))
        collected = self.collect(state, env, collect_key, critic)

        problem = self._problem(env, collected, critic, trained, progress)
        learners, update_metrics = self.update.apply(problem, learners, update_key)
        learners = {k: Learner(trained[k].variables(moved), opt) for k, (moved, opt) in learners.items()}

        past = memory.past and (put(memory.past[0], params, memory.past[1]), (memory.past[1] + 1) % self.lag)
        (params, opt_state), (position, trajectory, scale, batch, _) = learners["policy"], collected
        memory = Memory(learners.get("critic"), scale, past, memory.reference)
        state, metrics = advanced(
            state, trajectory.steps, params, key=key, opt_state=opt_state, position=position, memory=memory
        )
        metrics |= policy_metrics(
            batch, functools.partial(self.policy_function(env), params), trajectory.pack
        )
        return state, metrics | critic_metrics(batch, problem.samples.target) | update_metrics

    def collect(self, state: State, env: Env, key: Array, critic: CriticInUse | None) -> Collected:
        """One rollout from where the run stands."""
        rollout_key, batch_key = jax.random.split(key)
        (params, moments), memory = state.agent, state.memory
        act = self.actor(Agent(take(*memory.past) if memory.past else params, moments), env)
        if critic and critic.is_shared and not self.lag:
            act = functools.partial(of_agent(self.policy_and_value(env)), state.agent)
        position, raw = self.collector.draw(act, env, state.position, rollout_key)
        others = state.position and state.position.other_carries
        before, after = jax.tree.map(lambda x: x[None], others or {}), {}
        critic_carry = raw.carry if critic and critic.is_shared else before.get("critic")

        scale, reward = memory.return_scale, raw.steps.reward
        if scale is not None:
            scale, reward = scaled_rewards(scale, raw.steps, self.gamma)
        scaled = raw.replace(steps=raw.steps._replace(reward=reward))
        batch, after["critic"] = batch_and_carry(
            scaled.map_obs(functools.partial(normalized_obs, moments)),
            functools.partial(self.policy_function(env), params),
            critic and critic.at(state),
            on_policy=not self.lag,
            critic_carry=critic_carry,
            key=batch_key,
            gamma=self.gamma,
            discount_steps=self.discount_steps,
            bootstrap=self.time_limit == "bootstrap",
            group_size=self.group_size,
        )
        if memory.reference is not None:
            reference = self.actor(memory.reference, env)
            after["reference"], anchor = at_steps(reference, raw.steps, before.get("reference"), raw.pack)
            batch = with_reference(batch, anchor)
        else:
            # Nothing depends on it, but a loss may still name it in a term whose gradient does not.
            batch = with_reference(batch, batch.distribution)
        if position is not None and others:
            last = {name: jax.tree.map(lambda x: x[-1], after[name]) for name in others}
            position = position._replace(other_carries=last)
        return Collected(position, raw, scale, batch, critic_carry)

    def critic_in_use(self, env: Env, params: Params) -> CriticInUse | None:
        """None where there is no critic to train. `params` are the policy's."""
        kind = None if self.critic is None else self.critic.network
        if kind == "auto":
            bootstraps = self.collector.resets or self.time_limit == "bootstrap"
            read = fields_needed(self.estimator, *self._as_trained(env, params), env, self.collector)
            kind = critic_slot.needed_critic(read, bootstraps)
        return self._critic_of_kind(kind, env, params)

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
        return super(PolicyGradient, base).with_settings(changes)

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
        super()._check()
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
        self.update.require_fit(self.name, self.estimator)
        if together := self._columns_together():
            size, what = self.num_envs // together, "the number of groups" if self.group_size else "num_envs"
        else:
            size, what = self.num_envs * self.num_steps, "num_envs * num_steps"
        if size % self.update.parts:
            why = " With memory, a minibatch is made of whole columns." * self.has_memory
            raise InputError(f"minibatches={self.update.parts} does not divide {what} = {size}.{why}")

    def _check_sharing(self) -> None:
        super()._check_sharing()
        if not self.update.can_share:
            raise InputError(
                f"{self.name} cannot share a torso between policy and critic: fitting the critic would move "
                "the policy out of its trust region. Give it a critic of its own, or use pg.ppo."
            )

    def _first_policy(self, key: Array, env: Env) -> Learner:
        drawn = self.policy_network(env).init(jax.random.split(key, 3)[1], env.blank_obs())
        return first_learner(self._optimizer(), self._coordinates(env, drawn), drawn)

    def _with_carries(self, state: State, env: Env, critic: CriticInUse | None) -> Position:
        """The first position, with a carry for each network that has memory."""
        position, others = state.position, {}
        assert position is not None
        carry = initial_carries(self.actor(state.agent, env), position.obs)
        if critic is not None and not critic.is_shared and has_memory(critic.function):
            seen = normalized_obs(state.agent.obs_moments, position.obs)
            others["critic"] = initial_carries(critic.at(state), seen)
        if carry is not None and state.memory.reference is not None:
            others["reference"] = carry
        return position._replace(carry=carry, other_carries=others or None)

    def _problem(
        self,
        env: Env,
        collected: Collected,
        critic: CriticInUse | None,
        trained: dict[str, Coordinates],
        progress: Array | float,
    ) -> Problem:
        batch, point, pack = collected.batch, trained["policy"].point, not self.collector.resets
        policy = trained["policy"].of_point(self.policy_function(env))
        networks = {"policy": adapted(policy, after=lambda distribution, _: (distribution, None))}
        optimizers = {"policy": self._optimizer(progress)}
        if critic is not None and critic.is_shared:
            networks["policy"] = trained["policy"].of_point(self.policy_and_value(env))
        elif critic is not None:
            networks["critic"] = trained["critic"].of_point(critic.function)
            optimizers["critic"] = self._critic_optimizer(progress)
        gives_gradient = returns_gradient(self.estimator)
        credit = Credit() if gives_gradient else credit_of(self.estimator, batch)
        target = None if critic is None else credit.value_target
        if critic is not None and target is None:
            target = critic_slot.checked_target(self.critic, penalized(batch, self.objective))

        def credit_at(point: Params, columns: Array, key: Array) -> Credit:
            part = take_columns(batch, columns).replace(key=key)
            _, moved = at_steps(functools.partial(policy, point), part, part.carry, pack)
            return credit_of(self.estimator, with_policy(part, moved))

        bonus, carries = self.entropy_bonus, {"policy": batch.carry, "critic": collected.critic_carry}
        if self.final_entropy_bonus is not None:
            bonus = bonus + progress * (self.final_entropy_bonus - bonus)
        valid = batch.valid if pack else None
        return Problem(
            samples=Samples(batch.obs, batch.action, batch.log_prob, batch.step_weight, credit, target),
            valid=valid,
            divisor=self.collector.loss_divisor,
            networks=networks,
            entropy_bonus=bonus,
            critic_loss=critic and functools.partial(critic_slot.checked_loss, self.critic),
            value_coefficient=self.value_coefficient,
            optimizers=optimizers,
            estimate=batch_gradient(self.estimator, batch, policy, point) if gives_gradient else None,
            together=self._columns_together(),
            credit_at=credit_at if is_loss(self.estimator) else None,
            history=History(batch.time, carries, valid) if any(map(has_memory, networks.values())) else None,
        )

    def _columns_together(self) -> int | None:
        """Episodes, groups, and the columns that a loss or a memory reads stay whole in a minibatch."""
        is_whole = is_loss(self.estimator) or self.has_memory or not self.collector.resets
        return (self.group_size or 1) if is_whole else None

    def _as_trained(self, env: Env, params: Params) -> tuple[Policy, Params]:
        """The policy and its point, which can be differentiated even where variables hold integers."""
        coordinates = self._coordinates(env, params)
        return coordinates.of_point(self.policy_function(env)), coordinates.point

    def _uses_reference(self, env: Env, params: Params, critic: CriticFunction | None) -> bool:
        if self.objective is not None or self.reference is not None:
            return True
        target = None if critic is None or is_built_in(self.critic.target) else self.critic.target
        read = fields_needed(
            self.estimator, *self._as_trained(env, params), env, self.collector, critic, target
        )
        return bool(read & REFERENCE_FIELDS)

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
