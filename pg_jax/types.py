"""The extension points. A new kind of thing is a new value of one of these types.

T is time, B columns, S states, A discrete actions, and K outcomes of an action.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, Self, runtime_checkable

import numpy as np
from jax import Array

from pg_jax.distributions import Distribution

if TYPE_CHECKING:
    from pg_jax._util.configured import Configured
    from pg_jax.batch import Batch
    from pg_jax.collect.listing import Law, Listing
    from pg_jax.collect.rollout import Position, Trajectory
    from pg_jax.critics import Critic
    from pg_jax.envs import Env
    from pg_jax.surrogate import Credit

Params = Any  # a pytree of arrays
Observation = Any  # a pytree of arrays

# For one observation; callers vmap. Each may instead have memory: see networks/memory.py.
Policy = Callable[[Params, Observation], Distribution]
# A policy with its parameters bound.
Actor = Callable[[Observation], Distribution]
# A critic with its parameters bound: V [], Q [A] or a dictionary, for one observation.
CriticFunction = Callable[[Observation], Any]


class Estimator(Protocol):
    """From a batch to weights [T, B] or a `Credit`. Its keywords are its settings."""

    def __call__(self, batch: "Batch", /) -> "Array | Credit": ...


class FiniteMDP(Protocol):
    """The tables that a collector needs in order to list its columns."""

    next_state: np.ndarray  # [S, A, K]
    probability: np.ndarray  # [S, A, K]
    outcome_reward: np.ndarray  # [S, A, K]
    initial: np.ndarray  # [S]
    terminal: np.ndarray  # [S]
    horizon: int | None
    original_state: np.ndarray | None  # [S], where each state is a history of another MDP's

    def weighted(self, weights: np.ndarray) -> Any:
        """The sparse matrix [S * A, S] that adds up `weights` [S, A, K] by next state."""


# An objective's value from the log-probabilities [S, A] of the policy and of the reference. It is a pytree.
TableFunction = Callable[[Array, Array | None], Array]


@runtime_checkable
class StepObjective(Protocol):
    """The return, with a penalty taken off each reward. It is a pytree, and hashable."""

    @property
    def name(self) -> str: ...

    @property
    def needs_reference(self) -> bool: ...

    def __hash__(self) -> int: ...

    def penalty(self, log_prob: Any, reference_log_prob: Any) -> Any:
        """For actions of any shape. It must be `log_prob` times a constant, plus what is frozen."""


@runtime_checkable
class EpisodeObjective(Protocol):
    """A function of the law of whole episodes. It is a pytree, and hashable."""

    @property
    def name(self) -> str: ...

    @property
    def needs_reference(self) -> bool: ...

    @property
    def least_group(self) -> int:
        """How many episodes from one start it speaks of."""

    def __hash__(self) -> int: ...

    def on(self, mdp: FiniteMDP, gamma: float, support: np.ndarray) -> TableFunction:
        """Its value on `mdp`, for policies that take only the actions of the mask `support` [S, A]."""


# Whose gradient is wanted. None stands for the return.
Objective = StepObjective | EpisodeObjective


class Collector(Protocol):
    """How a batch comes about. Training, probes and sampled checks `draw` it, and enumeration lists it.

    It is hashable, so that it can be a static argument of a compiled program.
    """

    @property
    def num_envs(self) -> int:
        """B."""

    @property
    def num_steps(self) -> int | None:
        """The most rows that a column may have, if the collector sets a limit of its own."""

    @property
    def group_size(self) -> int | None:
        """How many neighbouring columns share a start; None where all are independent."""

    @property
    def kind(self) -> str:
        """What reports call its columns, such as "segments"."""

    @property
    def resets(self) -> bool:
        """Whether a column goes on with a new episode after an ending, and so has no padding."""

    @property
    def loss_divisor(self) -> int:
        """The constant by which training divides the sum over a batch."""

    def __hash__(self) -> int: ...

    def resized(self, num_envs: int, num_steps: int | None) -> Self:
        """The same kind, in another size."""

    def rows(self, env: "Env") -> int:
        """T."""

    def start(self, env: "Env", key: Array) -> "Position | None":
        """Where the environments stand before the first batch, if that lasts from batch to batch."""

    def draw(
        self, act: Actor, env: "Env", position: "Position | None", key: Array
    ) -> "tuple[Position | None, Trajectory]":
        """One batch's steps [T, B] from `position`, and the position after them."""

    def count(self, mdp: FiniteMDP, probs: np.ndarray, start: "Law", most: float) -> tuple[float, int]:
        """How many columns `listing` has, and the most steps in one. Past `most` rows in all it is inf."""

    def listing(self, mdp: FiniteMDP, probs: np.ndarray, start: "Law", rows: int) -> "Listing":
        """Every column that `draw` can give under `probs` [S, A], from a position of law `start`."""


@runtime_checkable
class Recipe(Protocol):
    """What `verify` reads of a policy-gradient algorithm."""

    name: str
    estimator: "Configured"
    policy: Any
    critic: "Critic | None"
    gamma: float
    time_limit: str
    discount_steps: bool
    lag: int
    entropy_bonus: float  # at the start of a run
    final_entropy_bonus: float | None  # at its end; None if the bonus stays as it is
    recurrent: str | None
    shared: bool
    objective: Objective | None
    reference: Any

    @property
    def collector(self) -> Collector: ...

    @property
    def columns_at_once(self) -> int:
        """How many columns the estimator sees in one call."""

    def policy_network(self, env: "Env") -> Any:
        """`policy`, or else the built-in network: with `init(key, obs)`, and fit for `as_function`."""

    def policy_function(self, env: "Env") -> Policy: ...

    def init(self, key: Array, env: "Env") -> Any: ...
