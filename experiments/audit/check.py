"""`Check`: one row of the audit."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Check(NamedTuple):
    """`pg.verify(estimator, **question)`. If that is biased, `calculation` must give the same mean."""

    name: str
    estimator: Any
    question: dict[str, Any]
    calculation: Callable | None = None
