"""Each built-in's declaration, confirmed by `verify` both ways."""

import functools
import re
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

import pg_jax as pg
from pg_jax._util.precision import float64
from pg_jax._util.trees import flatten
from pg_jax.estimators import CATALOGUE, dice_objective
from pg_jax.estimators.application import needs_whole_episodes

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@functools.cache
def all_cases(name):
    # Sampling keys is slow, and one critic that completes returns is enough to show them sound.
    keywords = {"critic": "wrong"} if CATALOGUE[name].declaration.randomized else {}
    declared, settings = CATALOGUE[name].declaration, pg.configure(CATALOGUE[name]).settings
    if declared.objective:
        keywords["objective"] = re.sub(
            r"(?<=\()\w+", lambda found: str(settings[found[0]]), declared.objective
        )
    if declared.shared_start:
        keywords["group_size"] = declared.min_batch
    report = pg.verify(name, off_policy=True, behind=(), **keywords)
    return report, report.cases + report.other_cases


def kinds_of(name):
    if CATALOGUE[name].declaration.shared_start:
        return {"groups"}
    return {"whole episodes"} | (
        set() if needs_whole_episodes(pg.configure(CATALOGUE[name])) else {"segments"}
    )


def broken_conditions(declared, case):
    broken = {
        "never": declared.never,
        "exact_critic": declared.exact_critic and case.critic != "exact",
        "undiscounted": declared.undiscounted and case.gamma != 1,
        "on_policy": case.off_policy and not declared.off_policy,
    }
    return {name for name, is_broken in broken.items() if is_broken}


def conditions_declared(estimator):
    declared, settings = estimator.declaration, pg.configure(estimator).settings
    waived = any(settings[name] == value for name, value in declared.unless)
    return type(declared)(**{**vars(declared), "exact_critic": declared.exact_critic and not waived})


@pytest.mark.parametrize("name", CATALOGUE)
def test_unbiased_under_its_conditions(name):
    declared = conditions_declared(CATALOGUE[name])
    report, cases = all_cases(name)
    met = [case for case in cases if not broken_conditions(declared, case)]
    assert {case.kind for case in met} == (set() if declared.never else kinds_of(name))
    assert min(case.batch_size for case in cases) == declared.min_batch
    assert {case.method for case in cases} == {"sampling" if declared.randomized else "enumeration"}
    for case in met:
        if declared.randomized:
            assert case.verdict == "unbiased" if case in report.cases else case.verdict != "biased"
        elif declared.shared_start:
            # A maximum can leave a small gradient of returns that are large, and rounded to their own size.
            found = case.evidence
            assert found.bias < 1e-12 * found.unit + 2 * np.finfo(float).eps * found.magnitude, case
        else:
            assert case.relative_bias < 1e-12, case


@pytest.mark.parametrize("name", CATALOGUE)
def test_biased_where_any_one_condition_is_broken(name):
    declared = conditions_declared(CATALOGUE[name])
    _, cases = all_cases(name)
    for condition in set().union(*(broken_conditions(declared, case) for case in cases)):
        besides = {"never"} if declared.never else set()
        alone = [case for case in cases if broken_conditions(declared, case) == {condition} | besides]
        assert {case.kind for case in alone if case.verdict == "biased"} == kinds_of(name), condition


@pytest.mark.parametrize("name", [name for name, each in CATALOGUE.items() if each.declaration.unless])
def test_the_setting_that_waives_the_exact_critic(name):
    for setting, value in CATALOGUE[name].declaration.unless:
        assert pg.verify(pg.configure(CATALOGUE[name], **{setting: value})).relative_bias < 1e-12
        assert pg.verify(pg.configure(CATALOGUE[name], **{setting: value / 2})).conditions == (
            "the critic is exact",
        )


def test_best_of_k_is_biased_where_the_episodes_do_not_share_a_start():
    mdp = pg.exact.random_mdp(num_states=2, num_actions=2, horizon=1)
    assert pg.verify("best_of_k", mdp, objective="best_of(2)", group_size=3)
    assert pg.verify("best_of_k", mdp, objective="best_of(2)", batch_size=3).verdict == "biased"


def test_the_forms_on_outcomes():
    mdp = pg.exact.random_mdp(num_states=3, num_actions=2, num_outcomes=2, num_terminal=1, horizon=2)
    for name, scale in {
        "leave_one_out": 1,
        "token_ratio": 1,
        "truncated_ratio": 1,
        "batch_mean": 2 / 3,
    }.items():
        report = pg.verify(
            pg.configure(CATALOGUE[name], outcome=True), mdp, group_size=3, critic="zero", behind=()
        )
        np.testing.assert_allclose(report.mean, scale * report.gradient, atol=1e-14)
    assert not pg.verify(pg.configure(CATALOGUE["sequence_ratio"], per_step=True), mdp, up_to_scale=True)
    assert not pg.verify(pg.configure(CATALOGUE["sequence_ratio"], clip=0.2), mdp, off_policy=True)


def test_needs_q_is_declared_by_those_that_read_q():
    mdp = pg.exact.random_mdp(num_states=2, num_actions=2, horizon=2)
    for name, estimator in CATALOGUE.items():
        if estimator.declaration.needs_q:
            with pytest.raises(pg.InputError, match="q_values"):
                pg.verify(name, mdp, critic=np.ones(2))
        else:
            assert (
                pg.verify(name, mdp, critic=np.ones(2), behind=()).method == "sampling"
            ) == estimator.declaration.randomized


def test_per_parameter_baseline_is_unbiased():
    estimator = pg.configure(pg.estimators.optimal_baseline, per_parameter=True)
    assert pg.verify(estimator, batch_size=3).relative_bias < 1e-12


def test_vtrace_is_biased_off_policy_even_unclipped():
    unclipped = pg.configure(pg.estimators.vtrace, rho_clip=1e9, c_clip=1e9)
    report = pg.verify(unclipped, critic="exact", off_policy=True)
    assert report.conditions == ("the episodes are on-policy",)


def test_dice_hessian_is_the_exact_one():
    mdp = pg.exact.random_mdp(3, num_states=3, num_actions=2, num_terminal=1, horizon=3)
    rng = np.random.default_rng(0)
    params = rng.normal(size=(3, 2))

    @pg.gradient_estimator
    def hessian_times(batch, policy, params, *, direction=params):
        first = jax.grad(functools.partial(dice_objective, batch, policy))
        return jax.jvp(first, (params,), (direction,))[1]

    direction = rng.normal(size=(3, 2))
    estimator = pg.configure(hessian_times, direction=direction)
    found = pg.verify(estimator, mdp, pg.table_policy, params, gamma=0.8, batch_size=1).mean
    with float64():
        objective = functools.partial(pg.exact.objective, mdp, pg.table_policy, gamma=0.8)
        hessian = np.asarray(jax.jit(jax.hessian(objective))(params)).reshape(6, 6)
    assert np.abs(hessian).max() > 1e-2
    np.testing.assert_allclose(flatten(found), hessian @ direction.ravel(), atol=1e-13)


def test_the_docs_page_is_current():
    script = runpy.run_path(str(ROOT / "experiments" / "which_estimator.py"))
    page = script["PAGE"].read_text(encoding="utf-8")
    assert script["with_table"](page) == page, "Run python experiments/which_estimator.py"
    assert all(f"| `{name}` |" in page for name in CATALOGUE)
