"""Writes the table in docs/which-estimator.md from the built-in estimators' declarations."""

import re
from pathlib import Path

from pg_jax import configure
from pg_jax.estimators import CATALOGUE
from pg_jax.estimators.application import needs_whole_episodes

PAGE = Path(__file__).parents[1] / "docs" / "which-estimator.md"


def when_unbiased(declared):
    aim = f", for `{declared.objective}`" if declared.objective else ""
    if declared.never:
        return "never" + aim
    waivers = "".join(f", or `{name}={value:g}`" for name, value in declared.unless)
    conditions = [f"exact critic{waivers}"] * declared.exact_critic + ["`gamma=1`"] * declared.undiscounted
    return (" and ".join(conditions) or "always") + ("; off-policy too" if declared.off_policy else "") + aim


def needs(estimator):
    declared = estimator.declaration
    parts = ["a Q critic, discrete actions"] * declared.needs_q + ["`batch.key`"] * declared.randomized
    parts += ["whole episodes"] * needs_whole_episodes(configure(estimator)) + [
        "groups"
    ] * declared.shared_start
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
        rows.append([f"`{name}`", declared.weight, when_unbiased(declared), needs(estimator), declared.note])
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |\n" for row in rows)


def with_table(page):
    """`page` with a current table in place of the one that lists the estimators."""
    return re.sub(r"^\| Estimator \|.*\n(\|.*\n)*", lambda _: table(), page, count=1, flags=re.MULTILINE)


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
