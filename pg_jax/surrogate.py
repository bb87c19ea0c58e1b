"""What an estimator's answer means: the one surrogate, which `verify` and training both differentiate."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from pg_jax._util.checks import InputError
from pg_jax._util.configured import Configured, configure
from pg_jax._util.trees import where
from pg_jax._xla.jaxprs import inputs_read
from pg_jax.batch import Batch, batch_fields
from pg_jax.distributions import Categorical, Distribution, Gaussian
from pg_jax.policy import unroll
from pg_jax.types import Params, Policy


class Credit(struct.PyTreeNode):
    """An estimator's answer where weights alone are not enough. The terms add up.

    Attributes:
        weights: [T, B], on `grad log pi(a_t|s_t)`.
        all_actions: [T, B, A], on `grad pi(a|s_t)` for every discrete action.
        mean_weights: [T, B, D], on the gradient of a Gaussian policy's mean.
        value_target: [T, B], what the critic is fitted to in place of its own target.
        distribution: A pytree like `batch.distribution`, on the gradient of each of its entries.
    """

    weights: Array | None = None
    all_actions: Array | None = None
    mean_weights: Array | None = None
    value_target: Array | None = None
    distribution: Any = None


def gradient_estimator(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks `function(batch, policy, params, **settings)`, which returns a gradient: a pytree like `params`.

    It estimates the gradient of the objective, as a mean over the batch's B columns. `policy(params, obs)`
    takes one observation, and `pg.unroll(policy, params, batch)` serves a policy with memory too. It works
    in `verify`, probes, REINFORCE and A2C.
    """
    function.returns_gradient = True  # type: ignore[attr-defined]
    return function


def returns_gradient(estimator: Configured) -> bool:
    """Whether `estimator` was marked with `gradient_estimator`."""
    return getattr(estimator.function, "returns_gradient", False)


