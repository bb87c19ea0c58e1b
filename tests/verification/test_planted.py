"""The battery's whole episodes against planted bugs, and against sound estimators that look wrong."""

import jax
import jax.numpy as jnp
import pytest

import pg_jax as pg
from pg_jax.batch import next_row
from pg_jax.estimators import gae, leave_one_out, reward_to_go

pytestmark = pytest.mark.slow

MISSING_DISCOUNT, OWN_SAMPLE = "missing gamma^t", "own sample in the baseline"
TIME_LIMIT, SEES_ACTION = "time limit taken for an ending", "baseline that sees the action"


def onward(b):
    return b.discount * b.continues


def less(baseline):
    return lambda b: b.step_weight * (pg.returns(b) - baseline(b))


def window(steps):
    def estimator(b):
        lag = jnp.arange(len(b.reward)) - jnp.arange(len(b.reward))[:, None]
        return b.step_weight * (jnp.where((lag >= 0) & (lag < steps), b.gamma ** jnp.abs(lag), 0) @ b.reward)

    return estimator


def wrong_divisor_from_three(b):
    to_go = pg.returns(b)
    return b.step_weight * to_go * 2 / max(to_go.shape[1], 2)


def gae_that_stops_at_the_limit(b):
    delta = b.reward + b.gamma * b.continues * b.next_value - b.value
    return b.step_weight * pg.backward_sum(delta, 0.9 * onward(b))


def forgets_to_add_back(b):
    return b.step_weight * (pg.returns(b) - b.q)


@pg.gradient_estimator
def leaks_through_the_baseline(b, policy, params):
    def loss(params):
        distribution = jax.vmap(jax.vmap(lambda obs: policy(params, obs)))(b.obs)
        advantage = pg.returns(b) - 0.1 * distribution.entropy()
        return jnp.sum(b.valid * b.step_weight * distribution.log_prob(b.action) * advantage)

    return jax.tree.map(lambda x: x / b.reward.shape[1], jax.grad(loss)(params))


# name: estimator, keywords, the known mistakes that it is, and a condition under which it is unbiased
BUGS = {
    "no gamma^t": (pg.returns, {}, [MISSING_DISCOUNT], "gamma = 1"),
    "no gamma^t in GAE": (lambda b: gae(b) / b.step_weight, {"critic": "exact"}, [MISSING_DISCOUNT], None),
    "gamma^t twice": (lambda b: b.step_weight * reward_to_go(b), {}, ["gamma^t applied twice"], "gamma = 1"),
    "gamma^(t+1)": (lambda b: b.gamma * reward_to_go(b), {}, [], "gamma = 1"),
    "gamma typed in": (lambda b: 0.99**b.time * pg.returns(b), {}, [], None),
    "returns undiscounted": (lambda b: b.step_weight * pg.backward_sum(b.reward, b.continues), {}, [], None),
    "reward a step late": (lambda b: reward_to_go(b.replace(reward=next_row(b.reward))), {}, [], None),
    "own reward left out": (less(lambda b: b.reward), {}, [SEES_ACTION], None),
    "summed forward": (lambda b: b.step_weight * pg.forward_sum(b.reward, b.gamma), {}, [], None),
    "last reward lost": (lambda b: reward_to_go(b.replace(reward=b.reward * ~b.terminated)), {}, [], None),
    "mean of G_0": (less(lambda b: pg.returns(b)[0].mean()), {}, [OWN_SAMPLE], None),
    "next state's baseline": (less(lambda b: b.next_value), {}, [SEES_ACTION], "the critic is zero"),
    "Q not added back": (forgets_to_add_back, {}, [SEES_ACTION], "the critic is zero"),
    "bonus for one action": (less(lambda b: 0.01 * b.action), {}, [SEES_ACTION], None),
    "third action ignored": (lambda b: reward_to_go(b) * (b.action < 2), {}, [], None),
    "mean over steps": (lambda b: reward_to_go(b) * b.valid.shape[1] / b.valid.sum(), {}, [], None),
    "over B again": (
        lambda b: reward_to_go(b) / b.reward.shape[1],
        {},
        ["divided by the batch size again"],
        "B = 1",
    ),
    "sign": (lambda b: -reward_to_go(b), {}, ["wrong sign"], None),
    "a thousandth of a percent": (lambda b: 1.00001 * reward_to_go(b), {}, [], None),
    "half precision": (lambda b: reward_to_go(b).astype(jnp.bfloat16), {}, [], None),
    "negative rewards lost": (
        lambda b: reward_to_go(b.replace(reward=jnp.maximum(b.reward, 0))),
        {},
        [],
        None,
    ),
    "clipped at 100,000": (
        lambda b: jnp.clip(reward_to_go(b), -1e5, 1e5),
        {},
        [],
        "rewards are within ±10,000",
    ),
    "tiny rewards dropped": (
        lambda b: reward_to_go(b.replace(reward=jnp.where(jnp.abs(b.reward) < 1e-5, 0, b.reward))),
        {},
        [],
        "rewards are not tiny",
    ),
    "window of 128 steps": (window(128), {}, [], "episodes have at most 4 steps"),
    "long episodes, in pairs": (
        lambda b: leave_one_out(b) * (b.time < 64),
        {},
        [],
        "episodes have at most 4 steps",
    ),
    "only at B = 3": (wrong_divisor_from_three, {}, [], "B <= 2"),
    "critic's tail unread": (
        gae_that_stops_at_the_limit,
        {"critic": "exact", "time_limit": "bootstrap"},
        [TIME_LIMIT],
        "the critic is exact and no time limit is met",
    ),
    "padding leaks": (
        lambda b: reward_to_go(
            b.replace(reward=b.reward + 0.1 * ~b.valid, valid=b.valid | True, terminated=b.terminated & False)
        ),
        {},
        [],
        None,
    ),
    "baseline not detached": (leaks_through_the_baseline, {}, [], None),
    "dropout not rescaled": (
        lambda b: reward_to_go(b) * jax.random.bernoulli(b.key, 0.8, b.reward.shape),
        {"critic": "zero"},
        [],
        None,
    ),
}


