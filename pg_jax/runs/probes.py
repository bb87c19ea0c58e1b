"""Probes: several estimators measured along training, on the batches that the run would train on next."""

import dataclasses
import functools
import inspect
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax._util.configured import Configured
from pg_jax._util.precision import float64, widen
from pg_jax._util.trees import take
from pg_jax._xla.compiling import jit
from pg_jax._xla.tracing import current_key
from pg_jax.algorithms.base import Agent, Algorithm, State
from pg_jax.algorithms.normalizers import ReturnScale, normalized_obs, reward_spread
from pg_jax.algorithms.policy_gradient import PolicyGradient
from pg_jax.batch import Batch
from pg_jax.critics import prediction
from pg_jax.distributions import Categorical, Distribution
from pg_jax.envs import Env
from pg_jax.estimators import labelled
from pg_jax.estimators.application import require_fit
from pg_jax.estimators.declaration import several
from pg_jax.exact.differentiable import Objective
from pg_jax.exact.models.mdp import TabularMDP
from pg_jax.exact.policies import StatePolicy
from pg_jax.exact.tabulation.tabulate import tabulate
from pg_jax.fingerprints import is_built_in
from pg_jax.storage.identity import describe, digest
from pg_jax.storage.parts import batch_of, estimator_code
from pg_jax.surrogate import batch_gradient, fields_read
from pg_jax.types import Policy

# Numbers that the exact gradients of the runs of one call may hold at once.
_EXACT_ENTRIES = 2**24


class Measurement(NamedTuple):
    """Of one run: the `mean` [K, P] and `variance` [K] of the estimates, and all that its target needs."""

    mean: Any
    variance: Any
    agent: Agent
    critic_params: Any
    spread: Any
    gamma: Any


