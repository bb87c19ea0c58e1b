"""A `World` that can only be rolled out: any gymnax environment, or an `LQG` with its closed forms."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax._util.checks import InputError
from pg_jax._util.precision import float32, float64, widen
from pg_jax._util.trees import flatten
from pg_jax._xla.compiling import jit
from pg_jax._xla.tracing import keyed_on, new_key
from pg_jax.batch import Batch, returns
from pg_jax.collect.assembly import to_batch, with_reference
from pg_jax.collect.rollout import Trajectory
from pg_jax.critics import named_outputs
from pg_jax.distributions import require_known_law
from pg_jax.envs import Env, make_env
from pg_jax.exact.models.lqg import LQG
from pg_jax.fingerprints import env_code
from pg_jax.networks import is_network
from pg_jax.networks.memory import adapted, first_step, has_memory, replay
from pg_jax.objectives.regularized import penalized
from pg_jax.types import Collector, EpisodeObjective, Objective, Observation, Params, Policy
from pg_jax.verification.problems.parameters import critic_function
from pg_jax.verification.problems.world import World, draw_in_turn, features

# A critic's output from one observation and the time.
TimedCritic = Callable[[Any, Array], Any]

_PILOT_SEED = 2**32 - 1


@dataclasses.dataclass(eq=False)
class SimulatedWorld(World):
    """No exact gradient, and so no exact critic: "fitted" is a small regression on episodes of its own."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.env = make_env(self.mdp)
        if isinstance(self.objective, EpisodeObjective):
            raise InputError(
                f"{self.objective.name} needs every episode's probability, and so a TabularMDP. {self.name} "
                "cannot be made into one."
            )
        if not (self.own_critic is None or is_network(self.own_critic) or callable(self.own_critic)):
            raise InputError(
                f"A table of values needs a TabularMDP, and {self.name} is not one. Give the critic as a "
                "function of one observation, or as a network."
            )
        self._env_code = env_code(self.env)

        def first_output(params: Params, obs: Observation) -> Any:
            return first_step(functools.partial(self.function, params), obs)[1]

        with float64(), keyed_on(self.code):
            require_known_law(jax.eval_shape(first_output, self.params, self.one_obs))
        # Its programs are this world's alone, but JAX would reuse what it has traced of a critic's helpers.
        self._critic_code = "" if self.own_critic is None else new_key()
        self._assembler = functools.cache(self._compiled_assembler)

    @property
    def critics(self) -> tuple[str, ...]:
        return "zero", "fitted"

    @property
    def rows(self) -> int:
        return self.collector.rows(self.env)

    @functools.cached_property
    def one_obs(self) -> Any:
        return blank_obs(self.env)

    @property
    def ratio_range(self) -> tuple[float, float]:
        batch = self._pilot
        ratios = np.exp(batch.log_prob - batch.behaviour_log_prob)[batch.valid]
        return float(ratios.min()), float(ratios.max())

    def targets(self, critic: str, time_limit: str) -> list[np.ndarray]:
        return []

    def reference_mean(self, critic: str, time_limit: str) -> np.ndarray | None:
        return None

    def magnitude(self, critic: str, time_limit: str) -> float:
        return self.scale * float(np.abs(self._pilot_steps[3]).max())

    @functools.cached_property
    def largest_score(self) -> float:
        return self._largest_score_at(self.function, self._pilot_steps[0])

    def draw(self, seed: int, columns: int) -> Trajectory:
        # JAX remembers a NumPy array's precision by identity, so it gets copies.
        params = jax.tree.map(np.array, self.acting_params)
        with float32(), keyed_on(self.code, self._env_code):
            return widen(_draw(self._drawing(columns), self.function, self.env, params, np.uint32(seed)))

    def batch(self, trajectory: Trajectory, critic: str, time_limit: str) -> Batch:
        assemble = self._assembler(critic, time_limit)
        with float64(), keyed_on(self.code, self._critic_code):
            return assemble(trajectory)

    def _named_critic(self, critic: str, time_limit: str) -> TimedCritic:
        shape = () if self.env.num_actions is None else (self.env.num_actions,)
        return self._fitted_critic if critic == "fitted" else lambda obs, time: jnp.zeros(shape)

    def _compiled_assembler(self, critic: str, time_limit: str) -> Callable[[Trajectory], Batch]:
        own = None if self.own_critic is None else critic_function(self.own_critic, self.one_obs)
        named = None if critic == "own" else self._named_critic(critic, time_limit)
        timed = _timed(self.function)

        def outputs(of_own: Any, step: tuple[Observation, Array]) -> Any:
            if named is None:
                return of_own
            others = {} if own is None else named_outputs(of_own)
            return {name: x for name, x in others.items() if name != "value"} | named_outputs(named(*step))

        predict: Any = functools.partial(adapted(_nothing, after=outputs), None)
        if own is not None and has_memory(own):
            predict = functools.partial(adapted(_timed(own.func), after=outputs), *own.args)  # type: ignore[attr-defined]
        elif own is not None:
            predict = functools.partial(adapted(_timed(lambda _, obs: own(obs)), after=outputs), None)

        @jit
        def assemble(trajectory: Trajectory) -> Batch:
            steps = trajectory.steps

            def policy_at(params: Params) -> Any:
                return replay(
                    functools.partial(self.function, params), steps.obs, steps.time, trajectory.carry
                )[1]

            # The acting policy is evaluated again in float64, so that on-policy ratios are exactly 1.
            batch = to_batch(
                _with_times(
                    trajectory.replace(steps=steps._replace(distribution=policy_at(self.acting_params)))
                ),
                functools.partial(timed, self.params),
                predict,
                on_policy=not self.off_policy,
                gamma=self.gamma,
                key=None,
                discount_steps=self.use.discount_steps,
                bootstrap=time_limit == "bootstrap",
                group_size=self.group_size,
            )
            return with_reference(batch.replace(obs=steps.obs), policy_at(self.reference))

        return assemble

    @functools.cached_property
    def _pilot(self) -> Batch:
        """Columns that no test uses."""
        least = self.resized(self.group_size or 2)
        trajectory = self.draw(_PILOT_SEED, least.batch_size * least.chunk(self.rows))
        return widen(self.batch(trajectory, "zero", "terminal"))

    @functools.cached_property
    def _pilot_steps(self) -> tuple[Observation, np.ndarray, np.ndarray, np.ndarray]:
        """The pilot's observations, times, actions and returns, each [steps, ...]."""
        batch = self._pilot
        if (
            self.objective
            and self.objective.needs_reference
            and not np.isfinite(batch.reference_log_prob).all()
        ):
            raise InputError(
                f"The reference gives an action no chance, so {self.objective.name} is infinite."
            )
        with float64():
            to_go = np.asarray(_returns(batch, self.objective))
        return jax.tree.map(lambda x: x[batch.valid], (batch.obs, batch.time, batch.action, to_go))

    @functools.cached_property
    def _fitted_critic(self) -> TimedCritic:
        obs, time, action, to_go = self._pilot_steps
        seen = np.column_stack([*(x.reshape(len(time), -1) for x in jax.tree.leaves(obs)), time])
        centre, spread = seen.mean(axis=0), 2 * seen.std(axis=0) + 1e-3

        def basis(xp: Any, raw: Any) -> Any:
            squashed = xp.tanh((raw - centre) / spread)
            return xp.concatenate([squashed, squashed**2], axis=-1)

        # One intercept for each discrete action makes it a Q critic.
        choices = self.env.num_actions
        intercepts = np.ones((len(time), 1)) if choices is None else np.eye(choices)[action]
        design = np.column_stack([basis(np, seen), intercepts])
        weights = np.linalg.solve(design.T @ design + np.eye(design.shape[1]), design.T @ to_go)
        slopes, levels = np.split(weights, [2 * len(centre)])
        return lambda obs, time: basis(jnp, jnp.append(features(obs), time)) @ slopes + levels


