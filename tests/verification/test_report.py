"""What a report says, and what `verify` refuses."""

import json

import jax.numpy as jnp
import numpy as np
import pytest

import pg_jax as pg
from pg_jax.estimators import reward_to_go

MDP = pg.exact.random_mdp(1, num_states=3, num_actions=2, num_terminal=1, horizon=3)


def test_every_critic_and_target_is_shown_but_only_the_chosen_count():
    report = pg.verify("gae", critic="exact")
    assert report.verdict == "unbiased"
    assert {(case.critic, case.time_limit) for case in report.cases} == {("exact", "terminal")}
    assert len({(case.critic, case.time_limit) for case in report.other_cases}) == 5
    rows = [line for line in str(report).splitlines() if line.startswith(("  zero", "  exact", "  wrong"))]
    assert [row.count("biased by") for row in rows] == [2, 0, 2]


def test_the_battery_is_awkward():
    cases = pg.verify("reward_to_go").cases
    assert {case.batch_size for case in cases} == {1, 2, 3}
    assert len({case.gamma for case in cases}) > 5 and any(case.gamma == 1 for case in cases)
    assert max(case.mdp.horizon or 0 for case in cases) > 128
    assert all(np.ptp(case.world.probs[:3], axis=1).min() > 0.03 for case in cases)
    assert min(np.linalg.norm(case.evidence.gradient) / case.evidence.size for case in cases) > 0.1


def test_smallest_failing_case_runs_again():
    case = pg.verify("undiscounted_steps").smallest_failing_case
    assert case.rerun().relative_bias == case.relative_bias
    assert case.rerun(reward_to_go).verdict == "unbiased"
    keywords = {name: getattr(case, name) for name in ("gamma", "batch_size", "critic", "time_limit")}
    by_hand = pg.verify("undiscounted_steps", case.mdp, case.policy, case.params, **keywords)
    assert by_hand.relative_bias == pytest.approx(case.relative_bias)
    assert pg.verify("reward_to_go").smallest_failing_case is None


def test_scale_and_direction_make_up_the_bias():
    report = pg.verify("td", MDP, critic="wrong")
    across = report.scale * np.tan(np.radians(report.angle))
    assert np.hypot(report.scale - 1, across) == pytest.approx(report.relative_bias)


@pytest.mark.parametrize("keywords", [{}, {"method": "sampling", "episodes": 400}])
@pytest.mark.parametrize("bad", [jnp.nan, jnp.inf])
def test_a_non_finite_estimate_is_biased_and_still_plain_data(bad, keywords):
    report = pg.verify(lambda batch: jnp.where(batch.time == 2, bad, reward_to_go(batch)), MDP, **keywords)
    assert (report.verdict, report.relative_bias) == ("biased", np.inf)
    assert "not finite" in str(report)
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["relative_bias"] is None


def test_a_name_stays_text_in_a_notebook():
    def estimator(batch):
        return reward_to_go(batch)

    estimator.__name__ = "<b>a & b</b>"
    assert "&lt;b&gt;a &amp; b&lt;/b&gt;" in pg.verify(estimator, MDP)._repr_html_()


def test_a_refused_batch_size_is_skipped_and_named():
    report = pg.verify("leave_one_out")
    assert report.verdict == "unbiased"
    assert "Skipped B = 1" in str(report) and "at least 2" in report.skipped[0]
    with pytest.raises(pg.InputError, match="at least 2"):
        pg.verify("leave_one_out", batch_size=1)


def test_an_estimator_that_always_fails_raises_its_own_error():
    with pytest.raises(AttributeError, match="rewards"):
        pg.verify(lambda batch: batch.rewards)


def test_a_wrong_shape_at_one_batch_size_is_an_error_and_no_refusal():
    with pytest.raises(pg.InputError, match=r"must be \[T, B\]"):
        pg.verify(lambda batch: jnp.squeeze(reward_to_go(batch)))


def test_tolerance_is_on_the_relative_bias():
    def estimator(batch, *, factor=1.001):
        return factor * reward_to_go(batch)

    assert pg.verify(estimator, MDP, tolerance="1.1e-3").verdict == "unbiased"
    assert pg.verify(estimator, MDP, tolerance=0.9e-3).verdict == "biased"


def test_a_recipe_is_checked_under_its_own_settings():
    report = pg.verify(pg.ppo())
    assert report.verdict == "biased"
    assert {(case.gamma, case.time_limit) for case in report.cases} == {(0.99, "bootstrap")}
    for source in (
        "discount_steps=False (missing gamma^t), alone: biased",
        "Normalising",
        "gae, alone",
        "clipping",
    ):
        assert any(source in note for note in report.notes)
    assert pg.verify(pg.reinforce()).verdict == "unbiased"
    assert pg.verify(pg.reinforce(discount_steps=False)).mistakes == ("missing gamma^t",)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (("reward_togo",), {}, "Did you mean 'reward_to_go'"),
        ((3,), {}, "needs an estimator"),
        (("td",), {"gamma": 1.5}, "gamma"),
        (("td",), {"critic": "exakt"}, "Did you mean 'exact'"),
        (("td",), {"critic": np.zeros(4)}, "pass that mdp"),
        (("td",), {"time_limit": "never"}, "time_limit"),
        (("td",), {"batch_size": 0}, "batch_size"),
        (("td",), {"batch_size": 50}, "cannot list"),
        (("td",), {"tolerance": float("nan")}, "tolerance"),
        (("td",), {"method": "sampling"}, "pass an mdp"),
        (("td", None, pg.table_policy), {}, "own policy"),
        (("td", MDP), {"critic": np.zeros(7)}, "shape"),
        (("td", MDP), {"critic": np.full(3, np.nan)}, "critic"),
        (("td", MDP, lambda params, obs: params), {}, "needs its params"),
        (("td", MDP, None, np.zeros((2, 2))), {}, r"\(3, 2\)"),
        (("td", MDP, pg.table_policy, np.zeros((3, 2), int)), {}, "floating-point"),
        (("td", pg.exact.random_mdp()), {"gamma": 1}, "never end"),
    ],
)
def test_bad_input_names_its_cause(arguments, keywords, message):
    with pytest.raises(pg.InputError, match=message):
        pg.verify(*arguments, **keywords)
