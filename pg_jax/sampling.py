"""From a rollout to a `Batch`. Time limits are dealt with here, once."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pg_jax import checks, rollout
from pg_jax.batch import Batch
from pg_jax.compiling import jit
from pg_jax.critics import prediction
from pg_jax.distributions import Distribution
from pg_jax.envs import Env, make_env
from pg_jax.networks import Policy, as_function
from pg_jax.packing import map_valid
from pg_jax.precision import float32
from pg_jax.rollout import Actor, Steps, Trajectory
from pg_jax.trees import over_steps, where

TIME_LIMITS = ("terminal", "bootstrap")


def assemble(
    steps: Steps,
    distribution: Distribution,
    predicted: dict[str, Any],
    next_value: Array,
    *,
    gamma: Array | float,
    key: Array,
    discount_steps: bool,
    time_limit: str,
) -> Batch:
    """The batch for `steps`, from the current policy and the critic's `prediction` at each, all [T, B, ...].

    `next_value` is the critic at the true next states. The batch takes the precision of `steps.reward`.
    """
    dtype = steps.reward.dtype
    gamma = jnp.asarray(gamma, dtype)
    predicted = where(steps.valid, predicted, jax.tree.map(jnp.zeros_like, predicted))
    ended = steps.terminated | steps.truncated if time_limit == "terminal" else steps.terminated
    batch = Batch(
        obs=steps.obs,
        action=steps.action,
        reward=steps.reward,
        terminated=steps.terminated,
        truncated=steps.truncated,
        valid=steps.valid,
        time=steps.time,
        log_prob=distribution.log_prob(steps.action),
        behaviour_log_prob=steps.distribution.log_prob(steps.action),
        value=predicted.pop("value").astype(dtype),
        next_value=jnp.where(steps.valid & ~ended, next_value, 0).astype(dtype),
        step_weight=gamma ** steps.time.astype(dtype) if discount_steps else jnp.ones_like(steps.reward),
        gamma=gamma,
        key=key,
        distribution=distribution,
        critic=predicted,
    )
    return jax.lax.stop_gradient(batch)


def to_batch(
    trajectory: Trajectory,
    act: Actor,
    critic: Callable[[Any], Any] | None,
    *,
    on_policy: bool = True,
    **settings: Any,
) -> Batch:
    """Runs the critic, and the policy `act` unless it is the one that acted, then calls `assemble`.

    Both take one observation. `settings` are the keywords of `assemble`.
    """
    steps = trajectory.steps

    def at_steps(function: Callable[[Any], Any], inputs: Any) -> Any:
        return map_valid(function, inputs, steps.valid) if trajectory.padded else over_steps(function, inputs)

    distribution = steps.distribution if on_policy else at_steps(act, steps.obs)
    if critic is None:
        zero = jnp.zeros_like(steps.reward)
        return assemble(steps, distribution, {"value": zero}, zero, **settings)
    predicted = at_steps(lambda step: prediction(critic(step[0]), step[1]), (steps.obs, distribution))
    at_last = over_steps(lambda obs: prediction(critic(obs), act(obs))["value"], trajectory.last_obs)
    return assemble(
        steps, distribution, predicted, trajectory.following(predicted["value"], at_last), **settings
    )


def sample_batch(
    env: Any,
    policy: Any,
    params: Any,
    *,
    seed: int = 0,
    num_envs: int = 8,
    num_steps: int | None = None,
    gamma: float = 0.99,
    critic: Callable[[Any], Any] | None = None,
    discount_steps: bool = True,
    time_limit: str = "terminal",
) -> Batch:
    """One `Batch` [T, num_envs] to look at or to try an estimator on.

    It holds whole episodes, or with `num_steps` a segment of that many rows. `critic(obs)` gives V, Q or a
    dictionary for one observation.
    """
    with float32():
        return _sample(
            make_env(env),
            params,
            checks.count("seed", seed, 0),
            checks.number("gamma", gamma, 0, 1),
            policy=as_function(policy),
            critic=critic,
            num_envs=checks.count("num_envs", num_envs),
            num_steps=None if num_steps is None else checks.count("num_steps", num_steps),
            discount_steps=checks.flag("discount_steps", discount_steps),
            time_limit=checks.choice("time_limit", time_limit, TIME_LIMITS),
        )


@functools.partial(
    jit, static_argnames=("policy", "critic", "num_envs", "num_steps", "discount_steps", "time_limit")
)
def _sample(
    env: Env,
    params: Any,
    seed: Array,
    gamma: Array,
    *,
    policy: Policy,
    critic: Callable[[Any], Any] | None,
    num_envs: int,
    num_steps: int | None,
    discount_steps: bool,
    time_limit: str,
) -> Batch:
    start_key, rollout_key, key = jax.random.split(jax.random.key(seed), 3)
    act = functools.partial(policy, params)
    if num_steps is None:
        trajectory = rollout.episodes(act, env, rollout_key, num_envs)
    else:
        _, trajectory = rollout.segments(
            act, env, rollout.start(env, start_key, num_envs), rollout_key, num_steps
        )
    return to_batch(
        trajectory, act, critic, gamma=gamma, key=key, discount_steps=discount_steps, time_limit=time_limit
    )
