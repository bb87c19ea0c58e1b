"""`World`: an environment, a policy and a collector, with all that does not depend on the estimator."""

import copy
import dataclasses
import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax._util.precision import float64, widen
from pg_jax._util.trees import flatten
from pg_jax._xla.compiling import jit
from pg_jax._xla.tracing import keyed_on
from pg_jax.batch import Batch
from pg_jax.collect.assembly import TIME_LIMITS
from pg_jax.collect.rollout import Trajectory
from pg_jax.distributions import Categorical
from pg_jax.envs import Env
from pg_jax.networks.memory import first_step, has_memory
from pg_jax.networks.tracing import network_code
from pg_jax.policy import as_function
from pg_jax.types import Actor, Collector, EpisodeObjective, Objective, Observation, Params, Policy
from pg_jax.verification.problems.parameters import perturbed

_CHUNK_ENTRIES = 2**22
_REFERENCE_SEED = 101


class Use(NamedTuple):
    """How the estimator is used.

    Attributes:
        in_recipe: The question is where a recipe's update points. So the target is completed with true values
            and not with the critic's, and estimates are divided as the recipe's loss is.
        objective: Whose gradient is wanted, if not the return's.
    """

    discount_steps: bool = True
    entropy_bonus: float = 0.0
    in_recipe: bool = False
    objective: Objective | None = None


