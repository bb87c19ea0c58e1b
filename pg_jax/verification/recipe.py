"""What a recipe brings to `verify`: its estimator and settings, and the bias that each of them causes."""

from collections.abc import Callable, Iterator
from typing import Any

from pg_jax._util.checks import InputError
from pg_jax._util.configured import Configured
from pg_jax.estimators import as_estimator, normalized, reward_to_go
from pg_jax.verification.reporting.formatting import percent
from pg_jax.verification.reporting.mistakes import MISSING_DISCOUNT
from pg_jax.verification.reporting.report import Report

_SETTINGS = ("gamma", "critic", "time_limit", "discount_steps")


def recipe_settings(recipe: Any) -> dict[str, Any]:
    """The keywords of `verify` that `recipe` stands for."""
    if not all(hasattr(recipe, name) for name in ("estimator", *_SETTINGS)):
        raise InputError(
            "verify needs an estimator function, a built-in's name or a policy-gradient recipe such as "
            f"pg.ppo(), but got a {type(recipe).__name__}."
        )
    return {name: getattr(recipe, name) for name in _SETTINGS} | {"critic": recipe.critic or "zero"}


def recipe_notes(
    recipe: Any, report: Report, check: Callable[[Any, bool], Report], discount_steps: bool
) -> Iterator[str]:
    """Each source of bias alone, and what is not covered. `check(estimator, discount_steps)` verifies."""
    estimator = as_estimator(recipe.estimator)
    inner = _before_normalizing(estimator)
    if report.verdict == "biased" and not discount_steps:
        yield f"discount_steps=False ({MISSING_DISCOUNT}), alone: {_found(check(reward_to_go, False))}."
    if report.verdict == "biased" and inner is not None:
        yield f"Normalising the weights, alone: {_found(check(normalized(reward_to_go), True))}."
    if report.verdict == "biased" and (inner is not None or not discount_steps):
        alone = check(inner or estimator, True)
        yield f"{alone.estimator}, alone: {_found(alone)}."
    yield (
        "This is the direction of the recipe's first step on a fresh batch. Not covered: clipping, reused "
        "minibatches, the entropy bonus, stale acting policies, scaling of inputs, and the optimiser."
    )


def _before_normalizing(estimator: Configured) -> Configured | None:
    wrapped = getattr(estimator.function, "__wrapped__", None)
    if wrapped is None or not estimator.name.startswith("normalized("):
        return None
    return estimator.replace(function=wrapped)


def _found(report: Report) -> str:
    if report.verdict != "biased":
        return report.verdict
    angle = max(case.angle or 0 for case in report.cases if case.verdict == "biased")
    unless = f", but unbiased where {' or '.join(report.conditions)}" if report.conditions else ""
    return f"biased by up to {percent(report.relative_bias)} and {angle:.1f} degrees{unless}"
