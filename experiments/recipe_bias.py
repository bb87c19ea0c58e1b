"""The worst relative bias, and the widest angle, on the battery that each recipe's own settings bring."""

from benchmarks.timing import table

import pg_jax as pg


def worst(recipe, **settings):
    report = pg.verify(recipe, **settings)
    if report:
        return "unbiased"
    # Normalised weights have no scale to be right or wrong about.
    size = "any scale" if report.relative_bias > 100 else f"{report.relative_bias:.0%}"
    return f"{size}, {max(case.angle or 0 for case in report.cases):.1f}°"


def row(recipe):
    exact = {"critic": "exact"}
    return [recipe.name, worst(recipe), worst(recipe, **exact), worst(recipe, discount_steps=True, **exact)]


recipes = [pg.reinforce(), pg.a2c(), pg.ppo(), pg.trpo(), pg.impala()]
table(["Recipe", "As it is", "With an exact critic", "And with `discount_steps=True`"], map(row, recipes))
