"""Writes the table in docs/which-estimator.md from the built-in estimators' declarations."""

import re
from pathlib import Path

from pg_jax.estimators import CATALOGUE

PAGE = Path(__file__).parents[1] / "docs" / "which-estimator.md"


def when_unbiased(declared):
    if declared.never:
        return "never"
    waivers = "".join(f", or `{name}={value:g}`" for name, value in declared.unless)
    conditions = [f"exact critic{waivers}"] * declared.exact_critic + ["`gamma=1`"] * declared.undiscounted
    return (" and ".join(conditions) or "always") + ("; off-policy too" if declared.off_policy else "")


def needs(declared):
    parts = ["a Q critic, discrete actions"] * declared.needs_q + ["`batch.key`"] * declared.randomized
    return ", ".join(parts + [f"B >= {declared.min_batch}"] * (declared.min_batch > 1))


def table():
    rows = [["Estimator", "Weight on `psi_t`", "Unbiased", "Needs", "Note"], ["---"] * 5]
    by_trust = sorted(
        CATALOGUE.items(),
        key=lambda item: (
            item[1].declaration.never,
            item[1].declaration.undiscounted,
            item[1].declaration.exact_critic,
        ),
    )
    for name, estimator in by_trust:
        declared = estimator.declaration
        rows.append([f"`{name}`", declared.weight, when_unbiased(declared), needs(declared), declared.note])
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |\n" for row in rows)


def with_table(page):
    """`page` with a current table in place of the one that lists the estimators."""
    return re.sub(r"^\| Estimator \|.*\n(\|.*\n)*", lambda _: table(), page, count=1, flags=re.MULTILINE)


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
