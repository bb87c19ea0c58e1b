"""Distributions of distrax as ours. It is never imported here: whoever returns one has imported it."""

import sys
from typing import Any

import jax.numpy as jnp

from pg_jax._util.checks import InputError
from pg_jax.distributions import Categorical, Distribution, Gaussian, MultiCategorical, TanhGaussian


def without_distrax(output: Any) -> Any:
    """A network's output for one observation, with ours in place of a distribution of distrax."""
    if isinstance(output, tuple) and len(output) == 2 and _is_distrax(output[0]):
        return _converted(output[0]), output[1]
    return _converted(output) if _is_distrax(output) else output


def _is_distrax(candidate: Any) -> bool:
    return isinstance(candidate, getattr(sys.modules.get("distrax"), "Distribution", ()))


def _converted(given: Any) -> Distribution:
    # By exact type: a subclass may draw or score in its own way.
    distrax, kind = sys.modules["distrax"], type(given)
    if kind is distrax.Independent:
        return _converted(given.distribution)
    if kind in (distrax.Categorical, distrax.Softmax):
        logits = given.logits
        if logits.ndim == 2:
            return MultiCategorical(logits.ravel(), (logits.shape[1],) * len(logits))
        return Categorical(logits)
    if kind in (distrax.Normal, distrax.MultivariateNormalDiag):
        scale = given.scale if kind is distrax.Normal else given.scale_diag
        return Gaussian(jnp.atleast_1d(given.loc), jnp.log(jnp.abs(jnp.atleast_1d(scale))))
    if kind is distrax.Transformed:
        bijector = given.bijector.bijector if type(given.bijector) is distrax.Block else given.bijector
        if type(bijector) is distrax.Tanh and type(inner := _converted(given.distribution)) is Gaussian:
            return TanhGaussian(inner.mean, inner.log_std)
    raise InputError(
        f"A policy returned distrax's {kind.__name__}, which has no counterpart here. These do: Categorical, "
        "Softmax, Normal, MultivariateNormalDiag, an Independent of one, and a normal Transformed by Tanh. "
        "For another, subclass pg_jax.distributions.Distribution."
    )