def loss_estimator(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks `function(batch, **settings)`, which returns a scalar loss. The estimate is minus its gradient.

    `batch.log_prob` [T, B] and `batch.distribution` carry gradients, except on padding. PPO and GRPO call it
    again at each step of their update, where `batch.behaviour_log_prob` is still the policy's that acted.
    """
    return marked(function, "is_loss")


def is_loss(estimator: Configured) -> bool:
    """Whether `estimator` was marked with `loss_estimator`."""
    return getattr(estimator.function, "is_loss", False)


def is_eager(estimator: Configured) -> bool:
    """Whether `estimator` runs outside JAX, and so cannot be traced."""
    return getattr(estimator.function, "is_eager", False)


def marked(function: Any, mark: str) -> Any:
    """`function`, with or without settings, in a wrapper that has the attribute `mark`.

    It is a wrapper so that marking a function that others use too leaves theirs alone.
    """
    if isinstance(function, Configured | functools.partial):
        configured = configure(function)
        return configured.replace(function=marked(configured.function, mark))

    @functools.wraps(configure(function).function)
    def wrapper(*args: Any, **settings: Any) -> Any:
        return function(*args, **settings)

    setattr(wrapper, mark, True)
    return wrapper


class WrongAnswer(InputError):
    """An estimator returned, but not what the surrogate can use."""


def surrogate(
    distribution: Distribution,
    action: Array,
    credit: Credit,
    old_log_prob: Array | None = None,
    clip: Array | None = None,
) -> Array:
    """Each step's share [...] of the quantity whose gradient is the estimate.

    With `old_log_prob` the score term is written with the probability ratio, which `clip` limits as in PPO.
    Where the policy is the old one, every form has the same gradient.
    """
    log_prob = distribution.log_prob(action)
    total = jnp.zeros_like(log_prob)
    if credit.weights is not None:
        likelihood = log_prob if old_log_prob is None else jnp.exp(log_prob - old_log_prob)
        total = (
            likelihood * credit.weights if clip is None else clipped_gain(likelihood, credit.weights, clip)
        )
    if credit.all_actions is not None:
        assert isinstance(distribution, Categorical)
        total += jnp.sum(credit.all_actions * distribution.probs, axis=-1)
    if credit.mean_weights is not None:
        assert isinstance(distribution, Gaussian)
        total += jnp.sum(credit.mean_weights * distribution.mean, axis=-1)
    for slope, entry in zip(jax.tree.leaves(credit.distribution), jax.tree.leaves(distribution)):
        # A masked action's logit is -inf.
        total += jnp.sum(slope * jnp.where(slope == 0, 0, entry), axis=range(total.ndim, slope.ndim))
    return total


def clipped_gain(ratio: Array, weights: Array, clip: Array | float) -> Array:
    """PPO's `ratio * weights` [...], which earns nothing more once the ratio is past `1 +- clip`."""
    return jnp.minimum(ratio * weights, jnp.clip(ratio, 1 - clip, 1 + clip) * weights)


def entropy_term(distribution: Distribution, step_weight: Array) -> Array:
    """What an entropy bonus of 1 adds to each step's share [...] of the surrogate."""
    return step_weight * distribution.entropy()


def credit_of(estimator: Configured, batch: Batch) -> Credit:
    """The estimator's answer as a checked `Credit`: zero on padding, with gradients stopped."""
    # An eager loss has been differentiated by its own framework.
    needs_slopes = is_loss(estimator) and not is_eager(estimator)
    answer = _credit_of_loss(estimator, batch) if needs_slopes else estimator(batch)
    credit = jax.tree.map(lambda x: jnp.asarray(x, batch.reward.dtype), read_answer(estimator, answer, batch))
    return jax.lax.stop_gradient(where(batch.valid, credit, jax.tree.map(jnp.zeros_like, credit)))


def read_answer(estimator: Configured, answer: Any, batch: Batch) -> Credit:
    """Weights or a `Credit` as a `Credit`, or a `WrongAnswer` if it does not fit the batch."""
    credit = answer if isinstance(answer, Credit) else Credit(weights=answer)
    if not jax.tree.leaves(credit.replace(value_target=None)):
        raise WrongAnswer(
            f"{estimator.name} returned nothing, but must return weights [T, B] or a pg.Credit."
        )
    policy, shape = batch.distribution, batch.reward.shape
    wanted = {
        "weights": ("[T, B]", shape),
        "value_target": ("[T, B]", shape),
        "all_actions": ("[T, B, A]", policy.logits.shape if isinstance(policy, Categorical) else None),
        "mean_weights": ("[T, B, D]", policy.mean.shape if isinstance(policy, Gaussian) else None),
    }
    for field, (axes, expected) in wanted.items():
        part = getattr(credit, field)
        if part is None:
            continue
        if expected is None:
            kind = "discrete" if field == "all_actions" else "continuous"
            raise WrongAnswer(f"{estimator.name} returned {field}, which needs {kind} actions.")
        is_array = isinstance(part, Array | np.ndarray)
        if not is_array or part.shape != expected:
            found = f"shape {part.shape}" if is_array else f"a {type(part).__name__}"
            raise WrongAnswer(
                f"{estimator.name} returned {found}, but {field} must be {axes} = {expected}: "
                "one for each step of each episode."
                + " A loss needs @pg.loss_estimator or pg.from_torch."
                * (is_array and not part.ndim)
            )
    if credit.distribution is not None and _shapes(credit.distribution) != _shapes(policy):
        raise WrongAnswer(
            f"{estimator.name} returned a Credit whose distribution has shapes "
            f"{_shapes(credit.distribution)}, but those of batch.distribution are {_shapes(policy)}."
        )
    return credit


def loss_of(estimator: Configured, batch: Batch) -> Array:
    """A loss estimator's answer, checked."""
    loss = estimator(batch)
    if not isinstance(loss, Array | np.ndarray | float) or jnp.size(loss) != 1:
        raise not_a_loss(estimator.name, loss)
    return jnp.reshape(loss, ()).astype(batch.reward.dtype)


def not_a_loss(name: str, answer: Any) -> WrongAnswer:
    """The error for a loss that is not one number."""
    found = f"shape {tuple(answer.shape)}" if hasattr(answer, "shape") else f"a {type(answer).__name__}"
    return WrongAnswer(
        f"{name} returned {found}, but a loss is one number (a scalar). Sum over the rows, and take the "
        "mean over the columns."
    )


def _credit_of_loss(estimator: Configured, batch: Batch) -> Credit:
    """A loss reaches the parameters through the policy's outputs alone, so its slopes there say it all."""

    def gain(log_prob: Array, distribution: Distribution) -> Array:
        moving = batch.replace(log_prob=log_prob, distribution=distribution)
        return -batch.reward.shape[1] * loss_of(estimator, moving)

    weights, slopes = jax.grad(gain, (0, 1))(batch.log_prob, batch.distribution)
    return Credit(weights, distribution=slopes)


def _shapes(tree: Any) -> list[tuple[int, ...]]:
    return [np.shape(leaf) for leaf in jax.tree.leaves(tree)]


def batch_gradient(estimator: Configured, batch: Batch, policy: Policy, params: Params) -> Params:
    """The estimate from a batch that was assembled at `params`: the mean over its B columns."""
    if returns_gradient(estimator):
        return _own_gradient(estimator, batch, policy, params)
    return credit_gradient(credit_of(estimator, batch), batch, policy, params)


def credit_gradient(credit: Credit, batch: Batch, policy: Policy, params: Params) -> Params:
    """The gradient of the surrogate, as a mean over the batch's B columns."""

    def objective(params: Any) -> Array:
        distribution = unroll(policy, params, batch)
        return jnp.sum(surrogate(distribution, batch.action, credit)) / batch.reward.shape[1]

    return jax.grad(objective)(params)


def fields_read(function: Callable[[Batch], Any], batch: Batch) -> frozenset[str]:
    """The fields of `batch` that the result of `function` depends on. Only shapes are needed."""
    used = inputs_read(function, batch)(True)
    names = [name for name in batch_fields() for _ in jax.tree.leaves(getattr(batch, name))]
    return frozenset(name for name, is_used in zip(names, used, strict=True) if is_used)


def _own_gradient(estimator: Configured, batch: Batch, policy: Policy, params: Any) -> Any:
    arguments = {"batch": batch, "policy": policy, "params": params}
    by_name = arguments.keys() <= inspect.signature(estimator.function).parameters.keys()
    try:
        gradient = estimator(**arguments) if by_name else estimator(*arguments.values())
    except TypeError as error:
        error.add_note("A gradient estimator is called as function(batch, policy, params, **settings).")
        raise
    found, expected = jax.tree.map(jnp.shape, gradient), jax.tree.map(jnp.shape, params)
    if found != expected:
        raise WrongAnswer(f"{estimator.name} returned shapes {found}, but the parameters have {expected}.")
    return jax.tree.map(lambda part, like: jnp.asarray(part, jnp.result_type(like)), gradient, params)
