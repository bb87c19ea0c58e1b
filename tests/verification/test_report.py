"""What a report says, and what `verify` refuses."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pg_jax as pg
from pg_jax.estimators import reward_to_go
from pg_jax.networks import Linear
from pg_jax.verification.problems.parameters import perturbed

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
    assert {case.batch_size for case in cases} == {1, 2, 3, 8, 16, 64}
    assert len({case.gamma for case in cases}) > 5 and any(case.gamma == 1 for case in cases)
    assert max(case.mdp.horizon or 0 for case in cases) > 128
    fixed = [case for case in cases if not case.world.is_extra]
    assert all(np.ptp(case.world.probs[:3], axis=1).min() > 0.03 for case in fixed)
    assert min(np.linalg.norm(case.evidence.gradient) / case.evidence.size for case in fixed) > 0.1
    assert min(case.world.acting_probs[case.world.acting_probs > 0].min() for case in cases) < 1e-6


def test_the_search_is_seeded_and_grows_with_its_budget():
    def searched(**keywords):
        report = pg.verify("reward_to_go", critic="zero", **keywords)
        return [case.variance for case in report.cases if case.name.startswith("random")]

    usual = searched()
    assert searched(budget=0) == [] and len(searched(budget="3")) == 3 * len(usual)
    assert searched() == usual and not set(searched(seed=1)) & set(usual)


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


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (lambda b: undefined, NameError),  # noqa: F821
        (lambda b: b.reward.reshape(-1, 2)[3] + jnp.ones(3), (TypeError, ValueError)),
        (lambda b: jnp.einsum("tb,t", b.reward, jnp.ones(7)), ValueError),
        (lambda b: int("two"), ValueError),
        (lambda b: float(b.gamma), pg.InputError),
    ],
)
def test_a_fault_at_some_batch_sizes_is_raised_and_not_skipped(fault, error):
    with pytest.raises(error):
        pg.testing.assert_unbiased(lambda b: fault(b) if b.reward.shape[1] in (1, 3) else reward_to_go(b))


def test_a_condition_that_is_a_coincidence_is_not_printed():
    def breaks_at_time_one(b):
        return b.step_weight * pg.backward_sum(b.reward, b.discount * b.continues * (b.time != 1))

    report = pg.verify(pg.whole_episodes(breaks_at_time_one))
    assert (report.verdict, report.conditions) == ("biased", ())


def test_a_loss_that_ends_in_a_mean_has_a_stray_factor_and_the_right_direction():
    @pg.gradient_estimator
    def mean_loss(batch, policy, params):
        def objective(params):
            log_prob = jax.vmap(jax.vmap(lambda obs, action: policy(params, obs).log_prob(action)))
            return (batch.valid * reward_to_go(batch) * log_prob(batch.obs, batch.action)).mean()

        return jax.grad(objective)(params)

    assert pg.verify(mean_loss).mistakes == ("a stray factor 1/T",)
    report = pg.verify(mean_loss, MDP, up_to_scale=True)
    assert report and report.scale == pytest.approx(1 / 3)
    assert "unbiased up to scale" in str(report) and "The scale is 0.3333" in str(report)


@pytest.mark.parametrize("keywords", [{}, {"method": "sampling", "episodes": 100_000, "critic": "zero"}])
def test_up_to_scale_passes_positive_multiples_alone(keywords):
    def check(estimator):
        return pg.verify(estimator, MDP, gamma=0.5, up_to_scale=True, **keywords).verdict

    def times(batch, *, factor=1.0):
        return factor * reward_to_go(batch)

    assert [check(pg.configure(times, factor=x)) for x in (40, -1)] == ["unbiased", "biased"]
    assert check(pg.configure(times, factor=0)) != "unbiased" and check(pg.returns) == "biased"


def test_a_sampled_pass_names_the_bias_that_it_ruled_out():
    report = pg.verify("batch_mean", MDP, critic="zero", batch_size=64, method="sampling")
    heading = str(report).splitlines()[0]
    assert report.ruled_out > 1 / 64
    assert report.verdict == "biased" or f"unbiased to within {100 * report.ruled_out:.3g}%" in heading


def test_the_heading_names_what_was_checked():
    assert str(pg.verify("baseline", MDP)).splitlines()[0].endswith("on whole episodes at B = 2")
    assert str(pg.verify("baseline", MDP, num_steps=2)).splitlines()[0].endswith("on segments at B = 2")


def test_a_wrong_shape_at_one_batch_size_is_an_error_and_no_refusal():
    with pytest.raises(pg.InputError, match=r"must be \[T, B\]"):
        pg.verify(lambda batch: jnp.squeeze(reward_to_go(batch)))


def test_tolerance_is_on_the_relative_bias():
    def estimator(batch, *, factor=1.001):
        return factor * reward_to_go(batch)

    assert pg.verify(estimator, MDP, tolerance="1.1e-3").verdict == "unbiased"
    assert pg.verify(estimator, MDP, tolerance=0.9e-3).verdict == "biased"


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
        (("td",), {"batch_size": 5000}, "cannot list"),
        (("td",), {"tolerance": float("nan")}, "tolerance"),
        (("td",), {"method": "sampling"}, "pass an mdp"),
        (("td", None, pg.table_policy), {}, "own policy"),
        (("td",), {"behaviour": np.zeros(2)}, "own policy"),
        (("td",), {"budget": -1}, "budget"),
        (("td", MDP), {"budget": 2}, "episodes="),
        (("td", MDP), {"num_steps": 0}, "num_steps"),
        (("td", MDP), {"behaviour": np.zeros(2)}, r"behaviour.*\(3, 2\)"),
        (("td", MDP), {"behaviour": np.full((3, 2), np.nan)}, "behaviour holds NaN"),
        ((pg.whole_episodes("td"), MDP), {"num_steps": 2}, "marked with pg.whole_episodes"),
        ((pg.dqn(),), {}, "policy-gradient recipe"),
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


@pytest.mark.parametrize("shape", [(400, 4), (4, 400), (100, 100)])
def test_noise_moves_a_layer_as_far_whichever_way_its_kernel_lies(shape):
    inputs, outputs = shape
    layer, x = Linear(outputs), np.random.default_rng(0).normal(size=(500, inputs))
    zeros = jax.tree.map(np.zeros_like, layer.init(jax.random.key(0), x[0]))
    moved = layer.apply(perturbed(zeros, 0, 1.0), x)
    # A unit spread from the kernel, and 0.3 from the bias.
    assert np.sqrt(np.mean(moved**2)) == pytest.approx(np.hypot(1, 0.3), rel=0.15)


@pytest.mark.parametrize("horizon", [1, 2])
def test_mistakes_with_the_same_mean_at_one_size_are_told_apart(horizon):
    mdp = MDP.replace(horizon=horizon)
    assert pg.verify("batch_mean", mdp).mistakes == ("own sample in the baseline",)
    halved = pg.verify(lambda b: reward_to_go(b) / b.reward.shape[2 - horizon], mdp)
    assert halved.mistakes == (["divided by the batch size again", "a stray factor 1/T"][horizon - 1],)
