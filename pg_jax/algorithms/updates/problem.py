"""What an update rule is given: one batch's samples, networks and losses."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from pg_jax._util.trees import flatten_steps
from pg_jax.algorithms.optimizers import Learner, Optimizer
from pg_jax.collect.packing import along
from pg_jax.distributions import Distribution
from pg_jax.networks.memory import Carry, has_memory
from pg_jax.surrogate import Credit, entropy_term, surrogate

Learners = dict[str, Learner]  # "policy", and "critic" if there is one


class Samples(NamedTuple):
    """What the losses need of each step."""

    obs: Any
    action: Array
    log_prob: Array
    step_weight: Array
    credit: Credit
    target: Any


class History(NamedTuple):
    """What networks with memory need beside observations.

    That is `time` [T, B], their first `carries` [1, B, ...], and for padded episodes `valid` [T, B].
    """

    time: Array
    carries: dict[str, Carry]
    valid: Array | None


class Problem(NamedTuple):
    """One batch's work for an update rule.

    Attributes:
        samples: [T, B, ...].
        valid: [T, B] for padded episodes; None for segments.
        divisor: What the policy's loss is divided by, over the whole batch.
        networks: `function(params, obs)` for each learner. The policy's gives (distribution, value), where
            the value is None unless the network has a head for it.
        critic_loss: `critic_loss(output, action, target)` at one step; None where no critic is trained.
        estimate: A gradient estimator's answer, which stands in for `samples.credit`.
        together: Minibatches are made of runs of this many whole columns; with None, of single steps.
        credit_at: For a loss estimator, `credit_at(params, columns, key)`: its answer on a minibatch at the
            moved policy. The loss has its own ratio, so the surrogate adds none.
        history: None unless a network has memory. Minibatches are then whole columns.
    """

    samples: Samples
    valid: Array | None
    divisor: int
    networks: dict[str, Any]
    entropy_bonus: Array
    critic_loss: Callable[[Any, Array, Any], Array] | None
    value_coefficient: Array
    optimizers: dict[str, Optimizer]
    estimate: Any
    together: int | None = None
    credit_at: Callable[[Any, Array, Array], Credit] | None = None
    history: History | None = None

    def outputs(self, name: str, params: Any, samples: Samples, history: History | None = None) -> Any:
        """One network's at each of N steps. With a `history`, those are its [T, B], flattened."""
        act = functools.partial(self.networks[name], params)
        if history is None or not has_memory(act):
            return jax.vmap(act)(samples.obs)
        obs = jax.tree.map(lambda x: x.reshape(*history.time.shape, *x.shape[1:]), samples.obs)
        return flatten_steps(along(act, obs, history.time, history.carries[name], history.valid)[1])

    def distribution(self, params: Any, samples: Samples, history: History | None = None) -> Distribution:
        return self.outputs("policy", params, samples, history)[0]

    def gain(self, distribution: Distribution, samples: Samples, **form: Any) -> Array:
        """What the policy maximises, at each of N steps. `form` picks the surrogate's."""
        bonus = self.entropy_bonus * entropy_term(distribution, samples.step_weight)
        return surrogate(distribution, samples.action, samples.credit, **form) + bonus
