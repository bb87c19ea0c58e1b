"""What an estimator's answer means: the one surrogate, which `verify` and training both differentiate."""

import dataclasses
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
from pg_jax._util.configured import Configured
from pg_jax._util.trees import over_steps, where
from pg_jax._xla.jaxprs import inputs_read
from pg_jax.batch import Batch
from pg_jax.distributions import Categorical, Distribution, Gaussian
from pg_jax.types import Params, Policy


class Credit(struct.PyTreeNode):
    """An estimator's answer where weights alone are not enough. The terms add up.

    Attributes:
        weights: [T, B], on `grad log pi(a_t|s_t)`.
        all_actions: [T, B, A], on `grad pi(a|s_t)` for every discrete action.
        mean_weights: [T, B, D], on the gradient of a Gaussian policy's mean.
        value_target: [T, B], what the critic is fitted to in place of its own target.
    """

    weights: Array | None = None
    all_actions: Array | None = None
    mean_weights: Array | None = None
    value_target: Array | None = None


def gradient_estimator(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks `function(batch, policy, params, **settings)`, which returns a gradient: a pytree like `params`.

    It estimates the gradient of the objective, as a mean over the batch's B columns. `policy(params, obs)`
    takes one observation. It works in `verify`, probes, REINFORCE and A2C.
    """
    function.returns_gradient = True  # type: ignore[attr-defined]
    return function


def returns_gradient(estimator: Configured) -> bool:
    """Whether `estimator` was marked with `gradient_estimator`."""
    return getattr(estimator.function, "returns_gradient", False)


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
        total = likelihood * credit.weights
        if clip is not None:
            total = jnp.minimum(total, jnp.clip(likelihood, 1 - clip, 1 + clip) * credit.weights)
    if credit.all_actions is not None:
        assert isinstance(distribution, Categorical)
        total += jnp.sum(credit.all_actions * distribution.probs, axis=-1)
    if credit.mean_weights is not None:
        assert isinstance(distribution, Gaussian)
        total += jnp.sum(credit.mean_weights * distribution.mean, axis=-1)
    return total


def entropy_term(distribution: Distribution, step_weight: Array) -> Array:
    """What an entropy bonus of 1 adds to each step's share [...] of the surrogate."""
    return step_weight * distribution.entropy()


def credit_of(estimator: Configured, batch: Batch) -> Credit:
    """The estimator's answer as a checked `Credit`: zero on padding, with gradients stopped."""
    answer = estimator(batch)
    credit = answer if isinstance(answer, Credit) else Credit(weights=answer)
    if credit.weights is None and credit.all_actions is None and credit.mean_weights is None:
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
            )
    credit = jax.tree.map(lambda part: jnp.asarray(part, batch.reward.dtype), credit)
    return jax.lax.stop_gradient(where(batch.valid, credit, jax.tree.map(jnp.zeros_like, credit)))


def batch_gradient(estimator: Configured, batch: Batch, policy: Policy, params: Params) -> Params:
    """The estimate from a batch that was assembled at `params`: the mean over its B columns."""
    if returns_gradient(estimator):
        return _own_gradient(estimator, batch, policy, params)
    return credit_gradient(credit_of(estimator, batch), batch, policy, params)


def credit_gradient(credit: Credit, batch: Batch, policy: Policy, params: Params) -> Params:
    """The gradient of the surrogate, as a mean over the batch's B columns."""

    def objective(params: Any) -> Array:
        distribution = over_steps(functools.partial(policy, params), batch.obs)
        return jnp.sum(surrogate(distribution, batch.action, credit)) / batch.reward.shape[1]

    return jax.grad(objective)(params)


def fields_read(function: Callable[[Batch], Any], batch: Batch) -> frozenset[str]:
    """The fields of `batch` that the result of `function` depends on. Only shapes are needed."""
    used = inputs_read(function, batch)(True)
    names = [f.name for f in dataclasses.fields(batch) for _ in jax.tree.leaves(getattr(batch, f.name))]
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
