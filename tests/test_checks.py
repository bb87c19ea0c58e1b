import functools

import jax
import pytest

import pg_jax as pg
from pg_jax._util import checks


@pytest.mark.parametrize("typed", [500_000, 5e5, "5e5", "500_000", " 500000\r\n", "5E5"])
def test_counts_as_people_type_them(typed):
    assert checks.count("steps", typed) == 500_000


@pytest.mark.parametrize("typed", [1.5, "many", float("nan"), float("inf"), True, 0, "500,000", None])
def test_what_is_no_count_is_refused_by_name(typed):
    with pytest.raises(pg.InputError, match="steps must be"):
        checks.count("steps", typed)


def test_names_ignore_case_and_suggest_the_nearest():
    assert pg.make_env("cartpole-V1").name == "CartPole-v1"
    with pytest.raises(pg.InputError, match="Did you mean 'CartPole-v1'"):
        pg.make_env("CartPol")
    with pytest.raises(pg.InputError, match="Did you mean 'reward_to_go'"):
        pg.reinforce("rewards_to_go")


def test_float_settings_are_leaves_and_others_are_static():
    def estimator(batch, *, lam=0.9, n=3, name="x"):
        return lam, n, name

    configured = pg.configure(functools.partial(estimator, lam=1), n="4")
    assert jax.tree.leaves(configured) == [1.0]
    assert configured(None) == (1.0, 4, "x")
    assert jax.tree.structure(configured) == jax.tree.structure(pg.configure(estimator, n=4))
    with pytest.raises(pg.InputError, match="Did you mean 'lam'"):
        pg.configure(estimator, lamb=0.5)
