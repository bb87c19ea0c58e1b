"""Probes: several estimators measured along training, on the batches that the run would train on next."""

import functools
import inspect
import threading
from collections.abc import Mapping, Sequence
from typing import Any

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
from pg_jax._xla.tracing import current_key, keyed_on
from pg_jax.algorithms.base import Algorithm, State
from pg_jax.algorithms.needs import REFERENCE_FIELDS
from pg_jax.algorithms.normalizers import ReturnScale, reward_spread
from pg_jax.algorithms.policy_gradient import PolicyGradient
from pg_jax.algorithms.reference import read_reference, reference_for
from pg_jax.batch import Batch
from pg_jax.collect.collectors import collector_for
from pg_jax.envs import Env
from pg_jax.estimators import labelled
from pg_jax.estimators.application import require_fit, require_traceable
from pg_jax.estimators.declaration import several
from pg_jax.exact.differentiable import Differentiable
from pg_jax.exact.tabulation.tabulate import tabulate
from pg_jax.fingerprints import code_of, is_built_in
from pg_jax.networks.memory import has_memory
from pg_jax.objectives.reading import read_objective, require_batches_for
from pg_jax.runs.exact_probes import Measurement, as_seen_by, exact_results, tables_of
from pg_jax.storage.identity import describe, digest
from pg_jax.storage.parts import batch_of, estimator_code
from pg_jax.surrogate import batch_gradient, fields_read
from pg_jax.types import EpisodeObjective, Objective, StepObjective


