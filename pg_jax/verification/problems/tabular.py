"""A `TabularMDP` as a `World`: the policy and every critic are tables, and the gradient is exact."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

from pg_jax._util.checks import InputError
from pg_jax._util.precision import float64, widen
from pg_jax._util.trees import flatten
from pg_jax._xla.compiling import jit
from pg_jax.collect.rollout import Steps
from pg_jax.critics import named_outputs, prediction
from pg_jax.distributions import Categorical
from pg_jax.exact.chain import Chain
from pg_jax.exact.models import tables
from pg_jax.exact.policies import StatePolicy, all_logits
from pg_jax.verification.methods.compiled import Episodes
from pg_jax.verification.problems.paths import Listing, Paths, count_episodes, roll_out
from pg_jax.verification.problems.problem import World, critic_function, is_network, largest_score

# Up to this time limit a batch has all the rows that training would give it, used or not.
_SHORT_LIMIT = 32
MOST_STEPS = 20_000
# A sampled episode is cut where less than this share of the objective's weight remains.
_NEGLIGIBLE = 1e-8


class Target(NamedTuple):
    """A critic's outputs by name, each [H + 1 or 1, S, ...], and the chain completed with its tail."""

    outputs: dict[str, Any]
    chain: Chain
    gradient: np.ndarray


