"""The first-order update rule: descent on the policy's and the critic's losses, whole or in minibatches."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax._util.configured import Configured
from pg_jax._util.settings import real, setting, whole
from pg_jax._util.trees import flatten_steps, take, where
from pg_jax.algorithms.base import Mean, Metrics
from pg_jax.algorithms.optimizers import Learner, Optimizer
from pg_jax.algorithms.shuffling import permutation
from pg_jax.collect.packing import sum_valid
from pg_jax.distributions import Distribution
from pg_jax.networks.memory import Carry, replay
from pg_jax.surrogate import Credit, entropy_term, is_loss, returns_gradient, surrogate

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
    """What networks with memory need beside observations: `time` [T, B], and first `carries` [1, B, ...]."""

    time: Array
    carries: dict[str, Carry]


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
        if history is None:
            return jax.vmap(act)(samples.obs)
        obs = jax.tree.map(lambda x: x.reshape(*history.time.shape, *x.shape[1:]), samples.obs)
        return flatten_steps(replay(act, obs, history.time, history.carries[name])[1])

    def distribution(self, params: Any, samples: Samples, history: History | None = None) -> Distribution:
        return self.outputs("policy", params, samples, history)[0]

    def gain(self, distribution: Distribution, samples: Samples, **form: Any) -> Array:
        """What the policy maximises, at each of N steps. `form` picks the surrogate's."""
        bonus = self.entropy_bonus * entropy_term(distribution, samples.step_weight)
        return surrogate(distribution, samples.action, samples.credit, **form) + bonus


class Update(struct.PyTreeNode):
    """One gradient step on the whole batch."""

    # Whether the critic may be a head on the policy's network.
    can_share: ClassVar[bool] = True

    @property
    def parts(self) -> int:
        """Into how many minibatches a batch is split."""
        return 1

    def require_fit(self, name: str, estimator: Configured) -> None:
        """Refuses an estimator that this rule, of the algorithm `name`, cannot use."""

    def apply(self, problem: Problem, learners: Learners, key: Array) -> tuple[Learners, Metrics]:
        learners, norms = descend(problem, learners, key)
        return learners, {"gradient_norm": norms["policy"]}


class Minibatched(Update):
    """An update that passes over the batch `epochs` times, in `minibatches` parts."""

    epochs: int = whole(4)
    minibatches: int = whole(4)

    takes_losses: ClassVar[bool] = False

    @property
    def parts(self) -> int:
        return self.minibatches

    def require_fit(self, name: str, estimator: Configured) -> None:
        if returns_gradient(estimator):
            raise InputError(
                f"{estimator.name} returns a gradient, but {name} needs weights, which it applies "
                "again as the policy moves. Use pg.reinforce or pg.a2c."
            )
        if is_loss(estimator) and not self.takes_losses:
            raise InputError(f"{estimator.name} is a loss, but {name} needs weights. Use pg.ppo or pg.grpo.")


def _read_kl(name: str, value: Any) -> Any:
    return None if checks.is_none(value) else checks.number(name, value, 0, finite=False)


class Clipped(Minibatched):
    """PPO's update: the ratio earns nothing past `1 +- clip`, and the steps stop at a KL of `target_kl`."""

    clip: Any = real(0.2, finite=False)
    target_kl: Any = setting(None, _read_kl, static=False)

    takes_losses: ClassVar[bool] = True

    def apply(self, problem: Problem, learners: Learners, key: Array) -> tuple[Learners, Metrics]:
        sizes = self.epochs, self.minibatches
        learners, norms = descend(problem, learners, key, *sizes, self.clip, self.target_kl)
        metrics = {"gradient_norm": norms["policy"]}
        if self.target_kl is not None:
            metrics["skipped"] = Mean(1 - norms["policy"].count)
        return learners, metrics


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