class Probe:
    """What `train(probes=...)` and `sweep(probes=...)` measure at each logging point, beside the run.

    The estimators see the batches that the run would collect next if it stopped learning: its segments or
    episodes, from where its environments stand, with its critic, `lag` and scaling. Estimates are given in
    the units of the environment's rewards. Results, with K estimators along the dimension `probe`:

    - `probe_variance` [K]: the trace of the covariance of one batch's estimate.
    - `probe_snr` [K]: the squared norm of the estimate's mean, over that variance.

    Where `tabulate` can table the environment, and a network with memory meets few histories, there are also:

    - `exact_return`: the expected undiscounted return.
    - `exact_objective`: the value of the objective, which by default is the discounted return.
    - `exact_gradient_norm`.
    - `probe_error` [K]: the mean squared distance of one batch's estimate from the exact gradient. For
      segments that is first multiplied by the mean number of episodes in a column.
    - `probe_cosine` [K]: between the mean of the estimates and the exact gradient.

    Args:
        estimators: Functions or names, or a dictionary of them by label. The function that the run trains
            with gets the run's settings, such as a grid's, unless it comes with settings of its own.
        episodes: How many columns to draw at each point. They are streamed, so memory does not grow.
        batch_size: Columns in one estimate. By default the run's `num_envs`.
        objective: One of `pg.objectives`, whose gradient is the exact one. By default the run's.
        reference: The reference policy's parameters. By default the run's, which is its initial policy.
    """

    def __init__(
        self,
        estimators: Any,
        *,
        episodes: int = 256,
        batch_size: int | None = None,
        objective: Any = None,
        reference: Any = None,
    ) -> None:
        if not isinstance(estimators, Mapping):
            estimators = several(estimators)
        self.estimators = labelled(estimators)
        self.labels = list(self.estimators)
        for estimator in self.estimators.values():
            require_traceable(estimator)
        self.objective, self.reference = read_objective(objective), read_reference("reference", reference)
        self._has_objective = objective is not None
        given = estimators.values() if isinstance(estimators, Mapping) else estimators
        is_set = [isinstance(each, Configured | functools.partial) for each in given]
        self._bare = [label for label, has_settings in zip(self.labels, is_set) if not has_settings]
        self.batch_size = None if batch_size is None else checks.count("batch_size", batch_size)
        self.episodes = checks.count("episodes", episodes, 2 * (self.batch_size or 1))
        self._tables: dict[Any, Differentiable | None] = {}
        self._tabulating = threading.Lock()

    def __eq__(self, other: object) -> bool:
        """Equal probes share a compiled program, so one that is made anew for each call compiles nothing."""
        return isinstance(other, Probe) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[Any, ...]:
        parts = [*self.estimators.values(), self.objective]
        return jax.tree.structure(parts), tuple(self.labels), digest(self.describe())

    def describe(self) -> Any:
        """What makes this probe the same as another, as JSON."""
        sizes = {"episodes": self.episodes, "batch_size": self.batch_size}
        aims: dict[str, Any] = {"objective": self.objective or "return"} if self._has_objective else {}
        aims |= {} if self.reference is None else {"reference": self.reference}
        return describe({"estimators": self.estimators, "bare": self._bare, **sizes, **aims})

    def prepare(self, algorithm: Algorithm, env: Env) -> None:
        """Refuses what cannot be probed. Tracing `measure` refuses the rest."""
        if not isinstance(algorithm, PolicyGradient):
            raise InputError(f"Probes measure policy gradients, and {algorithm.name} has none.")
        collector = algorithm.replace(num_envs=self.batch_size or algorithm.num_envs).collector
        for estimator in self.estimators.values():
            require_fit(estimator, collector)
        objective = self._objective(algorithm)
        if algorithm.normalize_rewards and isinstance(objective, StepObjective):
            raise InputError("A probe's penalty is in the units of the rewards. Set normalize_rewards=False.")
        if isinstance(objective, EpisodeObjective):
            # Its exact value is of interest even along a run whose groups are too small to estimate it.
            require_batches_for(objective, collector_for(0, collector.resets or None), algorithm.time_limit)
            self._tables_for(algorithm, env)

    def code(self, algorithm: PolicyGradient, env: Env, state: State) -> str:
        """The estimators' fingerprints, from the shapes of a run."""
        own = [each for each in self._for_run(algorithm).values() if not is_built_in(each)]
        if not own:
            return ""
        state = state.replace(memory=state.memory._replace(reference=state.agent))
        batch = _batch.eval_shape(algorithm, env, state, self.batch_size)
        return "".join(estimator_code(algorithm.replace(estimator=each), env, state, batch) for each in own)

    def with_reference(self, algorithm: PolicyGradient, env: Env, state: State, run_key: Array) -> State:
        """`state` with the probe's reference policy. A run that keeps none has it made again from its key."""
        given = algorithm.reference if self.reference is None else self.reference
        reference = reference_for(algorithm.first_agent(run_key, env), algorithm.policy_network(env), given)
        return state.replace(memory=state.memory._replace(reference=reference))

    def measure(self, algorithm: PolicyGradient, env: Env, state: State, key: Array) -> Measurement:
        """One run's moments, by Welford's update. It is pure, and is vmapped over a chunk's runs."""
        (params, _), memory, count = state.agent, state.memory, self._batches(algorithm)
        estimators, policy = self._for_run(algorithm), algorithm.policy_function(env)
        critic = algorithm.critic_in_use(env, params)
        spread = jnp.float32(1) if memory.return_scale is None else reward_spread(memory.return_scale)
        carries = (state.position and state.position.other_carries) or {}
        is_followed = "reference" in carries and self.reference is None
        is_lost = has_memory(policy) and algorithm.collector.resets and not is_followed
        if self.batch_size is not None:
            algorithm, state = _resized(algorithm, state, self.batch_size)

        def estimate(label: str, batch: Batch) -> Array:
            gradient = functools.partial(batch_gradient, estimators[label], policy=policy, params=params)
            if is_lost and fields_read(gradient, batch) & REFERENCE_FIELDS:
                raise InputError(
                    f"The probe {label} reads the reference policy, which has memory and so must follow the "
                    f"run's episodes from their start. Give reference= or objective= to {algorithm.name} "
                    "itself, and not to the probe."
                )
            if critic is None and "value" in fields_read(gradient, batch):
                raise InputError(
                    f"The probe {label} reads the critic, but this {algorithm.name} trains none. Give it "
                    "critic='value'."
                )
            return spread * ravel_pytree(gradient(batch))[0]

        def add(index: Array, carry: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
            position, mean, squares = carry
            standing = state.replace(position=position)
            position, _, _, batch, _ = algorithm.collect(
                standing, env, jax.random.fold_in(key, index), critic
            )
            found = jnp.stack([estimate(label, batch) for label in estimators])
            new_mean = mean + (found - mean) / (index + 1)
            return position, new_mean, squares + jnp.sum((found - mean) * (found - new_mean), axis=1)

        zeros = jnp.zeros((len(estimators), ravel_pytree(params)[0].size)), jnp.zeros(len(estimators))
        _, mean, squares = jax.lax.fori_loop(0, count, add, (state.position, *zeros))
        critic_params = critic and critic.params(state)
        gamma = jnp.asarray(algorithm.gamma)
        objective = jax.tree.map(jnp.asarray, self._objective(algorithm))
        aims = None if objective is None else memory.reference, objective
        return Measurement(mean, squares / (count - 1), state.agent, critic_params, spread, gamma, *aims)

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
        tables = [self._tables_for(*setup) for setup in setups]
        if all(table is None for table in tables):
            return results

        totals, gradient = np.full((len(mean), 3), np.nan), np.full_like(mean[:, 0], np.nan)
        code = current_key() + self.objective_code(algorithm, env)
        for table in {id(each): each for each in tables if each is not None}.values():
            runs = np.flatnonzero(np.array([each is table for each in tables])[setup_of])
            of_runs = jax.tree.map(lambda x, runs=runs: x[runs], found._replace(mean=None, variance=None))
            with float64(), keyed_on(code):
                totals[runs], gradient[runs] = exact_results(algorithm, env, table, of_runs)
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

        def is_trained(function: Any) -> bool:
            return inspect.unwrap(own.function, stop=lambda inner: inner is function) is function

        def as_trained(each: Configured) -> Configured:
            leaves = {name: own.settings[name] for name in each.leaves}
            return each.replace(
                leaves=leaves, static=tuple((name, own.settings[name]) for name, _ in each.static)
            )

        return {
            label: as_trained(each) if label in self._bare and is_trained(each.function) else each
            for label, each in self.estimators.items()
        }

    def _objective(self, algorithm: PolicyGradient) -> Objective | None:
        return self.objective if self._has_objective else algorithm.objective

    def objective_code(self, algorithm: PolicyGradient, env: Env) -> str:
        """The fingerprint of an objective of the user's."""
        tables = None if is_built_in(self._objective(algorithm)) else self._tables_for(algorithm, env)
        if tables is None or tables.of_episodes is None:
            return ""
        with float64():
            return code_of(tables.of_episodes, tables.reward, tables.reward)

    def _tables_for(self, algorithm: PolicyGradient, env: Env) -> Differentiable | None:
        """The environment's tables, with no policy yet; None if it has none or its return may be infinite."""
        limit = env.horizon or (None if algorithm.collector.resets else algorithm.num_steps)
        values = (np.asarray(x).tobytes() for x in jax.tree.leaves(env))
        objective = self._objective(algorithm)
        aim = (objective, float(algorithm.gamma)) if isinstance(objective, EpisodeObjective) else (None, 1.0)
        identity = (current_key(), env.env, env.layout, limit, algorithm.has_memory, *aim, *values)
        with self._tabulating:
            if identity not in self._tables:
                try:
                    mdp = as_seen_by(algorithm, tabulate(env).replace(horizon=limit))
                    tables = tables_of(mdp)
                except InputError:
                    tables = None
                self._tables[identity] = tables and tables.replace(gamma=aim[1]).aimed_at(aim[0], mdp, None)
            return self._tables[identity]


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


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.full_like(above, np.nan), where=below > 0)