@dataclasses.dataclass(eq=False)
class QuadraticWorld(SimulatedWorld):
    """An `LQG` with an affine Gaussian policy. Its built-in critics are quadratic forms in (x, 1)."""

    mdp: LQG

    def __post_init__(self) -> None:
        super().__post_init__()
        self._exact = self.mdp.values(self.function, self.params, gamma=self.gamma)

    @property
    def critics(self) -> tuple[str, ...]:
        return "zero", "exact", "wrong"

    def targets(self, critic: str, time_limit: str) -> list[np.ndarray]:
        tail_critic = "exact" if self.use.in_recipe else critic
        gradient = None if self.collector.resets else self._gradient(tail_critic, time_limit)
        return [] if gradient is None else [gradient]

    def reference_mean(self, critic: str, time_limit: str) -> np.ndarray | None:
        return None if self.collector.resets or self.cuts_episodes else self._gradient(critic, time_limit)

    def _gradient(self, critic: str, time_limit: str) -> np.ndarray | None:
        if time_limit == "bootstrap" and critic == "own":
            return None
        tail = self._forms(critic, time_limit)[-1] if time_limit == "bootstrap" else None
        return flatten(self.mdp.gradient(self.function, self.params, gamma=self.gamma, tail=tail))

    def _forms(self, critic: str, time_limit: str) -> np.ndarray:
        # The exact tail is the value with a whole time limit still to go: an endless one may be infinite.
        tail = self._exact.state_forms[0] if time_limit == "bootstrap" else None
        forms = self.mdp.values(self.function, self.params, gamma=self.gamma, tail=tail).state_forms
        if critic == "wrong":
            return forms * np.random.default_rng(0).uniform(0.2, 0.7, forms.shape[1:])
        return forms * (critic == "exact")

    def _named_critic(self, critic: str, time_limit: str) -> TimedCritic:
        return self._exact.replace(state_forms=self._forms(critic, time_limit)).value


def blank_obs(env: Env) -> Any:
    """Zeros shaped like one observation, on the host."""
    with float32():
        return jax.tree.map(np.asarray, env.blank_obs())


def _timed(function: Any) -> Any:
    """A policy or critic for (observation, time) pairs."""
    return adapted(function, before=lambda params, step: (params, step[0]))


def _nothing(params: None, step: Any) -> None:
    return None


def _with_times(trajectory: Trajectory) -> Trajectory:
    """With (observation, time) in place of each observation, for critics that know the time."""
    steps, last_obs = trajectory.steps, trajectory.last_obs
    windows = jnp.arange(len(steps.time)) // trajectory.gap
    count = len(jax.tree.leaves(last_obs)[0])
    last_time = jnp.zeros((count, steps.time.shape[1]), steps.time.dtype)
    last_time = last_time.at[-1].set(steps.time[-1] + 1).at[windows].max(steps.truncated * (steps.time + 1))
    return trajectory.replace(
        steps=steps._replace(obs=(steps.obs, steps.time)), last_obs=(last_obs, last_time)
    )


@functools.partial(jit, static_argnums=(0, 1))
def _draw(
    collectors: tuple[Collector, ...], policy: Policy, env: Env, params: Params, seed: Array
) -> Trajectory:
    return draw_in_turn(collectors, functools.partial(policy, params), env, seed)


@jit
def _returns(batch: Batch, objective: Objective | None) -> Array:
    return returns(penalized(batch, objective))
