"""Checking an estimator's mean against the exact gradient, and comparing estimators with each other."""

from pg_jax.verification.case import Case
from pg_jax.verification.comparing import compare
from pg_jax.verification.comparison import Comparison
from pg_jax.verification.report import Report
from pg_jax.verification.verifying import verify

__all__ = ["Case", "Comparison", "Report", "compare", "verify"]