@pytest.mark.parametrize("name", BUGS)
def test_planted_bug_is_biased_and_diagnosed(name):
    estimator, keywords, mistakes, condition = BUGS[name]
    report = pg.verify(pg.whole_episodes(estimator), **keywords)
    assert report.verdict == "biased"
    assert list(report.mistakes) == mistakes
    assert condition is None or condition in report.conditions


def python_loop(b):
    total, rows = 0.0, []
    for t in reversed(range(len(b.reward))):
        total = b.reward[t] + b.gamma * total
        rows.append(total)
    return b.step_weight * jnp.stack(rows[::-1])


def score_as_all_actions(b):
    taken = jax.nn.one_hot(b.action, b.distribution.probs.shape[-1])
    return pg.Credit(all_actions=reward_to_go(b)[..., None] * taken / b.distribution.probs)


def neighbour_as_baseline(b):
    assert b.reward.shape[1] > 1, "needs a neighbour"
    return b.step_weight * (pg.returns(b) - jnp.roll(pg.returns(b), 1, axis=1) ** 2 / (1 + b.value**2))


def action_bonus_added_back(b):
    bonus = jnp.cos(jnp.arange(b.distribution.probs.shape[-1]) + b.obs[..., :1])
    taken = jnp.take_along_axis(bonus, b.action[..., None], axis=-1)[..., 0]
    return pg.Credit(reward_to_go(b) - taken, all_actions=bonus)


def in_single_precision(b):
    return reward_to_go(jax.tree.map(lambda x: x.astype("float32") if x.dtype == "float64" else x, b))


SOUND = {
    "huge constant baseline": less(lambda b: 1e4),
    "baseline of the past": less(lambda b: jnp.sin(pg.forward_sum(b.reward, 1.0) - b.reward)),
    "baseline of the last action": less(lambda b: jnp.roll(b.action, 1, axis=0) * (b.time > 0)),
    "baseline of the policy": less(lambda b: b.distribution.entropy() * b.time + 3 * b.value),
    "another episode as baseline": neighbour_as_baseline,
    "only the first episode": lambda b: reward_to_go(b).at[:, 1:].set(0) * b.reward.shape[1],
    "telescoped TD errors": lambda b: b.step_weight * pg.backward_sum(b.td_error, onward(b)),
    "cumulative sums": lambda b: jnp.cumsum((b.step_weight * b.reward)[::-1], axis=0)[::-1],
    "NaN on padding": lambda b: reward_to_go(b) / b.valid,
    "float32 throughout": in_single_precision,
    "float32 with a large baseline": lambda b: less(lambda b: 50.0)(b).astype(jnp.float32),
    "score as all-action weights": score_as_all_actions,
    "action bonus added back": action_bonus_added_back,
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_but_odd_estimator_is_unbiased(name):
    report = pg.verify(pg.whole_episodes(SOUND[name]))
    assert (report.verdict, report.method, report.mistakes) == ("unbiased", "enumeration", ())


def test_python_loop_over_time_is_unbiased_but_never_bootstraps():
    report = pg.verify(pg.whole_episodes(python_loop), batch_size=3)
    assert report.verdict == "unbiased"
    assert TIME_LIMIT in report.notes[0]
    assert {case.batch_size for case in report.cases} == {3}


def test_a_key_that_seldom_keeps_a_step_is_not_accused_where_an_action_is_rare():
    def thinned(b):
        return 20 * reward_to_go(b) * jax.random.bernoulli(b.key, 0.05, b.reward.shape)

    assert (
        pg.verify(pg.whole_episodes(thinned), critic="zero", batch_size=1, episodes=20_000).verdict
        != "biased"
    )


def test_a_randomised_estimator_that_drops_rare_steps_is_found():
    def forgetful(b):
        return pg.estimators.geometric_horizon(b) * (b.log_prob > jnp.log(1e-4))

    assert pg.verify(pg.whole_episodes(forgetful), critic="zero", batch_size=3, budget=0).verdict == "biased"


def test_noise_from_the_key_is_sampled_and_is_no_bias():
    report = pg.verify(less(lambda b: 0.3 * jax.random.normal(b.key, b.reward.shape)), critic="zero")
    assert (report.verdict, report.method, report.tolerance) == ("unbiased", "sampling", 0.05)
    assert "tiny rewards" in report.skipped[0]
    assert "batch.key" in str(report)


@pytest.mark.parametrize("name", ["float32 throughout", "huge constant baseline"])
def test_rounding_accuses_no_one_in_a_longer_search(name):
    assert pg.verify(SOUND[name], budget=5, seed=5).verdict == "unbiased"