@dataclasses.dataclass(eq=False)
class TableWorld(World):
    """`fixed_rows` pads listed batches to one shape for several MDPs, which then share a compile."""

    fixed_rows: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_states = StatePolicy(self.mdp, self.function, self.params)
        self.at_states.params.require_floats()
        self.chain = self.at_states.chain(self.gamma)
        self.observations = widen(self.mdp.observation)
        self.logits, self.acting_logits = self._logits(self.params), self._logits(self.acting_params)
        self.probs, self.acting_probs = softmax(self.logits, axis=1), softmax(self.acting_logits, axis=1)
        self.num_episodes, self.longest = count_episodes(self.mdp, self.acting_probs)
        self.target = functools.cache(self._target)

    @property
    def critics(self) -> tuple[str, ...]:
        return "zero", "exact", "wrong"

    @property
    def listed_rows(self) -> int:
        """T, for listed batches."""
        return self.fixed_rows or self._rows_for(self.longest)

    @functools.cached_property
    def listing(self) -> Listing:
        return Listing(self.mdp, self.acting_probs, self.listed_rows)

    @functools.cached_property
    def rows(self) -> int:
        horizon, length = self.mdp.horizon, 0
        acting = Chain(self.mdp, self.acting_probs, self.gamma)
        for length, visits in enumerate(acting.visits_by_time(1.0), start=1):
            faded = self.gamma**length * visits.sum() < _NEGLIGIBLE
            if length > MOST_STEPS or (faded and (horizon or math.inf) > MOST_STEPS):
                break
        return self._rows_for(length)

    @property
    def length(self) -> int:
        """The most steps of an episode that is listed or sampled, or one more."""
        return self.longest if self.num_episodes < math.inf else self.rows

    @property
    def meets_limit(self) -> bool:
        return self.mdp.horizon is not None and self.length >= min(self.mdp.horizon, MOST_STEPS)

    @property
    def one_obs(self) -> Any:
        return jax.tree.map(lambda x: x[0], self.observations)

    def gradient(self, critic: str, time_limit: str) -> np.ndarray:
        return self.target(critic, time_limit).gradient

    def magnitude(self, critic: str, time_limit: str) -> float:
        outputs, chain, _ = self.target(critic, time_limit)
        rewards = self.mdp.outcome_reward[self.mdp.probability > 0]
        parts = [rewards, chain.values(), outputs["value"], outputs.get("q_values", 0)]
        return max(float(np.abs(part).max()) for part in parts)

    @functools.cached_property
    def largest_score(self) -> float:
        live = jax.tree.map(lambda x: x[~self.mdp.terminal], self.observations)
        return largest_score(self.function, self.params, live)

    def draw(self, seed: int, num_batches: int, batch_size: int) -> Paths:
        if self.rows > MOST_STEPS:
            raise InputError(
                f"Episodes here go on for more than {MOST_STEPS:,} steps, which is too long to sample. "
                "Give the MDP a shorter horizon, or lower gamma."
            )
        return roll_out(self.mdp, self.acting_logits, seed, (num_batches, self.rows, batch_size))

    def episodes(self, drawn: Paths, critic: str, time_limit: str) -> Episodes:
        outputs = self.target(critic, time_limit).outputs
        time = drawn.valid * np.arange(drawn.valid.shape[1], dtype=np.int32)[:, None]
        logits: Any = self.logits.take(drawn.state, axis=0)
        acting: Any = self.acting_logits[drawn.state] if self.off_policy else logits
        steps = Steps(
            obs=jax.tree.map(lambda table: table.take(drawn.state, axis=0), self.observations),
            action=drawn.action,
            distribution=Categorical(acting),
            reward=drawn.reward,
            terminated=drawn.terminated,
            truncated=drawn.truncated,
            valid=drawn.valid,
            time=time,
            episode_return=None,  # type: ignore[arg-type]  # for logging only: no batch holds it
        )
        predicted = jax.tree.map(lambda table: _look_up(table, time, drawn.state), outputs)
        next_value = _look_up(outputs["value"], time + 1, drawn.next_state)
        return Episodes(steps, Categorical(logits), predicted, next_value).ending_at(time_limit)

    def _rows_for(self, longest: int) -> int:
        horizon = self.mdp.horizon or math.inf
        return int(horizon if horizon <= _SHORT_LIMIT else min(horizon, longest + 1))

    def _logits(self, params: Any) -> np.ndarray:
        with float64():
            logits = np.asarray(all_logits(self.function, self.mdp.num_actions, params, self.observations))
        # The policy need not make sense in a terminal state.
        return np.where(np.isfinite(logits.max(axis=1, keepdims=True)), logits, 0)

    def _target(self, critic: str, time_limit: str) -> Target:
        bootstrap = time_limit == "bootstrap" and self.mdp.horizon is not None
        outputs = self._own_outputs if critic == "own" else self._named_outputs(critic, bootstrap)
        chain = self.at_states.chain(self.gamma, outputs["value"][-1]) if bootstrap else self.chain
        return Target(outputs, chain, flatten(self.at_states.pull_back(chain.logit_gradient(self.gamma))))

    def _named_outputs(self, critic: str, bootstrap: bool) -> dict[str, Any]:
        if critic == "zero":
            q_values = np.zeros((1, *self.probs.shape))
        else:
            q_values = exact_q(
                self.at_states.chain(self.gamma, self._endless_values()) if bootstrap else self.chain
            )
        if critic == "wrong":
            noise = np.random.default_rng(0).normal(0.3, 0.5, self.probs.shape)
            q_values = 0.75 * q_values + (np.abs(q_values).max() or 1.0) * noise
        # Whatever else the caller's critic puts out, the estimator will look for under every critic.
        others = {} if self.own_critic is None else self._own_outputs
        return {**others, "q_values": q_values, "value": self._mean_value(q_values)}

    def _mean_value(self, q_values: np.ndarray) -> np.ndarray:
        return np.sum(self.probs * np.where(self.probs > 0, q_values, 0), axis=-1) * ~self.mdp.terminal

    def _endless_values(self) -> np.ndarray:
        """V [S] with no time limit, or where that is infinite, with a whole limit still to go."""
        try:
            return Chain(self.mdp.replace(horizon=None), self.probs, self.gamma).values()
        except InputError:
            return self.chain.values()

    @functools.cached_property
    def _own_outputs(self) -> dict[str, Any]:
        if is_network(self.own_critic) or callable(self.own_critic):
            outputs = jax.tree.map(lambda table: table[None], self._predictions())
        else:
            outputs = self._read_tables(self.own_critic)
        if "value" not in outputs:
            outputs["value"] = self._mean_value(outputs["q_values"])
        return {**outputs, "value": tables.finite("critic", outputs["value"] * ~self.mdp.terminal)}

    def _predictions(self) -> dict[str, np.ndarray]:
        critic = critic_function(self.own_critic, self.one_obs)

        def predict(obs: Any, logits: jax.Array) -> dict[str, Any]:
            outputs = named_outputs(critic(obs))
            if self.fixed_rows and "q_values" in outputs:
                # The battery stands in for the caller's environment, which may have other actions.
                outputs["q_values"] = jnp.resize(outputs["q_values"], logits.shape)
            return prediction(outputs, Categorical(logits))

        with float64():
            return widen(jit(jax.vmap(predict))(self.observations, self.logits))

    def _read_tables(self, given: Any) -> dict[str, np.ndarray]:
        states, horizon = self.mdp.num_states, self.mdp.horizon
        times: list[tuple[int, ...]] = [()] if horizon is None else [(), (horizon + 1,)]
        shapes = {
            "value": [(*time, states) for time in times],
            "q_values": [(*time, *self.probs.shape) for time in times + [(horizon,)] * bool(horizon)],
        }
        if not isinstance(given, Mapping):
            given = tables.array("critic", given, *shapes["value"], *shapes["q_values"])
            given = {"value" if given.shape in shapes["value"] else "q_values": given}
        if not given or given.keys() - shapes.keys():
            raise InputError(f"A critic's tables are named 'value' and 'q_values', not {list(given)}.")
        outputs = {}
        for name, table in given.items():
            table = tables.finite("critic", tables.array(f"critic[{name!r}]", table, *shapes[name]))
            outputs[name] = table.reshape(-1, *shapes[name][0])
        return outputs


def exact_q(chain: Chain) -> np.ndarray:
    """Q [H + 1, S, A], whose last row is the tail, or [1, S, A] with no time limit."""
    if chain.horizon is None:
        return chain.q_values(chain.values())[None]
    at_limit = np.broadcast_to(chain.tail[:, None], chain.probs.shape)
    return np.stack([*map(chain.q_values, chain.values_by_time()[1:]), at_limit])


def at_times(table: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Rows `times` of a table over time, whose last row holds from there on."""
    return table[np.minimum(times, len(table) - 1)]


def _look_up(table: np.ndarray, time: np.ndarray, state: np.ndarray) -> np.ndarray:
    place = np.minimum(time, len(table) - 1) * table.shape[1] + state
    return table.reshape(-1, *table.shape[2:]).take(place, axis=0)
