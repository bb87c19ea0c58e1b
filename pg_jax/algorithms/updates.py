"""The first-order update rule: descent on the policy's and the critic's losses, whole or in minibatches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from pg_jax._util.settings import real, whole
from pg_jax._util.trees import flatten_steps, take
from pg_jax.algorithms.base import Mean, Metrics
from pg_jax.algorithms.optimizers import Learner, Optimizer
from pg_jax.algorithms.shuffling import permutation
from pg_jax.collect.packing import sum_valid
from pg_jax.distributions import Distribution
from pg_jax.surrogate import Credit, entropy_term, surrogate
from pg_jax.types import Policy

Learners = dict[str, Learner]  # "policy", and "critic" if there is one


class Samples(NamedTuple):
    """What the losses need of each step."""

    obs: Any
    action: Array
    log_prob: Array
    step_weight: Array
    credit: Credit
    target: Any


class Problem(NamedTuple):
    """One batch's work for an update rule.

    Attributes:
        samples: [T, B, ...].
        valid: [T, B] for padded episodes; None for segments.
        divisor: What the policy's loss is divided by, over the whole batch.
        critic_loss: `critic_loss(params, sample)` at one step.
        estimate: A gradient estimator's answer, which stands in for `samples.credit`.
        together: Minibatches are made of runs of this many whole columns; with None, of single steps.
        credit_at: For a loss estimator, `credit_at(params, columns, key)`: its answer on a minibatch at the
            moved policy. The loss has its own ratio, so the surrogate adds none.
    """

    samples: Samples
    valid: Array | None
    divisor: int
    policy: Policy
    entropy_bonus: Array
    critic_loss: Callable[[Any, Samples], Array]
    optimizers: dict[str, Optimizer]
    estimate: Any
    together: int | None = None
    credit_at: Callable[[Any, Array, Array], Credit] | None = None

    def distribution(self, params: Any, samples: Samples) -> Distribution:
        return jax.vmap(self.policy, (None, 0))(params, samples.obs)

    def gain(self, distribution: Distribution, samples: Samples, **form: Any) -> Array:
        """What the policy maximises, at each of N steps. `form` picks the surrogate's."""
        bonus = self.entropy_bonus * entropy_term(distribution, samples.step_weight)
        return surrogate(distribution, samples.action, samples.credit, **form) + bonus


class Update(struct.PyTreeNode):
    """One gradient step on the whole batch."""

    def apply(self, problem: Problem, learners: Learners, key: Array) -> tuple[Learners, Metrics]:
        learners, norms = descend(problem, learners, key)
        return learners, {"gradient_norm": Mean(norms["policy"])}


class Minibatched(Update):
    """An update that passes over the batch `epochs` times, in `minibatches` parts."""

    epochs: int = whole(4)
    minibatches: int = whole(4)


class Clipped(Minibatched):
    """PPO's update: the probability ratio earns nothing past `1 +- clip`."""

    clip: Any = real(0.2, finite=False)

    def apply(self, problem: Problem, learners: Learners, key: Array) -> tuple[Learners, Metrics]:
        learners, norms = descend(problem, learners, key, self.epochs, self.minibatches, self.clip)
        return learners, {"gradient_norm": Mean(norms["policy"])}


def descend(
    problem: Problem, learners: Learners, key: Array, epochs: int = 1, minibatches: int = 1, clip: Any = None
) -> tuple[Learners, dict[str, Array]]:
    """`learners` after `epochs * minibatches` optimiser steps, and the mean norm of each one's gradient.

    The policy's loss is divided by a constant: a minibatch's number of episodes, or for segments of steps.
    The critic's is its mean over the steps.
    """
    rows, columns = problem.samples.log_prob.shape
    size = rows * columns // minibatches
    policy_count = problem.divisor // minibatches
    critic_count = size if problem.valid is None else jnp.sum(problem.valid) / minibatches
    clip = None if problem.credit_at else clip

    def loss(params: dict[str, Any], samples: Samples, real: Array | None = None) -> Array:
        losses = jnp.zeros_like(samples.log_prob)
        if "policy" in params:
            form = {} if clip is None else {"old_log_prob": samples.log_prob, "clip": clip}
            losses -= (
                problem.gain(problem.distribution(params["policy"], samples), samples, **form) / policy_count
            )
        if "critic" in params:
            losses += jax.vmap(problem.critic_loss, (None, 0))(params["critic"], samples) / critic_count
        return jnp.sum(losses, where=real)

    def one_step(
        learners: Learners, draw: tuple[Array | None, Array | None]
    ) -> tuple[Learners, dict[str, Array]]:
        params = {name: learner.params for name, learner in learners.items()}
        (index, loss_key), samples, valid = draw, problem.samples, problem.valid
        if index is not None and problem.together:
            samples, valid = jax.tree.map(lambda x: x[:, index], (samples, valid))
        if problem.credit_at and loss_key is not None:
            taken = jnp.arange(columns) if index is None else index
            samples = samples._replace(credit=problem.credit_at(params["policy"], taken, loss_key))
        if valid is None:
            samples = flatten_steps(samples)
            gradient = jax.grad(loss)(
                params, samples if index is None or problem.together else take(samples, index)
            )
        else:
            gradient = sum_valid(lambda *block: jax.grad(loss)(params, *block), samples, valid)
        if problem.estimate is not None:
            share = columns / policy_count
            gradient["policy"] = jax.tree.map(
                lambda g, e: g - share * e, gradient["policy"], problem.estimate
            )
        moved = {name: problem.optimizers[name].descend(learners[name], gradient[name]) for name in learners}
        return {name: moved[name][0] for name in moved}, {name: moved[name][1] for name in moved}

    if epochs * minibatches == 1:
        # Outside a loop, the compiler shares the critic's forward pass with the one that made the batch.
        return one_step(learners, (None, None))
    order = None
    if minibatches > 1:
        order = jax.vmap(lambda key: _shuffled(key, rows, columns, problem.together))(
            jax.random.split(key, epochs)
        )
        order = order.reshape(epochs * minibatches, -1)
    keys = (
        jax.random.split(jax.random.fold_in(key, epochs), epochs * minibatches) if problem.credit_at else None
    )
    learners, norms = jax.lax.scan(one_step, learners, (order, keys), epochs * minibatches)
    return learners, jax.tree.map(jnp.mean, norms)


def _shuffled(key: Array, rows: int, columns: int, together: int | None) -> Array:
    """The numbers of all steps in a random order, or those of the columns in runs of `together`."""
    if together is None:
        return permutation(key, rows * columns)
    return jax.random.permutation(key, jnp.arange(columns).reshape(-1, together)).ravel()
