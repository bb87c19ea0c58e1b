"""For your own pytest suite."""

from typing import Any

from pg_jax.verification.reporting.report import Report
from pg_jax.verification.verify import verify


def assert_unbiased(estimator: Any, *args: Any, **keywords: Any) -> Report:
    """Raises `AssertionError`, with the report as its message, unless `verify` says "unbiased".

    It takes the arguments of `verify`, and returns the report. "inconclusive" fails too.
    """
    __tracebackhide__ = True
    report = verify(estimator, *args, **keywords)
    if report.verdict != "unbiased":
        raise AssertionError(str(report))
    return report
