"""Checking an estimator's mean against the exact gradient, and comparing estimators with each other."""
