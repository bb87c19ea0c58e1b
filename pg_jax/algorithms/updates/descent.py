"""Descent on the policy's and the critic's losses, whole or in minibatches."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pg_jax._util.trees import flatten_steps, take, where
from pg_jax.algorithms.base import Mean, Metrics
from pg_jax.algorithms.updates.problem import Learners, Problem, Samples
from pg_jax.algorithms.updates.shuffling import permutation
from pg_jax.collect.packing import sum_valid


def descend(
    problem: Problem,
    learners: Learners,
    key: Array,
    epochs: int = 1,
    minibatches: int = 1,
    clip: Any = None,
    target_kl: Any = None,
) -> tuple[Learners, Metrics]:
    """`learners` after `epochs * minibatches` optimiser steps, and the mean norm of each one's gradient.

    Once a minibatch finds the policy more than `target_kl` from where it began, no further step is taken.
    A norm's count is the share of the steps that were.
    """
    (rows, columns), count = problem.samples.log_prob.shape, epochs * minibatches
    gradient_on = functools.partial(_gradient, problem, minibatches, None if problem.credit_at else clip)

    def one_step(learners: Learners, draw: Any) -> tuple[Learners, dict[str, Array], Array]:
        gradient, kl = gradient_on({name: learner.params for name, learner in learners.items()}, *draw)
        moved = {name: problem.optimizers[name].descend(learners[name], gradient[name]) for name in learners}
        return {name: moved[name][0] for name in moved}, {name: moved[name][1] for name in moved}, kl

    if count == 1:
        # Outside a loop, the compiler shares the critic's forward pass with the one that made the batch.
        learners, norms, _ = one_step(learners, (None, None))
        return learners, {name: Mean(norm) for name, norm in norms.items()}
    order = None
    if minibatches > 1:
        order = jax.vmap(lambda key: _shuffled(key, rows, columns, problem.together))(
            jax.random.split(key, epochs)
        )
        order = order.reshape(count, -1)
    keys = jax.random.split(jax.random.fold_in(key, epochs), count) if problem.credit_at else None
    if target_kl is None:
        learners, norms = jax.lax.scan(lambda *step: one_step(*step)[:2], learners, (order, keys), count)
        return learners, {name: Mean(jnp.mean(norm)) for name, norm in norms.items()}

    def unless_too_far(carry: tuple[Learners, Array], inputs: Any) -> tuple[tuple[Learners, Array], Any]:
        (learners, goes_on), (number, draw) = carry, inputs
        moved, norms, kl = one_step(learners, draw)
        # The first step's KL is rounding error.
        goes_on &= (number == 0) | ~(kl > target_kl)
        return (where(goes_on, moved, learners), goes_on), (norms, goes_on)

    inputs = jnp.arange(count), (order, keys)
    (learners, _), (norms, taken) = jax.lax.scan(unless_too_far, (learners, jnp.bool_(True)), inputs)
    share = jnp.mean(taken, dtype=jnp.float32)
    return learners, {name: Mean(jnp.sum(norm, where=taken) / count, share) for name, norm in norms.items()}


def _gradient(
    problem: Problem,
    minibatches: int,
    clip: Any,
    params: dict[str, Any],
    index: Array | None,
    loss_key: Array | None,
) -> tuple[dict[str, Any], Array]:
    """Of the loss on the steps or columns `index`, and there the mean KL from the batch's policy to this one.

    The policy's loss is divided by a constant: a minibatch's number of episodes, or for segments of steps.
    The critic's is its mean over the steps.
    """
    samples, valid, history = problem.samples, problem.valid, problem.history
    columns, size = samples.log_prob.shape[1], samples.log_prob.size // minibatches
    policy_count = problem.divisor // minibatches
    critic_count = size if valid is None else jnp.sum(valid) / minibatches
    if index is not None and problem.together:
        samples, valid, history = jax.tree.map(lambda x: x[:, index], (samples, valid, history))
    if problem.credit_at and loss_key is not None:
        taken = jnp.arange(columns) if index is None else index
        samples = samples._replace(credit=problem.credit_at(params["policy"], taken, loss_key))

    def loss(params: dict[str, Any], samples: Samples, real: Array | None = None) -> tuple[Array, Array]:
        losses = moved = jnp.zeros_like(samples.log_prob)
        value = None
        if "policy" in params:
            distribution, value = problem.outputs("policy", params["policy"], samples, history)
            form = {} if clip is None else {"old_log_prob": samples.log_prob, "clip": clip}
            losses -= problem.gain(distribution, samples, **form) / policy_count
            moved = distribution.log_prob(samples.action) - samples.log_prob
        if "critic" in problem.networks:
            value = problem.outputs("critic", params["critic"], samples, history)
        if problem.critic_loss is not None:
            errors = jax.vmap(problem.critic_loss)(value, samples.action, samples.target)
            losses += problem.value_coefficient * errors / critic_count
        # Schulman's estimate of the KL, which is never negative.
        return jnp.sum(losses, where=real), jnp.sum(jnp.expm1(moved) - moved, where=real)

    slope = functools.partial(jax.grad(loss, has_aux=True), params)
    if valid is None:
        flat = flatten_steps(samples)
        gradient, kl = slope(flat if index is None or problem.together else take(flat, index))
    elif history is None:
        gradient, kl = sum_valid(slope, samples, valid)
    else:
        gradient, kl = slope(*flatten_steps((samples, valid)))
    if problem.estimate is not None:
        share = columns / policy_count
        gradient["policy"] = jax.tree.map(lambda g, e: g - share * e, gradient["policy"], problem.estimate)
    return gradient, kl / (size if valid is None else jnp.sum(valid))


def _shuffled(key: Array, rows: int, columns: int, together: int | None) -> Array:
    """The numbers of all steps in a random order, or those of the columns in runs of `together`."""
    if together is None:
        return permutation(key, rows * columns)
    return jax.random.permutation(key, jnp.arange(columns).reshape(-1, together)).ravel()
