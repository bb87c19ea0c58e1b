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
from pg_jax._util.trees import flatten, over_steps
from pg_jax._xla.compiling import jit
from pg_jax.batch import returns
from pg_jax.collect import rollout
from pg_jax.collect.assembly import to_batch
from pg_jax.collect.rollout import Trajectory
from pg_jax.critics import prediction
from pg_jax.envs import Env, make_env
from pg_jax.exact.models.lqg import LQG
from pg_jax.types import Policy
from pg_jax.verification.methods.compiled import Episodes
from pg_jax.verification.problems.paths import into_batches
from pg_jax.verification.problems.problem import World, critic_function, features, is_network, largest_score

# A critic's output from one observation and the time.
TimedCritic = Callable[[Any, Array], Any]

_PILOT_SEED = 2**32 - 1


@dataclasses.dataclass(eq=False)
class SimulatedWorld(World):
    """No exact gradient, and so no exact critic: "fitted" is a small regression on episodes of its own."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.env = make_env(self.mdp)
        if not (self.own_critic is None or is_network(self.own_critic) or callable(self.own_critic)):
            raise InputError(
                f"A table of values needs a TabularMDP, and {self.name} is not one. Give the critic as a "
                "function of one observation, or as a network."
            )
        self._completer = functools.cache(self._compiled_completer)

    @property
    def critics(self) -> tuple[str, ...]:
        return "zero", "fitted"

    @property
    def rows(self) -> int:
        return rollout.episode_limit(self.env, None)

    @functools.cached_property
    def one_obs(self) -> Any:
        return blank_obs(self.env)

    def gradient(self, critic: str, time_limit: str) -> np.ndarray | None:
        return None

    def magnitude(self, critic: str, time_limit: str) -> float:
        return float(np.abs(self._pilot_steps[3]).max())

    @functools.cached_property
    def largest_score(self) -> float:
        return largest_score(self.function, self.params, self._pilot_steps[0])

    def draw(self, seed: int, num_batches: int, batch_size: int) -> tuple[Trajectory, int]:
        with float32():
            size = num_batches * batch_size
            return widen(
                _roll_out(
                    self.env, self.function, jax.tree.map(np.array, self.acting_params), np.uint32(seed), size
                )
            ), num_batches

    def episodes(self, drawn: tuple[Trajectory, int], critic: str, time_limit: str) -> Episodes:
        with float64():
            return widen(self._completer(critic, time_limit)(*drawn)).ending_at(time_limit)

    def _named_critic(self, critic: str, time_limit: str) -> TimedCritic:
        shape = () if self.env.num_actions is None else (self.env.num_actions,)
        return self._fitted_critic if critic == "fitted" else lambda obs, time: jnp.zeros(shape)

    def _compiled_completer(self, critic: str, time_limit: str) -> Callable[[Trajectory, int], Episodes]:
        own = None if self.own_critic is None else critic_function(self.own_critic, self.one_obs)
        named = None if critic == "own" else self._named_critic(critic, time_limit)
        act = functools.partial(self.function, self.params)

        def predict(step: tuple[Any, Array]) -> dict[str, Any]:
            obs, time = step
            outputs = {} if own is None else prediction(own(obs), act(obs))
            return outputs if named is None else outputs | prediction(named(obs, time), act(obs))

        def complete(trajectory: Trajectory, num_batches: int) -> Episodes:
            # The acting policy is evaluated again in float64, so that on-policy ratios are exactly 1.
            obs = trajectory.steps.obs
            acting = over_steps(functools.partial(self.function, self.acting_params), obs)
            steps = trajectory.steps._replace(distribution=acting)
            predicted = over_steps(predict, (obs, steps.time))
            at_last = over_steps(predict, (trajectory.last_obs, jnp.sum(steps.valid, axis=0)[None]))
            next_value = trajectory.following(predicted["value"], at_last["value"])
            episodes = Episodes(steps, over_steps(act, obs), predicted, next_value)
            return jax.tree.map(lambda x: into_batches(x, num_batches), episodes)

        return jit(complete, static_argnums=1)

    @functools.cached_property
    def _pilot_steps(self) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray]:
        """Observations, times, actions and returns, each [steps, ...], of episodes that no test uses."""
        trajectory, _ = self.draw(_PILOT_SEED, self.chunk(self.rows, 2), 2)
        steps = trajectory.steps
        with float64():
            to_go = np.asarray(_returns(trajectory, self.gamma))
        return jax.tree.map(lambda x: x[steps.valid], (steps.obs, steps.time, steps.action, to_go))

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

    def gradient(self, critic: str, time_limit: str) -> np.ndarray | None:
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


@functools.partial(jit, static_argnums=(1, 4))
def _roll_out(env: Env, policy: Policy, params: Any, seed: Array, size: int) -> Trajectory:
    return rollout.episodes(functools.partial(policy, params), env, jax.random.key(seed), size)


@jit
def _returns(trajectory: Trajectory, gamma: Array) -> Array:
    settings = {"gamma": gamma, "key": None, "discount_steps": True, "bootstrap": False}
    return returns(to_batch(trajectory, act=None, critic=None, **settings))  # type: ignore[arg-type]
