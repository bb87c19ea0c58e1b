"""The five usual ways to keep a policy near its reference. Only the first follows `kl_regularized`.

With `l = log(pi / reference)` at the action taken, k1 is `l`, k2 is `l^2 / 2` and k3 is `exp(-l) - 1 + l`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax._util.configured import Configured, configure
from pg_jax._util.settings import Weight
from pg_jax.batch import Batch
from pg_jax.estimators.declaration import as_estimator, declare
from pg_jax.estimators.monte_carlo import reward_to_go
from pg_jax.surrogate import credit_of, is_eager, is_loss, loss_of, returns_gradient

FORMS = ("k1_in_reward", "k1_in_loss", "k2_in_loss", "k3_in_loss", "k3_in_reward")

_BETA = 0.1
_OF_LOG_RATIO: dict[str, Callable[[Array], Array]] = {
    "k1": lambda x: x,
    "k2": lambda x: x * x / 2,
    "k3": lambda x: jnp.expm1(-x) + x,
}
_KL = {"objective": "kl_regularized(beta)"}


def with_kl(estimator: Any, form: str = "k1_in_reward", *, beta: float = _BETA) -> Configured:
    """`estimator`, of weights [T, B] or a loss, with `beta` times a KL term. It keeps its other settings.

    `form` is "k1_in_reward", which is the gradient of `pg.objectives.kl_regularized(beta)`, "k1_in_loss",
    "k2_in_loss", "k3_in_loss" or "k3_in_reward".
    """
    inner, form = as_estimator(estimator), checks.choice("KL form", form, FORMS)
    if returns_gradient(inner) or is_eager(inner):
        raise InputError(f"with_kl needs weights or a loss in JAX, which {inner.name} does not return.")
    if "beta" in inner.settings:
        raise InputError(f"with_kl adds the setting beta, but {inner.name} has one of that name already.")
    return configure(_penalizing(inner.function, form), beta=beta, **inner.settings)


@declare("`G_t`, with `beta l` off each reward", **_KL)
def k1_in_reward(batch: Batch, *, beta: Weight = _BETA) -> Any:
    """The KL of whole episodes: weights [T, B]."""
    return _answer(configure(reward_to_go), "k1_in_reward", batch, beta)


@declare("`G_t - beta`", never=True, note="The KL term has a mean of 0.", **_KL)
def k1_in_loss(batch: Batch, *, beta: Weight = _BETA) -> Any:
    """`l` in the loss, which only adds noise: weights [T, B]."""
    return _answer(configure(reward_to_go), "k1_in_loss", batch, beta)


@declare("`G_t - beta l`", never=True, note="Each state's KL(pi, reference), with the visits frozen.", **_KL)
def k2_in_loss(batch: Batch, *, beta: Weight = _BETA) -> Any:
    """`l^2 / 2` in the loss, which ignores what an action does to later states: weights [T, B]."""
    return _answer(configure(reward_to_go), "k2_in_loss", batch, beta)


@declare(
    "`G_t - beta (1 - exp(-l))`",
    never=True,
    note="Each state's KL(reference, pi), with the visits frozen.",
    **_KL,
)
def k3_in_loss(batch: Batch, *, beta: Weight = _BETA) -> Any:
    """GRPO's KL term, whose gradient is that of the KL the other way round: weights [T, B]."""
    return _answer(configure(reward_to_go), "k3_in_loss", batch, beta)


@declare(
    "`G_t`, with `beta (exp(-l) - 1 + l)` off each reward", never=True, note="It follows neither KL.", **_KL
)
def k3_in_reward(batch: Batch, *, beta: Weight = _BETA) -> Any:
    """k3 as a penalty on each reward: weights [T, B]."""
    return _answer(configure(reward_to_go), "k3_in_reward", batch, beta)


def _answer(inner: Configured, form: str, batch: Batch, beta: Array | float) -> Any:
    def penalty(log_prob: Array) -> Array:
        log_ratio = jnp.where(batch.valid, log_prob - batch.reference_log_prob, 0)
        return beta * _OF_LOG_RATIO[form[:2]](log_ratio)

    def total(log_prob: Array) -> Array:
        return jnp.sum(batch.step_weight * penalty(log_prob))

    if form.endswith("reward"):
        return inner(batch.replace(reward=batch.reward - jax.lax.stop_gradient(penalty(batch.log_prob))))
    if is_loss(inner):
        return loss_of(inner, batch) + total(batch.log_prob) / batch.reward.shape[1]
    credit = credit_of(inner, batch)
    weights = (0 if credit.weights is None else credit.weights) - jax.grad(total)(batch.log_prob)
    credit = credit.replace(weights=weights)
    return weights if len(jax.tree.leaves(credit)) == 1 else credit


@functools.cache
def _penalizing(function: Callable[..., Any], form: str) -> Callable[..., Any]:
    """Cached, so that wrapping the same function again compiles nothing."""

    @functools.wraps(function)
    def wrapper(batch: Batch, *, beta: Any, **settings: Any) -> Any:
        return _answer(configure(function, **settings), form, batch, beta)

    beta = inspect.Parameter("beta", inspect.Parameter.KEYWORD_ONLY, default=_BETA, annotation=Weight)
    parameters = sorted([*inspect.signature(function).parameters.values(), beta], key=lambda each: each.kind)
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__name__ = f"with_kl({configure(function).name}, {form})"
    vars(wrapper).pop("declaration", None)
    return wrapper
