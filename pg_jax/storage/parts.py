"""An algorithm's parts that are the user's code, each with its fingerprint.

Tracing these takes a small share of the time that the whole update does, and says which one has changed.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pg_jax._xla.tracing import fingerprint, same_code
from pg_jax.algorithms.base import Agent, Algorithm, State
from pg_jax.algorithms.policy_gradient import PolicyGradient
from pg_jax.batch import Batch
from pg_jax.envs import Env
from pg_jax.fingerprints import env_code, is_built_in
from pg_jax.networks.memory import first_step, initial_carry
from pg_jax.networks.tracing import traced_step
from pg_jax.policy import with_value
from pg_jax.surrogate import batch_gradient, credit_of, returns_gradient

_FIELDS = {"policy": "policy", "estimator": "estimator", "optimizer": "optimiser", "schedule": "optimiser"}


def own_parts(algorithm: Algorithm) -> set[str]:
    """The names of the parts that are not built in. "algorithm" is a subclass, update rule or collector."""
    held = [
        (_FIELDS.get(f.name, "algorithm"), getattr(algorithm, f.name)) for f in dataclasses.fields(algorithm)
    ]
    if isinstance(algorithm, PolicyGradient) and (critic := algorithm.critic) is not None:
        held = [(name, part) for name, part in held if part is not critic]
        held += [("optimiser", critic.optimizer), ("critic", critic.replace(optimizer=None))]
    return {name for name, part in [*held, ("algorithm", type(algorithm))] if not is_built_in(part)}


@same_code()
def training_codes(
    algorithm: Algorithm, env: Env, state: State, batch: Callable[[], Batch]
) -> dict[str, str]:
    """Each part's fingerprint. Only shapes are read, and `batch()` gives those of an update's batch."""
    own, codes = own_parts(algorithm), {"environment": env_code(env)}
    # An algorithm of the user's may use its parts in any way, and so is traced whole.
    for name in sorted(own if is_built_in(type(algorithm)) else {"algorithm"}):
        extra = [batch()] if name in ("estimator", "critic") else [state] if name == "optimiser" else []
        codes[name] = fingerprint(_PARTS[name], algorithm, env, state, *extra).code
    return codes


def estimator_code(algorithm: PolicyGradient, env: Env, state: State, batch: Batch) -> str:
    """Of the algorithm's estimator on a batch of these shapes."""
    return fingerprint(_estimator, algorithm, env, state, batch).code


def acting_code(algorithm: Algorithm, env: Env, agent: Agent) -> str:
    """Of all that `algorithm.act` runs."""
    if _acts_as_built_in(algorithm):
        return env_code(env, Env.action_bounds) if env.actions.is_bounded else ""
    return fingerprint(_acting, algorithm, env, agent).code


@same_code()
def evaluation_code(algorithm: Algorithm, env: Env, agent: Agent, episodes: int, greedy: bool) -> str:
    """Of all that `algorithm.evaluate` runs."""
    if is_built_in(type(algorithm)):
        return env_code(env) + ("" if _acts_as_built_in(algorithm) else acting_code(algorithm, env, agent))
    return fingerprint(_evaluation, algorithm, env, agent, episodes=episodes, greedy=greedy).code


def batch_of(algorithm: PolicyGradient, env: Env, state: State) -> Batch:
    """A batch like those that `algorithm` trains on, to be traced for its shapes."""
    return algorithm.collect(state, env, state.key, algorithm.critic_in_use(env, state.agent.params)).batch


def _acts_as_built_in(algorithm: Algorithm) -> bool:
    return is_built_in((type(algorithm), algorithm.policy))


def _key() -> Array:
    return jax.random.key(0)


def _acting(algorithm: Algorithm, env: Env, agent: Agent) -> Any:
    obs, _ = env.env.reset(_key(), env.params)
    if is_built_in(type(algorithm)):
        return traced_step(algorithm.actor(agent, env), env.encode(obs)), env.bounds
    if (carry := initial_carry(algorithm.actor(agent, env), env.encode(obs))) is not None:
        return [algorithm.act_with_carry(agent, env, carry, obs, key) for key in (None, _key())]
    return algorithm.act(agent, env, obs), algorithm.act(agent, env, obs, _key())


def _evaluation(algorithm: Algorithm, env: Env, agent: Agent, episodes: int, greedy: bool) -> Any:
    return algorithm.evaluate(agent, env, _key(), episodes, greedy)


def _policy(algorithm: Algorithm, env: Env, state: State) -> Any:
    obs = env.blank_obs()
    traced = algorithm.policy.init(_key(), obs), traced_step(algorithm.actor(state.agent, env), obs)
    # A value beside the distribution is a part of the policy's code too.
    _, (_, value) = first_step(functools.partial(with_value(algorithm.policy), state.agent.params), obs)
    return traced if value is None else (traced, value)


def _estimator(algorithm: PolicyGradient, env: Env, state: State, batch: Batch) -> Any:
    if returns_gradient(algorithm.estimator):
        return batch_gradient(algorithm.estimator, batch, algorithm.policy_function(env), state.agent.params)
    return credit_of(algorithm.estimator, batch)


def _critic(algorithm: PolicyGradient, env: Env, state: State, batch: Batch) -> Any:
    critic, used = algorithm.critic, algorithm.critic_in_use(env, state.agent.params)
    if used is None:
        return None
    first = functools.partial(jax.tree.map, lambda x: x[0, 0])
    obs = first(batch.obs)
    carry, output = first_step(used.at(state), obs)
    drawn = None if used.is_shared else used.network.init(_key(), obs)
    traced = (drawn, output) if carry is None else (drawn, output, carry)
    if is_built_in((critic.target, critic.loss)):
        return traced
    target = getattr(_estimator(algorithm, env, state, batch), "value_target", None)
    action, target = first((batch.action, critic.target(batch) if target is None else target))
    return traced, critic.loss(output, action, target)


def _optimizer(algorithm: Any, env: Env, state: State, other: State) -> Any:
    """The parameters of `other` stand in for gradients."""
    critic = getattr(algorithm, "critic", None)
    if is_built_in((algorithm.optimizer, critic and critic.optimizer)):
        return algorithm.schedule(jnp.int32(state.steps[1]))
    learners: list[Any] = [(algorithm._optimizer(), state.agent.params, state.opt_state, other.agent.params)]
    if isinstance(algorithm, PolicyGradient) and state.memory.critic is not None:
        learners += [(algorithm._critic_optimizer(), *state.memory.critic, other.memory.critic.params)]
    results = []
    for optimizer, params, opt_state, gradient in learners:
        # Constants among a network's variables may be integers, and reach an optimiser as floats.
        params, gradient = jax.tree.map(_as_float, (params, gradient))
        rule = optimizer.transformation
        results += [rule.init(params), rule.update(gradient, opt_state, params)]
    return results


def _as_float(leaf: Array) -> Array:
    return leaf if jnp.issubdtype(leaf.dtype, jnp.inexact) else 1.0 * leaf


def _algorithm(algorithm: Algorithm, env: Env, state: State) -> Any:
    return algorithm.init(_key(), env), algorithm.step(state, env, jnp.float32(state.steps[1]))


_PARTS: dict[str, Callable[..., Any]] = {
    "policy": _policy,
    "estimator": _estimator,
    "critic": _critic,
    "optimiser": _optimizer,
    "algorithm": _algorithm,
}
