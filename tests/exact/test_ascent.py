import numpy as np
import optax
import pytest

import pg_jax as pg

CORRIDOR = (pg.exact.short_corridor(), pg.table_policy, np.log([[0.8, 0.2]]))


@pytest.mark.parametrize("keywords", [{"learning_rate": 0.05}, {"learning_rate": 0.2, "natural": True}])
def test_reaches_the_best_policy_of_the_short_corridor(keywords):
    params, curve = pg.exact.ascend(*CORRIDOR, gamma=1, updates=60, **keywords)
    assert curve.shape == (61,)
    assert curve[[0, -1]] == pytest.approx([-22.5, -11.656854], abs=1e-6)
    assert 1 / (1 + np.exp(params[0, 0] - params[0, 1])) == pytest.approx(2 - 2**0.5, abs=1e-6)


def test_one_step_is_the_gradient_or_the_optimizers():
    slope = pg.exact.gradient(*CORRIDOR, gamma=1)
    plain = pg.exact.ascend(*CORRIDOR, gamma=1, learning_rate=0.01, updates=1)
    np.testing.assert_allclose(plain.params, CORRIDOR[2] + 0.01 * slope, rtol=1e-14)
    for keywords in ({"optimizer": optax.adam(0.01)}, {"optimizer": optax.adam, "learning_rate": 0.01}):
        adam = pg.exact.ascend(*CORRIDOR, gamma=1, updates=1, **keywords)
        np.testing.assert_allclose(adam.params, CORRIDOR[2] + 0.01 * np.sign(slope), rtol=1e-8)
    with pytest.raises(pg.InputError, match="own learning rate"):
        pg.exact.ascend(*CORRIDOR, gamma=1, learning_rate=0.1, optimizer=optax.adam(0.01))


def test_improves_on_lqg():
    lqg = pg.LQG()
    curve = pg.exact.ascend(
        lqg, lqg.policy, lqg.init_params(), gamma=0.9, learning_rate=0.003, updates=20
    ).objective
    assert (np.diff(curve) > 0).all()
