import functools
import json

import numpy as np
import pytest

import pg_jax as pg
from pg_jax.estimators import gae, reward_to_go

MDP = pg.exact.random_mdp(1, num_states=3, num_actions=2, num_terminal=1, horizon=3)


def test_exact_rows_are_those_of_verify():
    table = pg.compare(
        ["reward_to_go", gae, functools.partial(gae, lam=0.5), gae], MDP, batch_size=2, critic="wrong"
    )
    assert [row.estimator for row in table] == ["reward_to_go", "gae", "gae(lam=0.5)", "gae #2"]
    report, row = pg.verify(gae, MDP, batch_size=2, critic="wrong"), table["gae"]
    assert (row.method, row.variance_interval, row.bias_interval) == ("enumeration", None, None)
    assert (row.relative_bias, row.variance) == pytest.approx((report.relative_bias, report.variance))
    assert row.mse == pytest.approx(report.variance + np.sum((report.mean - report.gradient) ** 2))


def test_sampled_rows_share_batches_and_bracket_the_truth():
    estimators = {
        "built in": "reward_to_go",
        "<copy>": lambda b: reward_to_go(b),
        "twice": lambda b: 2 * reward_to_go(b),
        "mean": "batch_mean",
    }
    table = pg.compare(estimators, MDP, episodes=80_000)
    exact, copy, twice, mean = table
    assert [row.method for row in table] == ["recursion"] + 3 * ["sampling"]
    assert twice.variance == pytest.approx(4 * copy.variance, rel=1e-12)
    assert copy.variance_interval[0] < exact.variance < copy.variance_interval[1]
    assert copy.bias_interval[0] == 0 and twice.bias_interval[0] < 1 < twice.bias_interval[1]
    assert (mean.relative_bias, mean.bias_interval) == (pytest.approx(1 / 8), None)
    assert mean.bias_method == "formula" and "sampling; bias by formula" in str(table)

    assert json.loads(json.dumps(table.to_dict(), allow_nan=False))["rows"][1]["estimator"] == "<copy>"
    frame = table.to_pandas()
    assert frame.loc["<copy>", "variance_high"] == copy.variance_interval[1]
    assert frame.loc["built in", "variance_low"] == exact.variance and (frame["seconds"] > 0).all()
    assert "&lt;copy&gt;" in table._repr_html_() and "12.5%" in str(table)


def test_with_no_exact_gradient_there_are_only_variances():
    env = pg.make_env("Pendulum-v1", {"max_steps_in_episode": 10})
    table = pg.compare(["reward_to_go", "baseline"], env, episodes=2000)
    assert "no exact gradient" in str(table) and table.gradient_norm is None
    assert all(row.relative_bias is None and row.mse is None for row in table)
    assert table["baseline"].variance_interval[1] < table["reward_to_go"].variance_interval[0]


@pytest.mark.parametrize(
    ("estimators", "keywords", "message"),
    [
        ([], {}, "at least one"),
        ("gea", {}, "Did you mean 'gae'"),
        (["gae"], {"critic": "any"}, "one critic"),
        (["leave_one_out"], {"batch_size": 1}, "at least 2"),
    ],
)
def test_bad_input_names_its_cause(estimators, keywords, message):
    with pytest.raises(pg.InputError, match=message):
        pg.compare(estimators, MDP, **keywords)
