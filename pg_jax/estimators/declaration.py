"""The catalogue by name, and when each entry is unbiased.

That is said once: the tests and the page "Which estimator?" both read it.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax._util.configured import Configured, configure
from pg_jax._util.labels import distinct_labels

Function = TypeVar("Function", bound=Callable[..., Any])

CATALOGUE: dict[str, Callable[..., Any]] = {}


@dataclasses.dataclass(frozen=True)
class Declaration:
    """An estimator is unbiased wherever all of these hold, and in general biased where one is broken.

    Attributes:
        weight: The weight on the score, in words.
        exact_critic: The critic must be exact.
        unless: Settings under which any critic will do after all.
        undiscounted: Gamma must be 1.
        never: It is biased under all conditions.
        min_batch: Smaller batches are refused.
        off_policy: It stays unbiased when another policy, which covers this one, acted.
        randomized: It uses `batch.key`.
        needs_q: It reads `batch.q_values`, and so needs discrete actions.
        objective: What it is meant for, if not the return: an objective in terms of its own settings.
        shared_start: The episodes that it compares must share a start.
        note: Anything else that a reader should know.
    """

    weight: str
    exact_critic: bool = False
    unless: tuple[tuple[str, Any], ...] = ()
    undiscounted: bool = False
    never: bool = False
    min_batch: int = 1
    off_policy: bool = False
    randomized: bool = False
    needs_q: bool = False
    note: str = ""
    objective: str | None = None
    shared_start: bool = False


def declare(weight: str, **conditions: Any) -> Callable[[Function], Function]:
    """Enters a built-in estimator in the catalogue, with its `Declaration` as `.declaration`."""

    def enter(function: Function) -> Function:
        function.declaration = Declaration(weight, **conditions)  # type: ignore[attr-defined]
        CATALOGUE[function.__name__] = function
        return function

    return enter


def as_estimator(estimator: Any) -> Configured:
    """An estimator with its settings, from a function, a `functools.partial` or a built-in's name."""
    if isinstance(estimator, str):
        estimator = CATALOGUE[checks.choice("estimator", estimator, CATALOGUE)]
    return configure(estimator)


def several(estimators: Any) -> list[Any]:
    """One estimator, or an iterable of them, as a list."""
    is_one = isinstance(estimators, str) or not hasattr(estimators, "__iter__")
    return [estimators] if is_one else list(estimators)


def labelled(estimators: Any) -> dict[str, Configured]:
    """One estimator, several, or a dictionary of them, by label."""
    if isinstance(estimators, Mapping):
        found = {str(label): as_estimator(each) for label, each in estimators.items()}
    else:
        listed = [as_estimator(each) for each in several(estimators)]
        found = dict(zip(distinct_labels(listed), listed))
    if not found:
        raise InputError("This needs at least one estimator.")
    return found
