"""The worst relative bias on the battery that each recipe's own settings bring."""

from timing import table

import pg_jax as pg


def worst(recipe, **settings):
    report = pg.verify(recipe, **settings)
    return "unbiased" if report else f"{report.relative_bias:.0%}"


def row(recipe):
    exact = {"critic": "exact"}
    return [recipe.name, worst(recipe), worst(recipe, **exact), worst(recipe, discount_steps=True, **exact)]


recipes = [pg.reinforce(), pg.a2c(), pg.ppo(), pg.trpo(), pg.impala()]
table(["Recipe", "As it is", "With an exact critic", "And with `discount_steps=True`"], map(row, recipes))
