"""`sample_batch`: one batch to look at, or to try an estimator on."""

import functools
from typing import Any

import jax
from jax import Array

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax._util.precision import float32
from pg_jax._util.trees import require_like
from pg_jax._xla.compiling import default_device, jit
from pg_jax._xla.jaxprs import size_in_bytes
from pg_jax._xla.tracing import fingerprint, keyed_on, same_code
from pg_jax.batch import Batch
from pg_jax.collect.assembly import TIME_LIMITS, at_steps, to_batch, with_reference
from pg_jax.collect.collectors import collector_for
from pg_jax.envs import Env, make_env
from pg_jax.fingerprints import env_code, is_built_in
from pg_jax.limits import check_horizon, check_memory
from pg_jax.networks.tracing import network_code
from pg_jax.policy import as_function
from pg_jax.types import Collector, CriticFunction, Policy


@same_code()
def sample_batch(
    env: Any,
    policy: Any,
    params: Any,
    *,
    key: Array | None = None,
    seed: int | Array | None = None,
    num_envs: int = 8,
    num_steps: int | None = None,
    gamma: float | Array = 0.99,
    critic: CriticFunction | None = None,
    discount_steps: bool = True,
    time_limit: str = "terminal",
    group_size: int | None = None,
    reference: Any = None,
) -> Batch:
    """One `Batch` [T, num_envs] to look at or to try an estimator on. It runs under `jit` and `vmap`.

    It holds whole episodes, or with `num_steps` a segment of that many rows. `critic(obs)` gives V, Q or a
    dictionary for one observation; one with memory is `functools.partial(recurrent, its_params)`.
    Its randomness comes from `key`, or else from `seed`, by default 0.
    Each run of `group_size` episodes shares a start. `reference` is the reference policy's parameters, by
    default `params`.
    """
    rows = checks.optional_count("num_steps", num_steps)
    collector = collector_for(
        checks.count("num_envs", num_envs), rows, checks.optional_count("group_size", group_size)
    )
    if reference is not None:
        require_like("reference", reference, params)
    with float32():
        env, policy = make_env(env), as_function(policy)
        check_horizon(None if collector.resets else env.horizon)
        codes = [env_code(env)]
        if not is_built_in((policy, critic)):
            obs = fingerprint(Env.blank_obs, env).shapes
            codes += [network_code(policy, params, obs), network_code(critic, obs)]
        key = _read_key(key, seed)
        with keyed_on(*codes):
            return _sample(
                env,
                params,
                reference,
                key,
                gamma if isinstance(gamma, jax.core.Tracer) else checks.number("gamma", gamma, 0, 1),
                policy=policy,
                critic=critic,
                collector=collector,
                discount_steps=checks.flag("discount_steps", discount_steps),
                bootstrap=checks.choice("time_limit", time_limit, TIME_LIMITS) == "bootstrap",
            )


def _read_key(key: Any, seed: Any) -> Array:
    if key is None:
        is_traced = isinstance(seed, jax.core.Tracer)
        return jax.random.key(seed if is_traced else checks.count("seed", 0 if seed is None else seed, 0))
    if seed is not None:
        raise InputError("Give sample_batch a key or a seed, not both.")
    try:
        jax.eval_shape(jax.random.split, key)
    except (TypeError, ValueError) as error:
        raise InputError(f"key must be one key, such as jax.random.key(0), but is {key!r:.80}.") from error
    return key


@functools.partial(jit, static_argnames=("policy", "critic", "collector", "discount_steps", "bootstrap"))
def _sample(
    env: Env,
    params: Any,
    reference: Any,
    key: Array,
    gamma: Array,
    *,
    policy: Policy,
    critic: CriticFunction | None,
    collector: Collector,
    discount_steps: bool,
    bootstrap: bool,
) -> Batch:
    start_key, rollout_key, key = jax.random.split(key, 3)
    act = functools.partial(policy, params)
    _, trajectory = collector.draw(act, env, collector.start(env, start_key), rollout_key)
    batch = to_batch(
        trajectory,
        act,
        critic,
        gamma=gamma,
        key=key,
        discount_steps=discount_steps,
        bootstrap=bootstrap,
        group_size=collector.group_size,
    )
    anchor = batch.distribution
    if reference is not None:
        anchor = at_steps(functools.partial(policy, reference), batch, None, trajectory.pack)[1]
    batch = with_reference(batch, anchor)
    needed = sum(map(size_in_bytes, jax.tree.leaves(jax.eval_shape(lambda: batch))))
    check_memory("This batch", needed, default_device(), "Lower num_envs or num_steps.")
    return batch
