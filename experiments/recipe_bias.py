"""The worst relative bias, and the widest angle, that each recipe has on the battery's fixed cases."""

from benchmarks.timing import table

import pg_jax as pg


def worst(recipe, **settings):
    report = pg.verify(recipe, budget=0, **settings)
    if report:
        return "unbiased"
    return f"{report.relative_bias:.0%}, {max(case.angle or 0 for case in report.cases):.1f}°"


def row(recipe):
    exact = {"critic": "exact"}
    return [recipe.name, worst(recipe), worst(recipe, **exact), worst(recipe, discount_steps=True, **exact)]


recipes = [pg.reinforce(), pg.a2c(), pg.ppo(), pg.trpo(), pg.impala()]
table(["Recipe", "As it is", "With an exact critic", "And with `discount_steps=True`"], map(row, recipes))