@dataclasses.dataclass(eq=False)
class World:
    """Where an estimator is checked. Critics go by name: "zero", "exact", "wrong", "fitted" or "own".

    Attributes:
        mdp: A `TabularMDP`, an `LQG` or an `Env`.
        policy: As the caller gave it.
        params: The policy's parameters, in float64.
        warmup: The steps that the environments have taken before the batch.
        behaviour: The parameters that act, if not `params`.
        reference: The reference policy's parameters. By default, seeded ones well away from `params`.
        own_critic: The caller's values, function or network, if any.
        is_extra: It only widens the search. If it must be sampled it gets little of the budget, and counts
            only where it shows a bias.
    """

    name: str
    mdp: Any
    policy: Any
    params: Params
    gamma: float
    collector: Collector
    warmup: int = 0
    use: Use = Use()
    behaviour: Params = None
    reference: Params = None
    own_critic: Any = None
    is_extra: bool = False

    # Rows, padding included, in one call of a compiled estimator. It bounds the memory.
    chunk_rows = 36_000

    def __post_init__(self) -> None:
        self.function = as_function(self.policy)
        self.off_policy = self.behaviour is not None
        self.acting_params = self.behaviour if self.off_policy else self.params
        self.size, self.objective = flatten(self.params).size, self.use.objective
        if self.reference is None:
            self.reference = perturbed(self.params, _REFERENCE_SEED, 0.5, self.policy)

    def resized(self, batch_size: int) -> Self:
        """The same with another B. Nothing that a world works out and keeps may depend on B."""
        if batch_size == self.batch_size:
            return self
        world = copy.copy(self)
        world.collector = self.collector.resized(batch_size, self.collector.num_steps)
        return world

    @property
    def batch_size(self) -> int:
        return self.collector.num_envs

    @property
    def group_size(self) -> int | None:
        return self.collector.group_size

    @property
    def time_limits(self) -> tuple[str, ...]:
        """The targets that have a meaning here."""
        return ("terminal",) if isinstance(self.objective, EpisodeObjective) else TIME_LIMITS

    @property
    def scale(self) -> float:
        """What an estimate, a mean over the columns, is multiplied by."""
        return self.batch_size / self.collector.loss_divisor if self.use.in_recipe else 1.0

    @property
    def critics(self) -> tuple[str, ...]:
        """The built-in critics that exist here."""
        raise NotImplementedError

    @property
    def rows(self) -> int:
        """T, for sampled batches."""
        raise NotImplementedError

    @property
    def meets_limit(self) -> bool:
        """Whether an episode can be cut by a time limit. If none can, the two targets are one."""
        return True

    @property
    def cuts_episodes(self) -> bool:
        """Whether the collector stops whole episodes before their end and their time limit."""
        limit = self.collector.num_steps
        return not self.collector.resets and limit is not None and limit < (self.mdp.horizon or math.inf)

    @property
    def truncates_gradient(self) -> bool:
        """Whether a column can begin with a carry, through which no gradient goes back."""
        return has_memory(self.function) and self.collector.resets and self.warmup > 0

    @property
    def one_obs(self) -> Observation:
        """An observation."""
        raise NotImplementedError

    @functools.cached_property
    def code(self) -> str:
        """The policy's fingerprint. Every compiled program that holds the policy is keyed on it."""
        with float64():
            return network_code(self.function, self.params, widen(self.one_obs))

    @property
    def ratio_range(self) -> tuple[float, float]:
        """The least and the greatest probability ratio of one step that is known to occur."""
        raise NotImplementedError

    def targets(self, critic: str, time_limit: str) -> list[np.ndarray]:
        """What a sound estimator's mean [P] may be: nothing if that is not known, and usually one vector."""
        raise NotImplementedError

    def reference_mean(self, critic: str, time_limit: str) -> np.ndarray | None:
        """The mean [P] of the plain return's estimate on these batches, if it is known.

        Its rewards have the objective's penalty taken off, if that has one.
        """
        raise NotImplementedError

    def reference_critic(self, critic: str, time_limit: str) -> str | None:
        """The critic with which the plain return has the target as its mean; None if there is none."""
        if not self.use.in_recipe:
            return critic
        if self.cuts_episodes or self.truncates_gradient or (self.off_policy and self.collector.resets):
            return None
        if time_limit == "terminal" and not self.collector.resets:
            return critic
        return "exact" if "exact" in self.critics else None

    def magnitude(self, critic: str, time_limit: str) -> float:
        """The largest reward or value that is known to occur. Rounding errors are in proportion to it."""
        raise NotImplementedError

    @property
    def largest_score(self) -> float:
        """The largest `‖psi‖` that is known to occur, however unlikely its action."""
        raise NotImplementedError

    def draw(self, seed: int, columns: int) -> Trajectory:
        """Fresh columns from the collector, for `batch` to complete."""
        raise NotImplementedError

    def batch(self, trajectory: Trajectory, critic: str, time_limit: str) -> Batch:
        """Drawn or listed columns as one batch [T, C] in float64, by training's own `to_batch`."""
        raise NotImplementedError

    @functools.cached_property
    def cost(self) -> float:
        """Roughly the memory for one row, as a multiple of a small problem's."""
        return max(1.0, (flatten(self.one_obs).size + 4 * math.sqrt(self.size)) / 256)

    def chunk(self, rows: int) -> int:
        """N, the number of batches of `rows` rows in one call of a compiled estimator."""
        fitting = int(self.chunk_rows / (self.cost * rows * self.batch_size))
        return max(2, min(fitting, _CHUNK_ENTRIES // self.size))

    def _largest_score_at(self, policy: Policy, obs: Observation) -> float:
        """The largest `‖psi‖` of a discrete action at observations [S, ...], or at 1,024 of them; else 0."""
        stride = math.ceil(len(jax.tree.leaves(obs)[0]) / 1024)
        with float64(), keyed_on(self.code):
            return float(_largest_score(policy, self.params, widen(jax.tree.map(lambda x: x[::stride], obs))))

    def _drawing(self, columns: int) -> tuple[Collector, ...]:
        """The collectors that take the warm-up steps, if there are any, and then draw `columns` columns."""
        return tuple(self.collector.resized(columns, rows) for rows in (self.warmup, self.rows) if rows)


def draw_in_turn(collectors: tuple[Collector, ...], act: Actor, env: Env, seed: Array) -> Trajectory:
    """What the last of `collectors` draws, after the others have moved the environments on."""
    start_key, *keys = jax.random.split(jax.random.key(seed), 1 + len(collectors))
    position = collectors[0].start(env, start_key)
    for collector, key in zip(collectors, keys):
        position, trajectory = collector.draw(act, env, position, key)
    return trajectory


def features(obs: Observation) -> Array:
    """One observation, any pytree, as a vector."""
    return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(obs)])


@functools.partial(jit, static_argnums=0)
def _largest_score(policy: Policy, params: Any, observations: Any) -> Array:
    def squares(obs: Any) -> Array:
        def at(point: Params) -> Any:
            return first_step(functools.partial(policy, point), obs)[1]

        distribution = at(params)
        if not isinstance(distribution, Categorical):
            return jnp.zeros(())
        scores = jax.jacrev(lambda point: at(point).log_probs)(params)
        total = sum(jnp.sum(leaf.reshape(len(leaf), -1) ** 2, axis=1) for leaf in jax.tree.leaves(scores))
        return jnp.max(jnp.where(distribution.probs > 0, total, 0))

    return jnp.sqrt(jnp.max(jax.lax.map(squares, observations)))
