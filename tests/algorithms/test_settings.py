import functools
import math

import jax.numpy as jnp
import pytest

import pg_jax as pg
from pg_jax.algorithms.recipes import RECIPES

MEANINGFUL_INFINITIES = {"max_grad_norm", "clip", "estimator.rho_clip", "estimator.c_clip"}


@pytest.mark.parametrize("recipe", RECIPES.values())
def test_a_setting_is_finite_unless_infinity_turns_it_off(recipe):
    algorithm = recipe()
    floats = [name for name, value in algorithm.settings().items() if isinstance(value, float)]
    assert "learning_rate" in floats
    for name in floats + [name for name in algorithm.settings() if name == "critic.learning_rate"]:
        refused = [math.nan, -math.inf] + ([] if name in MEANINGFUL_INFINITIES else [math.inf, "inf", 1e39])
        for value in refused:
            with pytest.raises(pg.InputError, match=name.rpartition(".")[2]):
                algorithm.with_settings({name: value})
        if name in MEANINGFUL_INFINITIES:
            assert algorithm.with_settings({name: math.inf}).settings()[name] == math.inf


@pytest.mark.parametrize(
    "make",
    [
        lambda: pg.ppo(**{"estimator.lam": -3}),
        lambda: pg.a2c(**{"critic.lam": 1.5}),
        lambda: pg.a2c(functools.partial(pg.estimators.gae, lam=jnp.float32(2))),
        lambda: pg.a2c("n_step", **{"estimator.n": 0}),
        lambda: pg.a2c("n_step", **{"estimator.n": 2.5}),
        lambda: pg.impala(**{"estimator.rho_clip": -1}),
        lambda: pg.a2c(critic=pg.Critic(learning_rate=math.inf)),
        lambda: pg.sweep(pg.a2c(), "CartPole-v1", steps=512, seeds=1, grid={"estimator.lam": [0.5, 7, 0.9]}),
        lambda: pg.sweep(pg.a2c(), "CartPole-v1", steps=512, seeds=1, grid={"learning_rate": [1, math.inf]}),
    ],
)
def test_a_built_in_refuses_a_setting_out_of_range(make):
    with pytest.raises(pg.InputError, match="must be"):
        make()


def test_the_settings_of_your_own_estimator_have_no_range():
    def own(batch, *, lam: float = 0.5):
        return lam * batch.reward

    for lam in (-3, math.inf):
        assert pg.a2c(own, **{"estimator.lam": lam}).estimator.settings == {"lam": lam}