class Probe:
    """What `train(probes=...)` and `sweep(probes=...)` measure at each logging point, beside the run.

    The estimators see the batches that the run would collect next if it stopped learning: its segments or
    episodes, from where its environments stand, with its critic, `lag` and scaling. Estimates are given in
    the units of the environment's rewards. Results, with K estimators along the dimension `probe`:

    - `probe_variance` [K]: the trace of the covariance of one batch's estimate.
    - `probe_snr` [K]: the squared norm of the estimate's mean, over that variance.

    Where `tabulate` can table the environment, there are also:

    - `exact_return` and `exact_objective`: the expected return, undiscounted and discounted.
    - `exact_gradient_norm`.
    - `probe_error` [K]: the mean squared distance of one batch's estimate from the exact gradient. For
      segments that is first multiplied by the mean number of episodes in a column.
    - `probe_cosine` [K]: between the mean of the estimates and the exact gradient.

    Args:
        estimators: Functions or names, or a dictionary of them by label. The function that the run trains
            with gets the run's settings, such as a grid's, unless it comes with settings of its own.
        episodes: How many columns to draw at each point. They are streamed, so memory does not grow.
        batch_size: Columns in one estimate. By default the run's `num_envs`.
    """

    def __init__(self, estimators: Any, *, episodes: int = 256, batch_size: int | None = None) -> None:
        if not isinstance(estimators, Mapping):
            estimators = several(estimators)
        self.estimators = labelled(estimators)
        self.labels = list(self.estimators)
        given = estimators.values() if isinstance(estimators, Mapping) else estimators
        is_set = [isinstance(each, Configured | functools.partial) for each in given]
        self._bare = [label for label, has_settings in zip(self.labels, is_set) if not has_settings]
        self.batch_size = None if batch_size is None else checks.count("batch_size", batch_size)
        self.episodes = checks.count("episodes", episodes, 2 * (self.batch_size or 1))
        self._objectives: dict[Any, Objective | None] = {}
        self._tabulating = threading.Lock()

    def __eq__(self, other: object) -> bool:
        """Equal probes share a compiled program, so one that is made anew for each call compiles nothing."""
        return isinstance(other, Probe) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[Any, ...]:
        return jax.tree.structure(list(self.estimators.values())), tuple(self.labels), digest(self.describe())

    def describe(self) -> Any:
        """What makes this probe the same as another, as JSON."""
        sizes = {"episodes": self.episodes, "batch_size": self.batch_size}
        return describe({"estimators": self.estimators, "bare": self._bare, **sizes})

    def prepare(self, algorithm: Algorithm, env: Env) -> None:
        """Refuses what cannot be probed. Tracing `measure` refuses the rest."""
        if not isinstance(algorithm, PolicyGradient):
            raise InputError(f"Probes measure policy gradients, and {algorithm.name} has none.")
        for estimator in self.estimators.values():
            require_fit(estimator, algorithm.collector)

    def code(self, algorithm: PolicyGradient, env: Env, state: State) -> str:
        """The estimators' fingerprints, from the shapes of a run."""
        own = [each for each in self._for_run(algorithm).values() if not is_built_in(each)]
        if not own:
            return ""
        batch = _batch.eval_shape(algorithm, env, state, self.batch_size)
        return "".join(estimator_code(algorithm.replace(estimator=each), env, state, batch) for each in own)

    def measure(self, algorithm: PolicyGradient, env: Env, state: State, key: Array) -> Measurement:
        """One run's moments, by Welford's update. It is pure, and is vmapped over a chunk's runs."""
        (params, _), memory, count = state.agent, state.memory, self._batches(algorithm)
        estimators, policy = self._for_run(algorithm), algorithm.policy_function(env)
        network = algorithm.critic_network(env, params)
        spread = jnp.float32(1) if memory.return_scale is None else reward_spread(memory.return_scale)
        if self.batch_size is not None:
            algorithm, state = _resized(algorithm, state, self.batch_size)

        def estimate(label: str, batch: Batch) -> Array:
            gradient = functools.partial(batch_gradient, estimators[label], policy=policy, params=params)
            if network is None and "value" in fields_read(gradient, batch):
                raise InputError(
                    f"The probe {label} reads the critic, but this {algorithm.name} trains none. Give it "
                    "critic='value'."
                )
            return spread * ravel_pytree(gradient(batch))[0]

        def add(index: Array, carry: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
            position, mean, squares = carry
            standing = state.replace(position=position)
            position, _, _, batch = algorithm.collect(standing, env, jax.random.fold_in(key, index), network)
            found = jnp.stack([estimate(label, batch) for label in estimators])
            new_mean = mean + (found - mean) / (index + 1)
            return position, new_mean, squares + jnp.sum((found - mean) * (found - new_mean), axis=1)

        zeros = jnp.zeros((len(estimators), ravel_pytree(params)[0].size)), jnp.zeros(len(estimators))
        _, mean, squares = jax.lax.fori_loop(0, count, add, (state.position, *zeros))
        critic_params = None if network is None else memory.critic.params
        gamma = jnp.asarray(algorithm.gamma)
        return Measurement(mean, squares / (count - 1), state.agent, critic_params, spread, gamma)

    def results(
        self, found: Measurement, setups: Sequence[tuple[PolicyGradient, Env]], setup_of: np.ndarray
    ) -> dict[str, np.ndarray]:
        """The results [N] or [N, K] of N runs' measurements. Run i belongs to `setups[setup_of[i]]`."""
        algorithm, env = setups[0]
        found, count = widen(found), self._batches(algorithm)
        mean, variance = found.mean, found.variance
        # The mean of n estimates has a variance of its own, which is no signal.
        signal = np.maximum(np.sum(mean**2, axis=2) - variance / count, 0)
        results = {"probe_variance": variance, "probe_snr": _ratio(signal, variance)}
        objectives = [self._objective(*setup) for setup in setups]
        if all(objective is None for objective in objectives):
            return results

        totals, gradient = np.full((len(mean), 3), np.nan), np.full_like(mean[:, 0], np.nan)
        for objective in {id(each): each for each in objectives if each is not None}.values():
            runs = np.flatnonzero(np.array([each is objective for each in objectives])[setup_of])
            of_runs = jax.tree.map(lambda x, runs=runs: x[runs], found._replace(mean=None, variance=None))
            with float64():
                totals[runs], gradient[runs] = _exact(algorithm, env, objective, of_runs)
        undiscounted, discounted, length = totals.T
        collector, norm = algorithm.collector, np.linalg.norm(gradient, axis=1)
        target = gradient * (collector.rows(env) / length[:, None] if collector.resets else 1)
        return results | {
            "exact_return": undiscounted,
            "exact_objective": discounted,
            "exact_gradient_norm": norm,
            "probe_error": np.sum((mean - target[:, None]) ** 2, axis=2) + variance * (1 - 1 / count),
            "probe_cosine": _ratio(
                np.vecdot(mean, gradient[:, None]), np.linalg.norm(mean, axis=2) * norm[:, None]
            ),
        }

    def _batches(self, algorithm: PolicyGradient) -> int:
        return max(2, -(-self.episodes // (self.batch_size or algorithm.num_envs)))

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

    def _objective(self, algorithm: PolicyGradient, env: Env) -> Objective | None:
        """The environment's tables, with no policy yet; None if it has none or its return may be infinite."""
        limit = env.horizon or (None if algorithm.collector.resets else algorithm.num_steps)
        values = (np.asarray(x).tobytes() for x in jax.tree.leaves(env))
        identity = (current_key(), env.env, env.layout, limit, *values)
        with self._tabulating:
            if identity not in self._objectives:
                try:
                    self._objectives[identity] = _tables_of(tabulate(env).replace(horizon=limit))
                except InputError:
                    self._objectives[identity] = None
            return self._objectives[identity]


def _resized(algorithm: PolicyGradient, state: State, size: int) -> tuple[PolicyGradient, State]:
    """The run with `size` environments, which stand where its own do."""
    columns, scale = jnp.arange(size) % algorithm.num_envs, state.memory.return_scale
    memory = state.memory._replace(return_scale=scale and ReturnScale(scale.moments, scale.running[columns]))
    return algorithm.replace(num_envs=size), state.replace(
        position=take(state.position, columns), memory=memory
    )


@functools.partial(jax.jit, static_argnums=3)
def _batch(algorithm: PolicyGradient, env: Env, state: State, size: int | None) -> Batch:
    """Jitted only so that its shapes are kept."""
    algorithm, state = (algorithm, state) if size is None else _resized(algorithm, state, size)
    return batch_of(algorithm, env, state)


def _uniform(logits: Array, obs: Any) -> Categorical:
    return Categorical(logits)


def _tables_of(mdp: TabularMDP) -> Objective:
    uniform = StatePolicy(mdp, _uniform, np.zeros(mdp.num_actions))
    objective = Objective.of(uniform, 1.0)
    if mdp.horizon is None:
        return objective
    # A time limit that no episode reaches would only cost time.
    longest = sum(1 for _ in uniform.chain(1.0).visits_by_time(1.0))
    return objective.replace(horizon=min(mdp.horizon, longest + 1))


@dataclasses.dataclass(frozen=True)
class _AgentPolicy:
    """A policy whose parameters are a whole `Agent`, so that new moments compile nothing."""

    policy: Policy

    def __call__(self, agent: Agent, obs: Any) -> Distribution:
        return self.policy(agent.params, normalized_obs(agent.obs_moments, obs))


@jit
def _exact(algorithm: PolicyGradient, env: Env, tables: Objective, runs: Measurement) -> tuple[Array, Array]:
    """For N runs: the return, the discounted return and the mean length [N, 3], and the gradient [N, P]."""
    policy = _AgentPolicy(algorithm.policy_function(env))
    tables = tables.replace(policy=policy)
    bootstraps = algorithm.time_limit == "bootstrap" and not env.traits.limit_is_end

    def of_run(run: Measurement) -> tuple[Array, Array]:
        agent, tail = run.agent, tables.tail
        if bootstraps and run.critic_params is not None:
            critic = functools.partial(algorithm.critic_network(env, agent.params).apply, run.critic_params)

            def value(obs: Any) -> Array:
                return prediction(critic(normalized_obs(agent.obs_moments, obs)), policy(agent, obs))["value"]

            tail = tables.live * jnp.nan_to_num(run.spread * jax.vmap(value)(tables.observation))
        discounted = tables.replace(gamma=run.gamma)
        gradient = jax.grad(lambda params: discounted.replace(tail=tail)(agent._replace(params=params)))
        # An episode that starts in a terminal state still takes a row.
        length = tables.replace(reward=jnp.ones_like(tables.reward))(agent) + tables.initial @ ~tables.live
        totals = jnp.stack([tables(agent), discounted(agent), length])
        return totals, ravel_pytree(gradient(agent.params))[0]

    at_once = _EXACT_ENTRIES // ((tables.horizon or 1) * tables.probability.size)
    return jax.lax.map(of_run, runs, batch_size=max(1, min(at_once, len(runs.gamma))))


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.full_like(above, np.nan), where=below > 0)
