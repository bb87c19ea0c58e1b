"""A `TabularMDP` as a `World`: the policy and every critic are tables, and the target is exact."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import jax
import numpy as np
from scipy.special import log_softmax, softmax

from pg_jax._util.checks import InputError
from pg_jax._util.precision import float64, widen
from pg_jax._util.trees import flatten
from pg_jax._xla.compiling import jit
from pg_jax._xla.tracing import keyed_on
from pg_jax.batch import Batch
from pg_jax.collect.listing import Law, Listing, batches_of, law_after
from pg_jax.collect.rollout import Trajectory
from pg_jax.distributions import Distribution
from pg_jax.exact import segments
from pg_jax.exact.chain import Chain
from pg_jax.exact.models import tables
from pg_jax.exact.objectives import NEVER, Evaluation
from pg_jax.exact.policies import StatePolicy
from pg_jax.networks import is_network
from pg_jax.types import EpisodeObjective, Objective, Observation, Params, Policy
from pg_jax.verification.problems.parameters import critic_function
from pg_jax.verification.problems.table_batches import View, batch_of_states, draw_states
from pg_jax.verification.problems.table_critics import (
    Outputs,
    endless_values,
    exact_q,
    predictions,
    read_tables,
)
from pg_jax.verification.problems.world import World

# Enumeration's limit: batches x rows x columns in a batch.
MAX_ROWS = 2**24
MAX_WORK = 2**34  # rows x parameters
MOST_STEPS = 20_000
# Up to this time limit a batch has all the rows that training would give it, used or not.
_SHORT_LIMIT, _SHORT_LIMIT_IN_RECIPE = 32, 256
# A sampled episode is cut where less than this share of the objective's weight remains.
_NEGLIGIBLE = 1e-8


@dataclasses.dataclass(eq=False)
class TableWorld(World):
    """Its trajectories hold the numbers of states in place of observations, since states may look alike."""

    # Whether it stands in for the caller's environment, which may have other actions.
    stands_in = False
    # Whether later verdicts meet it again, so that its assembled columns are worth their memory.
    is_reused = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_states = StatePolicy(self.mdp, self._of_state, self.params)
        self.at_states.params.require_floats()
        self.code = self.at_states.code
        self.observations = widen(self.mdp.observation)
        self.references = self._at_states(self.reference)
        self.evaluation = self.evaluate(self.objective, self.gamma)
        # Its MDP pays the objective's penalty, so every value and target below has that in it.
        self.chain = self.evaluation.chain
        self.distributions, self.probs = self.policy_table(self.params)
        self.acting, acting_probs = self.distributions, self.probs
        if self.off_policy:
            self.acting, acting_probs = self.policy_table(self.behaviour)
        self.acting_probs = np.where(np.maximum(acting_probs, self.probs) > NEVER, acting_probs, 0)
        self.start = law_after(self.mdp, self.acting_probs, self.warmup)
        self.num_columns, self.longest = self.collector.count(
            self.mdp, self.acting_probs, self.start, MAX_ROWS
        )
        # For what others work out from this world alone, and want to keep as long as it lasts.
        self.memo: dict[Any, Any] = {}
        for name in ("outputs", "by_time", "targets", "reference_mean", "magnitude"):
            setattr(self, name, functools.cache(getattr(self, name)))

    def evaluate(self, objective: Objective | None, gamma: float) -> Evaluation:
        """Any objective at this policy."""
        return Evaluation(objective, self.mdp, self.at_states.logits, self.reference_log_probs, gamma)

    @functools.cached_property
    def reference_log_probs(self) -> np.ndarray:
        """[S, A]."""
        with np.errstate(invalid="ignore"):
            return log_softmax(np.where(self.mdp.terminal[:, None], 0, self.references.logits), axis=1)

    def num_batches(self, ordered: bool) -> float:
        """In every order, or as multisets."""
        counted = self.num_columns, self.longest
        return batches_of(self.collector, self.mdp, self.acting_probs, counted, ordered)

    @functools.cached_property
    def has_binary_returns(self) -> bool:
        """Whether the columns are few whole episodes, which pay 0 or 1 at their end and nothing else."""
        if self.collector.resets or self.num_columns * self.listed_rows > MAX_ROWS // 16:
            return False
        steps = self.listing.trajectory(np.arange(len(self.listing.probability))).steps
        paid = self.gamma**steps.time * steps.reward
        return bool(np.all((paid == 0) | ((paid == 1) & (steps.terminated | steps.truncated))))

    @property
    def critics(self) -> tuple[str, ...]:
        return "zero", "exact", "wrong"

    def most_rows(self, ordered: bool) -> int:
        """In all batches together, for them to be listed. A multiset is run twice, to test for symmetry."""
        return MAX_ROWS // (16 if self.is_extra else 1) // (1 if ordered else 2)

    @property
    def listed_rows(self) -> int:
        """T, for listed batches."""
        return self._rows_for(self.longest)

    @functools.cached_property
    def listing(self) -> Listing:
        return self.collector.listing(self.mdp, self.acting_probs, self.start, self.listed_rows)

    @functools.cached_property
    def rows(self) -> int:
        if self.collector.resets:
            return self.longest
        limit, length = self._limit, 0
        acting = Chain(self.mdp, self.acting_probs, self.gamma)
        for length, visits in enumerate(acting.visits_by_time(1.0), start=1):
            faded = self.gamma**length * visits.sum() < _NEGLIGIBLE
            if length > min(limit, MOST_STEPS) or (faded and limit > MOST_STEPS):
                break
        return self._rows_for(length)

    @functools.cached_property
    def length(self) -> int:
        """The most steps that an episode in a batch has taken, or one more."""
        if self.collector.resets:
            return max(int(law.times.max()) for law in self._acting_laws) + 1
        return self.longest if self.num_columns < math.inf else self.rows

    @property
    def meets_limit(self) -> bool:
        return self.length >= min(self._limit, MOST_STEPS) and self._limit < math.inf

    @property
    def meets_reset(self) -> bool:
        """Whether a column can hold the end of one episode and the start of the next."""
        return self.collector.resets and any(0 in law.times for law in self._acting_laws[1:])

    @functools.cached_property
    def cuts_episodes(self) -> bool:  # type: ignore[override]
        later = itertools.islice(self.chain.visits_by_time(1.0), self.collector.num_steps, None)
        return super().cuts_episodes and next(later, np.zeros(1)).sum() > NEVER

    @property
    def one_obs(self) -> Observation:
        return jax.tree.map(lambda x: x[0], self._shown)

    @functools.cached_property
    def ratio_range(self) -> tuple[float, float]:
        if self.collector.resets:
            visits = segments.visits_by_time(self._acting_laws).sum(axis=0)
        else:
            by_time = Chain(self.mdp, self.acting_probs, self.gamma).visits_by_time(1.0)
            visits = sum(itertools.islice(by_time, self.length), np.zeros(self.mdp.num_states))
        taken = (self.acting_probs > 0) & (visits > 0)[:, None]
        ratios = self.probs[taken] / self.acting_probs[taken]
        return float(ratios.min(initial=1)), float(ratios.max(initial=1))

    @functools.cached_property
    def largest_reward(self) -> float:
        possible = self.mdp.probability * np.maximum(self.probs, self.acting_probs)[:, :, None] > NEVER
        return float(np.abs(self.mdp.outcome_reward[possible]).max())

    @functools.cached_property
    def largest_score(self) -> float:
        # A live state stands in for each terminal one, so that the shape, and the program, stay the same.
        live = np.where(self.mdp.terminal, self.mdp.terminal.argmin(), np.arange(self.mdp.num_states))
        return self._largest_score_at(
            self.at_states.function, jax.tree.map(lambda x: x[live], self.observations)
        )

    def targets(self, critic: str, time_limit: str) -> list[np.ndarray]:
        tail = "exact" if self.use.in_recipe else critic
        if tail != critic:
            return self.targets(tail, time_limit)
        if isinstance(self.objective, EpisodeObjective):
            return [self.pull_back(self.evaluation.logit_gradient)]
        if not self.collector.resets:
            return [self._gradient(self._chain(self.mdp.horizon, tail, time_limit))]
        start = law_after(self.mdp, self.probs, self.warmup) if self.use.in_recipe else self.start
        laws = segments.row_laws(self.mdp, self.probs, start, self.longest)
        target = self.mean_of(self._discounted(self._segment_q(laws, tail, time_limit)))
        # Importance ratios may run on through a reset, or begin anew there. Either way is sound.
        is_ambiguous = self.off_policy and not self.use.in_recipe
        return [target, self.reference_mean(critic, time_limit)] if is_ambiguous else [target]

    def reference_mean(self, critic: str, time_limit: str) -> np.ndarray:
        if self.collector.resets:
            return self.mean_of(self._discounted(self.by_time(critic, time_limit)[1]))
        return self._gradient(self._chain(self._batch_horizon, critic, time_limit))

    def by_time(self, critic: str, time_limit: str) -> tuple[np.ndarray, np.ndarray]:
        """A column's visits [L, S] at each time, and those times the plain return's mean: [L, S, A]."""
        if self.collector.resets:
            laws = segments.with_same_starts(self.mdp, self.probs, self._acting_laws)
            return segments.visits_by_time(laws), self._segment_q(laws, critic, time_limit)
        chain = self._chain(self._batch_horizon, critic, time_limit)
        visits = np.array(list(itertools.islice(chain.visits_by_time(1.0), self.length)))
        return visits, visits[:, :, None] * segments.at_times(exact_q(chain), np.arange(len(visits)))

    def mean_of(self, weights: np.ndarray) -> np.ndarray:
        """The mean [P] of the estimate with `E[w | s, a]` times the visits of s equal to `weights` [S, A]."""
        # Measured from the likeliest action, so that a nearly certain policy loses no digits.
        weights = weights - np.take_along_axis(weights, self.probs.argmax(axis=1)[:, None], axis=1)
        return self.pull_back(self.probs * (weights - np.vecdot(self.probs, weights)[:, None]))

    def magnitude(self, critic: str, time_limit: str) -> float:
        outputs = self.outputs(critic, time_limit)
        parts: list[Any] = [
            self.largest_reward,
            self.chain.values(),
            outputs["value"],
            outputs.get("q_values", 0),
        ]
        return self.scale * max(float(np.abs(part).max()) for part in parts)

    def outputs(self, critic: str, time_limit: str) -> Outputs:
        """The tables of a critic."""
        if critic == "own":
            return self._own_outputs
        if critic == "zero":
            q_values = np.zeros((1, *self.probs.shape))
        elif critic == "wrong":
            q_values = self._spoiled(self.outputs("exact", time_limit))
        elif time_limit == "bootstrap" and self.mdp.horizon is not None:
            q_values = exact_q(Chain(self.chain.mdp, self.probs, self.gamma, self._exact_tail()))
        else:
            q_values = exact_q(self.chain)
        # Whatever else the caller's critic puts out, the estimator will look for under every critic.
        others = {} if self.own_critic is None else self._own_outputs
        return {**others, "q_values": q_values, "value": self._mean_value(q_values)}

    def draw(self, seed: int, columns: int) -> Trajectory:
        if self.rows > MOST_STEPS:
            raise InputError(
                f"Episodes here go on for more than {MOST_STEPS:,} steps, which is too long to sample. "
                "Give the MDP a shorter horizon, or lower gamma."
            )
        return draw_states(self.mdp, self.acting_probs, self._drawing(columns), seed)

    def batch(self, trajectory: Trajectory, critic: str, time_limit: str) -> Batch:
        at_states = View(self._shown, self.distributions, self.outputs(critic, time_limit))
        settings = self.gamma, time_limit == "bootstrap", self.use.discount_steps
        batch = batch_of_states(trajectory, at_states, self.acting, self.references, *settings)
        return batch.replace(grouped_by=self.group_size)

    @property
    def _of_state(self) -> Policy:
        """The policy as a function of what `mdp` shows."""
        return self.function

    @property
    def _shown(self) -> Observation:
        """What a batch shows of each state, [S, ...]."""
        return self.observations

    @property
    def _limit(self) -> float:
        """The time at which an episode is truncated."""
        own = None if self.collector.resets else self.collector.num_steps
        return min(self.mdp.horizon or math.inf, own or math.inf)

    @property
    def _batch_horizon(self) -> int | None:
        return self.collector.num_steps if self.cuts_episodes else self.mdp.horizon

    @functools.cached_property
    def _acting_laws(self) -> list[Law]:
        return segments.row_laws(self.mdp, self.acting_probs, self.start, self.longest)

    def _rows_for(self, longest: int) -> int:
        if self.collector.resets:
            return longest
        is_short = self._limit <= (_SHORT_LIMIT_IN_RECIPE if self.use.in_recipe else _SHORT_LIMIT)
        return int(self._limit if is_short else min(self._limit, longest + 1))

    def _chain(self, horizon: int | None, critic: str, time_limit: str) -> Chain:
        """Episodes up to `horizon`, where the critic's value is paid if the time limit is to bootstrap."""
        if horizon is None or (time_limit == "terminal" and horizon == self.mdp.horizon):
            return self.chain
        tail = segments.at_times(self.outputs(critic, time_limit)["value"], np.array(horizon))
        mdp = self.chain.mdp if horizon == self.mdp.horizon else self.chain.mdp.replace(horizon=horizon)
        return Chain(mdp, self.probs, self.gamma, tail * (time_limit == "bootstrap"))

    def _segment_q(self, laws: list[Law], critic: str, time_limit: str) -> np.ndarray:
        tail = self.outputs(critic, time_limit)["value"]
        return segments.weighted_q(
            self.chain.mdp, self.probs, self.gamma, laws, tail, time_limit == "bootstrap"
        )

    def _discounted(self, by_time: np.ndarray) -> np.ndarray:
        return np.tensordot(self.gamma ** np.arange(len(by_time)), by_time, 1)

    def _gradient(self, chain: Chain) -> np.ndarray:
        return self._own_gradient if chain is self.chain else self.pull_back(chain.logit_gradient(self.gamma))

    @functools.cached_property
    def _own_gradient(self) -> np.ndarray:
        return self.pull_back(self.chain.logit_gradient(self.gamma))

    def pull_back(self, of_logits: np.ndarray) -> np.ndarray:
        """A gradient in the logits [S, A] as one in the parameters [P], in the scale of an estimate."""
        return self.scale * flatten(self.at_states.pull_back(of_logits))

    def _at_states(self, params: Params) -> Any:
        with float64(), keyed_on(self.code):
            return widen(_at_states(self.at_states.function, params, self.observations))

    def policy_table(self, params: Params) -> tuple[Any, np.ndarray]:
        """The policy's distribution at every state, and its probabilities [S, A]."""
        table = self._at_states(params)
        usable = np.isfinite(table.logits.max(axis=1, keepdims=True))
        if not np.all(usable[:, 0] | self.mdp.terminal):
            raise InputError("The acting policy's logits must be finite, or -inf to mask an action.")
        # The policy need not make sense in a terminal state.
        table = table.replace(logits=np.where(usable, table.logits, 0))
        return table, softmax(table.logits, axis=1)

    def _spoiled(self, exact: Outputs) -> np.ndarray:
        """The Q of the wrong critic."""
        noise = np.random.default_rng(0).normal(0.3, 0.5, self.probs.shape)
        return 0.75 * exact["q_values"] + (np.abs(exact["q_values"]).max() or 1.0) * noise

    def _mean_value(self, q_values: np.ndarray) -> np.ndarray:
        return np.sum(self.probs * np.where(self.probs > 0, q_values, 0), axis=-1) * ~self.mdp.terminal

    def _exact_tail(self) -> np.ndarray:
        """The values [S] after the time limit."""
        return endless_values(self.chain)

    def _own_tables(self) -> Outputs:
        if is_network(self.own_critic) or callable(self.own_critic):
            critic = critic_function(self.own_critic, self.one_obs)
            return predictions(critic, self.observations, self.distributions, self.stands_in)
        return read_tables(self.mdp, self.own_critic)

    @functools.cached_property
    def _own_outputs(self) -> Outputs:
        outputs = self._own_tables()
        if "value" not in outputs:
            outputs["value"] = self._mean_value(outputs["q_values"])
        return {**outputs, "value": tables.finite("critic", outputs["value"] * ~self.mdp.terminal)}


def fits(world: World, ordered: bool) -> bool:
    """Whether the batches are few enough to list in this way. They are only counted."""
    if not isinstance(world, TableWorld):
        return False
    rows = world.num_batches(ordered) * world.listed_rows * world.batch_size
    return rows <= min(world.most_rows(ordered), MAX_WORK / world.size)


def can_list(world: World) -> bool:
    """Whether the batches can be listed, at least for an estimator that ignores the order of columns."""
    return fits(world, ordered=False) or fits(world, ordered=True)


@functools.partial(jit, static_argnums=0)
def _at_states(policy: Policy, params: Params, observations: Observation) -> Distribution:
    return jax.vmap(policy, (None, 0))(params, observations)
