"""Exact gradients and verdicts for policies with memory, against episodes listed by plain recursion."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pg_jax as pg
from pg_jax._util.trees import flatten
from pg_jax.batch import take_columns
from pg_jax.verification.reporting.segment_mistakes import TRUNCATED
from tests import episodes as oracle

RNG = np.random.default_rng(0)
PARAMS = {"in": RNG.normal(size=(2, 2)), "loop": RNG.normal(size=(2, 2)), "out": RNG.normal(size=(2, 2))}
FIRST = np.array([0.5, -0.25])


def cell(xp, params, carry, obs):
    carry = xp.tanh(obs @ params["in"] + carry @ params["loop"])
    return carry, carry @ params["out"]


POLICY = pg.Recurrent(lambda *inputs: cell(jnp, *inputs), initial_carry=FIRST)


def hidden_mdp(seed, horizon=3):
    """Two of its states look alike."""
    mdp = pg.exact.random_mdp(
        seed, num_states=4, num_actions=2, num_outcomes=2, num_terminal=1, horizon=horizon
    )
    return mdp.replace(observation=np.array([[1, 0], [1, 0], [-0.5, 1], [0, 0]]))


def episodes_of(mdp, params):
    def logits_after(states):
        carry = FIRST
        for state in states:
            carry, logits = cell(np, params, carry, mdp.observation[state])
        return logits

    return oracle.every_episode(mdp, logits_after)


@pytest.mark.parametrize("seed", range(3))
def test_the_exact_gradient_agrees_with_listed_episodes(seed):
    mdp, tail = hidden_mdp(seed, 3 + seed % 2), np.array([1.0, -2.0, 0.5, 0.0])

    def value(params):
        listed = episodes_of(mdp, params)
        return sum(e.probability * (e.paid(0.9) + 0.9 ** len(e.actions) * tail[e.states[-1]]) for e in listed)

    assert pg.exact.objective(mdp, POLICY, PARAMS, gamma=0.9, tail=tail) == pytest.approx(
        value(PARAMS), abs=1e-13
    )
    found = pg.exact.gradient(mdp, POLICY, PARAMS, gamma=0.9, tail=tail)
    assert np.abs(found["loop"]).max() > 1e-3
    np.testing.assert_allclose(flatten(found), flatten(oracle.complex_step(value, PARAMS)), atol=1e-12)


def test_best_of_k_with_memory():
    mdp = hidden_mdp(0, 2)
    wanted = oracle.complex_step(lambda p: oracle.best_of(episodes_of(mdp, p), 2, 1.0, mdp.initial), PARAMS)
    found = pg.exact.gradient(mdp, POLICY, PARAMS, gamma=1, objective=pg.objectives.best_of(2))
    np.testing.assert_allclose(flatten(found), flatten(wanted), atol=1e-12)


def test_whole_episodes_are_unbiased_through_trainings_own_unroll():
    mdp = hidden_mdp(0)
    wanted = oracle.complex_step(
        lambda p: sum(e.probability * e.paid(0.9) for e in episodes_of(mdp, p)), PARAMS
    )

    def sees_plain_observations(batch):
        assert batch.obs.shape == (*batch.reward.shape, 2)
        return pg.estimators.baseline(batch)

    report = pg.verify(sees_plain_observations, mdp, POLICY, PARAMS, gamma=0.9)
    assert report and report.method == "enumeration"
    np.testing.assert_allclose(flatten(report.mean), flatten(wanted), atol=1e-12)
    assert pg.verify("td", mdp, POLICY, PARAMS, gamma=0.9).conditions == ("the critic is exact",)
    assert pg.verify("importance_sampling", mdp, POLICY, PARAMS, off_policy=True, batch_size=1)


def test_a_table_or_a_critic_with_memory_of_ones_own():
    mdp = hidden_mdp(0)
    remembering = pg.Recurrent(
        lambda params, carry, obs: (carry + obs, (carry + obs) @ params),
        lambda key, obs: jnp.ones(2),
        np.zeros(2),
    )
    for critic in (np.arange(4.0), remembering):
        assert pg.verify("baseline", mdp, POLICY, PARAMS, critic=critic, batch_size=1)
        assert pg.verify("td", mdp, POLICY, PARAMS, critic=critic, batch_size=1).verdict == "biased"


def test_truncation_at_a_segments_first_row_is_reported_and_is_what_training_draws():
    mdp = hidden_mdp(1, 4)
    report = pg.verify("reward_to_go", mdp, POLICY, PARAMS, num_steps=2, batch_size=1, critic="zero")
    assert report.verdict == "biased" and report.mistakes == (TRUNCATED,)
    # Drawn by training's rollout, which makes the first row's carry by itself.
    drawn = pg.sample_batch(mdp, POLICY, PARAMS, num_envs=200_000, num_steps=4)
    carries = jax.vmap(replayed_by_hand, 1)(drawn.obs[:2], drawn.time[:2])
    later = jax.tree.map(lambda x: x[2:] if x.ndim > 1 else x, drawn).replace(carry=carries[None])
    parts = jnp.arange(200_000).reshape(100, -1)
    each = jax.vmap(lambda at: pg.estimate("reward_to_go", take_columns(later, at), POLICY, PARAMS))(parts)
    each = np.column_stack([np.reshape(leaf, (100, -1)) for leaf in jax.tree.leaves(each)])
    error = each.std(0) / 10
    assert np.all(np.abs(each.mean(0) - flatten(report.mean)) < 5 * error)
    assert np.any(np.abs(each.mean(0) - flatten(report.gradient)) > 10 * error)


def replayed_by_hand(observations, times):
    carry = FIRST
    for obs, time in zip(observations, times):
        carry = cell(jnp, PARAMS, jnp.where(time == 0, FIRST, carry), obs)[0]
    return carry


def test_segments_that_begin_with_an_episode_lose_nothing_and_reset_the_carry():
    endless = pg.exact.random_mdp(2, num_states=3, num_actions=2, num_outcomes=1, num_features=2, horizon=2)
    report = pg.verify("baseline", endless, POLICY, PARAMS, num_steps=4, batch_size=1)
    assert report and report.worst.world.meets_reset


@pytest.mark.slow
def test_a_recipe_with_memory_is_checked_with_memory():
    sound = {"discount_steps": True, "num_steps": 4, "num_envs": 2}
    assert pg.verify(pg.a2c("baseline", **sound), critic="exact")
    report = pg.verify(pg.a2c("baseline", recurrent="gru", **sound), critic="exact")
    assert report.verdict == "biased" and TRUNCATED in report.mistakes
    assert pg.verify(pg.reinforce(recurrent="lstm", num_envs=2))
    report = pg.verify(
        pg.a2c("baseline", recurrent="gru", **sound | {"num_steps": 2}), hidden_mdp(1, 4), critic="exact"
    )
    assert report.verdict == "biased" and TRUNCATED in report.mistakes


@pytest.mark.slow
def test_where_histories_are_too_many_it_samples():
    mdp = pg.exact.random_mdp(num_actions=2, num_features=2, num_terminal=1, horizon=60)
    with pytest.raises(pg.InputError, match="every history"):
        pg.exact.gradient(mdp, POLICY, PARAMS, gamma=0.9)
    report = pg.verify("undiscounted_steps", mdp, POLICY, PARAMS, gamma=0.5, critic="zero")
    assert (report.verdict, report.method) == ("biased", "sampling")
    report = pg.verify("reward_to_go", mdp, POLICY, PARAMS, num_steps=4, critic="fitted")
    assert any("only a table can show" in note for note in report.notes)


def test_routines_by_state_refuse_memory_by_name():
    with pytest.raises(pg.InputError, match="has memory"):
        pg.exact.values(hidden_mdp(0), POLICY, PARAMS, gamma=0.9)


FORGETFUL = pg.Recurrent(lambda table, carry, obs: (carry, obs @ table), initial_carry=np.zeros(1))


def test_a_memory_that_holds_nothing_changes_no_answer():
    mdp, table = hidden_mdp(0), PARAMS["in"]

    def without_tail(batch):
        return pg.estimators.reward_to_go(batch.replace(next_value=0 * batch.next_value))

    def visits(episodes):
        return episodes.probability @ ((episodes.state == 1) & episodes.valid).sum(0)

    asked = {"critic": "exact", "time_limit": "bootstrap", "batch_size": 1}
    plain, remembering = (
        pg.verify(without_tail, mdp, each, table, **asked) for each in (pg.table_policy, FORGETFUL)
    )
    assert plain.relative_bias > 0.01 and remembering.relative_bias == pytest.approx(
        plain.relative_bias, rel=1e-9
    )
    values = [
        pg.exact.objective(mdp, each, table, gamma=1, objective=visits)
        for each in (pg.table_policy, FORGETFUL)
    ]
    assert values[1] == pytest.approx(values[0], rel=1e-12)
