"""`sample_batch`: one batch to look at, or to try an estimator on."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from pg_jax._util import checks
from pg_jax._util.precision import float32
from pg_jax._xla.compiling import jit
from pg_jax.batch import Batch
from pg_jax.collect import rollout
from pg_jax.collect.assembly import TIME_LIMITS, to_batch
from pg_jax.envs import Env, make_env
from pg_jax.policy import as_function
from pg_jax.types import Policy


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
