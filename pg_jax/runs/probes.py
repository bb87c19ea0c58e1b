"""Probes: several estimators measured along training, at the same parameters on the same fresh episodes."""

import dataclasses
import functools
import inspect
import threading
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from pg_jax import exact
from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax._util.configured import Configured
from pg_jax._util.trees import flatten
from pg_jax._xla.compiling import jit
from pg_jax.algorithms.base import Agent, Algorithm, State
from pg_jax.algorithms.normalizers import normalized_obs, reward_spread
from pg_jax.algorithms.policy_gradient import PolicyGradient
from pg_jax.batch import Batch
from pg_jax.collect import rollout
from pg_jax.collect.assembly import to_batch
from pg_jax.critics import named_outputs, prediction
from pg_jax.distributions import Distribution
from pg_jax.envs import Env
from pg_jax.estimators import labelled
from pg_jax.estimators.declaration import several
from pg_jax.exact.models.mdp import TabularMDP
from pg_jax.exact.tabulation.tabulate import tabulate
from pg_jax.storage.identity import describe, digest
from pg_jax.surrogate import estimate, fields_read
from pg_jax.types import Policy


class Probe:
    """What `train(probes=...)` and `sweep(probes=...)` measure at each logging point, beside the run.

    The estimators see whole episodes, with the algorithm's `gamma`, `discount_steps`, `time_limit` and
    critic as it is then. Results, with K estimators along the dimension `probe`:

    - `probe_variance` [K]: the trace of the covariance of one batch's estimate.
    - `probe_snr` [K]: the squared norm of the estimate's mean, over that variance.

    Where `tabulate` can table the environment, there are also:

    - `exact_return` and `exact_objective`: the expected return, undiscounted and discounted.
    - `exact_gradient_norm`.
    - `probe_error` [K]: the mean squared distance of one batch's estimate from the exact gradient.
    - `probe_cosine` [K]: between the mean of the estimates and the exact gradient.

    Args:
        estimators: Functions or names, or a dictionary of them by label. The function that the run trains
            with gets the run's settings, such as a grid's, unless it comes with settings of its own.
        episodes: How many to draw at each point. They are streamed, so memory does not grow with them.
        batch_size: Episodes in one estimate.
    """

    def __init__(self, estimators: Any, *, episodes: int = 256, batch_size: int = 8) -> None:
        if not isinstance(estimators, Mapping):
            estimators = several(estimators)
        self.estimators = labelled(estimators)
        self.labels = list(self.estimators)
        given = estimators.values() if isinstance(estimators, Mapping) else estimators
        is_set = [isinstance(each, Configured | functools.partial) for each in given]
        self._bare = [label for label, has_settings in zip(self.labels, is_set) if not has_settings]
        self.batch_size = checks.count("batch_size", batch_size)
        self.batches = -(-checks.count("episodes", episodes, 2 * self.batch_size) // self.batch_size)
        self._tables: dict[Any, TabularMDP | None] = {}
        self._tabulating = threading.Lock()
        # A static argument of the programs, so that they are traced again once a helper has been edited.
        self._code = ""

    def describe(self) -> Any:
        """What makes this probe the same as another, as JSON."""
        return describe(
            {
                "estimators": self.estimators,
                "bare": self._bare,
                "batches": self.batches,
                "batch_size": self.batch_size,
            }
        )

    def prepare(self, algorithm: Algorithm, env: Env) -> None:
        """Refuses what cannot be probed, before anything compiles."""
        if not isinstance(algorithm, PolicyGradient):
            raise InputError(f"Probes measure policy gradients, and {algorithm.name} has none.")
        self._code = digest(self.describe())
        check = functools.partial(_check, size=self.batch_size, code=self._code)
        jax.eval_shape(check, algorithm, env, self._for_run(algorithm))

    def __call__(self, algorithm: PolicyGradient, env: Env, state: State, key: Array) -> dict[str, Any]:
        estimators = list(self._for_run(algorithm).values())
        moments = _moments(algorithm, env, state, key, estimators, self.batches, self.batch_size, self._code)
        mean, variance = (np.asarray(x, np.float64) for x in moments)
        # The mean of n estimates has a variance of its own, which is no signal.
        signal = np.maximum(np.sum(mean**2, axis=1) - variance / self.batches, 0)
        found = {"probe_variance": variance, "probe_snr": _ratio(signal, variance)}
        mdp = self._table(algorithm, env)
        if mdp is None:
            return found
        returns, gradient = _exact(algorithm, env, state, mdp)
        norm = np.linalg.norm(gradient)
        return found | {
            "exact_return": returns[0],
            "exact_objective": returns[1],
            "exact_gradient_norm": norm,
            "probe_error": np.sum((mean - gradient) ** 2, axis=1) + variance * (1 - 1 / self.batches),
            "probe_cosine": _ratio(mean @ gradient, np.linalg.norm(mean, axis=1) * norm),
        }

    def _for_run(self, algorithm: PolicyGradient) -> dict[str, Configured]:
        """The estimators, with the run's settings in the one that is its own and was given none."""
        own = algorithm.estimator
        trained = inspect.unwrap(own.function)
        return {
            label: each.replace(leaves=own.leaves, static=own.static)
            if label in self._bare and each.function in (own.function, trained)
            else each
            for label, each in self.estimators.items()
        }

    def _table(self, algorithm: PolicyGradient, env: Env) -> TabularMDP | None:
        limit = algorithm.episode_limit(env)
        identity = (env.env, env.layout, limit, *(np.asarray(x).tobytes() for x in jax.tree.leaves(env)))
        with self._tabulating:
            if identity not in self._tables:
                try:
                    self._tables[identity] = tabulate(env).replace(horizon=limit)
                except InputError:
                    self._tables[identity] = None
            return self._tables[identity]


def _critic(algorithm: PolicyGradient, env: Env, state: State) -> Any:
    """The critic for one normalised observation, in the units of the environment's own rewards."""
    network = algorithm.critic_network(env, state.agent.params)
    if network is None:
        return None
    spread = 1.0 if state.memory.return_scale is None else reward_spread(state.memory.return_scale)

    def critic(obs: Any) -> Mapping[str, Any]:
        outputs = named_outputs(network.apply(state.memory.critic.params, obs))
        return outputs | {name: spread * outputs[name] for name in ("value", "q_values") if name in outputs}

    return critic


def _fresh_batch(algorithm: PolicyGradient, env: Env, state: State, key: Array, size: int) -> Batch:
    rollout_key, batch_key = jax.random.split(key)
    raw = rollout.episodes(
        algorithm.actor(state.agent, env), env, rollout_key, size, algorithm.episode_limit(env)
    )
    return to_batch(
        raw.map_obs(functools.partial(normalized_obs, state.agent.obs_moments)),
        functools.partial(algorithm.policy_function(env), state.agent.params),
        _critic(algorithm, env, state),
        key=batch_key,
        **algorithm.batch_settings(),
    )


@functools.partial(jit, static_argnames=("size", "code"))
def _check(
    algorithm: PolicyGradient, env: Env, estimators: dict[str, Configured], size: int, code: str
) -> None:
    key = jax.random.key(0)
    state = algorithm.init(key, env)
    batch, policy = _fresh_batch(algorithm, env, state, key, size), algorithm.policy_function(env)
    for label, estimator in estimators.items():
        read = fields_read(
            functools.partial(estimate, estimator, policy=policy, params=state.agent.params), batch
        )
        if "value" in read and state.memory.critic is None:
            raise InputError(
                f"The probe {label} reads the critic, but this {algorithm.name} trains none. Give it "
                "critic='value'."
            )


@functools.partial(jit, static_argnames=("size", "code"))
def _moments(
    algorithm: PolicyGradient,
    env: Env,
    state: State,
    key: Array,
    estimators: list[Configured],
    count: int,
    size: int,
    code: str,
) -> tuple[Array, Array]:
    """The mean [K, P] and the trace variance [K] of `count` estimates, by Welford's update."""
    policy, params = algorithm.policy_function(env), state.agent.params

    def add(index: Array, moments: tuple[Array, Array]) -> tuple[Array, Array]:
        mean, squares = moments
        batch = _fresh_batch(algorithm, env, state, jax.random.fold_in(key, index), size)
        found = jnp.stack([ravel_pytree(estimate(each, batch, policy, params))[0] for each in estimators])
        new_mean = mean + (found - mean) / (index + 1)
        return new_mean, squares + jnp.sum((found - mean) * (found - new_mean), axis=1)

    zeros = jnp.zeros((len(estimators), ravel_pytree(params)[0].size)), jnp.zeros(len(estimators))
    mean, squares = jax.lax.fori_loop(0, count, add, zeros)
    return mean, squares / (count - 1)


@dataclasses.dataclass(frozen=True)
class _AgentPolicy:
    """A policy whose parameters are a whole `Agent`, so that new moments compile nothing."""

    policy: Policy

    def __call__(self, agent: Agent, obs: Any) -> Distribution:
        return self.policy(agent.params, normalized_obs(agent.obs_moments, obs))


@jit
def _values(algorithm: PolicyGradient, env: Env, state: State, obs: Any) -> Array:
    critic, act = _critic(algorithm, env, state), algorithm.actor(state.agent, env)
    moments = state.agent.obs_moments
    return jax.vmap(lambda obs: prediction(critic(normalized_obs(moments, obs)), act(obs))["value"])(obs)


def _exact(
    algorithm: PolicyGradient, env: Env, state: State, mdp: TabularMDP
) -> tuple[list[float], np.ndarray]:
    """The undiscounted and discounted return, and the flat gradient [P] of the algorithm's own target."""
    flat = flatten(state.agent.params)
    if not np.isfinite(flat).all():
        return [np.nan, np.nan], np.full_like(flat, np.nan)
    policy, gamma = _AgentPolicy(algorithm.policy_function(env)), float(algorithm.gamma)
    tail = None
    if (
        algorithm.time_limit == "bootstrap"
        and state.memory.critic is not None
        and not env.traits.limit_is_end
    ):
        tail = np.nan_to_num(_values(algorithm, env, state, mdp.observation))
    gradient = exact.gradient(mdp, policy, state.agent, gamma=gamma, tail=tail).params
    returns = [exact.objective(mdp, policy, state.agent, gamma=discount) for discount in (1.0, gamma)]
    return returns, flatten(gradient)


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.full_like(above, np.nan), where=below > 0)
