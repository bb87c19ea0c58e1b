"""A recipe is verified as it collects, and `report.mean` is the mean of its real first update."""

import jax.numpy as jnp
import numpy as np
import pytest

import pg_jax as pg
from pg_jax.estimators import reward_to_go

# Three rows hold terminations, time limits and cuts. One action pays clearly more than the other.
MOVES = [[[0, 1, 0], [0.5, 0, 0.5]], [[0, 0, 1], [1, 0, 0]], [[0, 0, 1]] * 2]
MDP = pg.TabularMDP(MOVES, [[-2, 3], [-1, 2], [0, 0]], [1, 0, 0], [False, False, True], horizon=2)
BANDIT = pg.TabularMDP(np.ones((1, 2, 1)), [[0, 1]], [1], horizon=1)
START, VALUES = np.random.default_rng(0).normal(size=(3, 2)), np.array([2.0, -1.0, 0.5])
SGD = {
    "policy": pg.Network(pg.table_policy, lambda *_: jnp.float32(START)),
    "critic": pg.Network(lambda table, obs: obs @ table, lambda *_: jnp.float32(VALUES)),
    "optimizer": "sgd",
    "learning_rate": 1.0,
    "max_grad_norm": None,
    "gamma": 0.8,
    "num_envs": 2,
}
RECIPES = {
    "reinforce": pg.reinforce(**SGD),
    "reinforce, cut": pg.reinforce(num_steps=1, time_limit="bootstrap", **SGD),
    "a2c": pg.a2c(num_steps=3, time_limit="terminal", **SGD),
    "ppo": pg.ppo(num_steps=3, epochs=1, minibatches=1, **SGD),
    # So much damping leaves the direction of the gradient, and the run logs its length.
    "trpo": pg.trpo(num_steps=3, minibatches=1, damping=1e4, max_kl=10.0, **SGD),
    "impala": pg.impala(num_steps=3, entropy_bonus=3.0, **SGD),
}


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.slow
def test_the_mean_is_that_of_real_first_updates(name, tmp_path):
    recipe, runs = RECIPES[name], 20_000
    report = pg.verify(recipe, MDP)
    assert report.first_update.method == "enumeration"

    # A sweep is many calls of `train`, and its chunks hold every run's last parameters.
    steps = recipe.least_steps(pg.make_env(MDP))
    results = pg.sweep(
        recipe, MDP, steps=steps, seeds=runs, out=tmp_path, save_policies=True, chunk_size=runs
    )
    (chunk,) = tmp_path.glob("chunks/*.npz")
    with np.load(chunk) as stored:
        updates = stored["policy/params"].astype(float) - np.float32(START)
    np.testing.assert_allclose(
        pg.train(recipe, MDP, steps=steps, seed=7).params - START, updates[7], atol=1e-5
    )
    if name == "trpo":
        lengths = np.linalg.norm(updates, axis=(1, 2)).clip(1e-30)
        updates *= (results.gradient_norm.values[:, 0] / lengths)[:, None, None]

    # Whatever the covariance, a Gaussian mean is off by 5 standard errors less than once in a million.
    error = 5 * np.sqrt(report.variance / runs)
    assert np.linalg.norm(updates.mean(axis=0) - report.mean) < error < 0.1 * np.linalg.norm(report.mean)
    squares = np.sum((updates - report.mean) ** 2, axis=(1, 2))
    assert abs(squares.mean() - report.variance) < 5 * squares.std() / np.sqrt(runs)


@pytest.mark.slow
def test_every_row_given_the_first_rows_return_is_biased_at_the_real_shape():
    def first_row(b):
        return pg.estimators.leave_one_out(b)[:1] + 0 * b.reward

    report = pg.verify(pg.ppo(first_row), BANDIT, None, np.zeros((1, 2)), critic="zero", episodes=2e5)
    assert report.verdict == "biased" and report.gradient[0, 1] == pytest.approx(0.25)
    assert abs(report.mean[0, 1] - 0.25 / 64) < report.first_update.evidence.radius < 0.05


def test_cut_episodes_are_held_against_the_true_gradient():
    after = np.minimum(np.arange(21) + 1, 20)
    transition, reward = np.eye(21)[np.column_stack([after, after])], np.zeros((21, 2))
    transition[0, 0], reward[0, 0], reward[19] = np.eye(21)[20], 1, 5
    mdp = pg.TabularMDP(transition, reward, np.eye(21)[0], terminal=np.arange(21) == 20)
    recipe = pg.reinforce("reward_to_go", num_steps=10, gamma=1)
    report = pg.verify(recipe, mdp, pg.table_policy, np.zeros((21, 2)), episodes=2e4)
    assert report.verdict == "biased" and "on cut episodes" in str(report)
    np.testing.assert_allclose([report.mean[0], report.gradient[0]], [[0.25, -0.25], [-1, 1]], atol=1e-12)


@pytest.mark.slow
def test_the_battery_meets_a_recipe_in_its_own_shape():
    def forgets_late_rows(b):
        return reward_to_go(b) * (jnp.arange(len(b.reward)) < 12)[:, None]

    def verdict(**settings):
        return pg.verify(pg.a2c(forgets_late_rows, discount_steps=True, **settings), critic="exact", budget=0)

    assert verdict(num_steps=12)
    assert {(c.num_steps, c.batch_size) for c in verdict().cases if c.verdict == "biased"} == {(16, 16)}


def test_lag_brings_a_stale_policy_that_no_ratio_within_a_segment_corrects():
    recipe = pg.impala("importance_sampling", discount_steps=True, entropy_bonus=0, num_envs=1, num_steps=2)
    assert pg.verify(recipe.with_settings({"lag": 0}), MDP.replace(horizon=3), critic="exact")
    report = pg.verify(recipe, MDP.replace(horizon=3), critic="exact")
    assert report.conditions == ("the critic is exact and the episodes are on-policy",)
    np.testing.assert_allclose(report.mean, report.gradient, atol=1e-14)  # nothing is stale at first


@pytest.mark.slow
def test_each_habit_of_a_recipe_is_named():
    report = pg.verify(pg.ppo(num_envs=2, num_steps=4, entropy_bonus=0.01))
    assert report.verdict == "biased"
    assert {(case.gamma, case.time_limit) for case in report.cases} == {(0.99, "bootstrap")}
    for source in (
        "discount_steps=False (missing gamma^t), alone: biased",
        "Normalising the weights, alone: biased",
        "entropy_bonus=0.01, alone: biased",
        "gae, alone: biased",
        "clipping",
    ):
        assert any(source in note for note in report.notes), source
    assert pg.verify(pg.reinforce()).verdict == "unbiased"
    assert pg.verify(pg.reinforce(discount_steps=False)).mistakes == ("missing gamma^t",)


def test_no_critic_makes_up_for_choices_after_a_cut():
    report = pg.verify(pg.reinforce(num_steps=6, time_limit="bootstrap"), critic="exact", budget=0)
    assert {case.world.cuts_episodes for case in report.cases if case.verdict == "biased"} == {True}
    assert "Cutting episodes at num_steps=6, alone: biased" in report.notes[0]


@pytest.mark.slow
def test_with_no_true_values_a_recipe_on_segments_is_never_cleared():
    env = pg.make_env("CartPole-v1", {"max_steps_in_episode": 20})
    recipe = pg.a2c("reward_to_go", discount_steps=True, num_envs=2, num_steps=4)
    assert pg.verify(recipe, env, critic="zero", episodes=2000, tolerance=10).verdict == "inconclusive"


@pytest.mark.parametrize("recipe", [pg.a2c, pg.ppo, pg.trpo, pg.impala])
def test_segment_algorithms_refuse_an_estimator_of_whole_episodes(recipe):
    marked = pg.whole_episodes(reward_to_go)
    for estimator in (
        marked,
        pg.normalized(marked),
        pg.whole_episodes(pg.configure(pg.estimators.gae, lam=1)),
    ):
        with pytest.raises(pg.InputError, match="marked with pg.whole_episodes"):
            recipe(estimator)
    with pytest.raises(pg.InputError, match="marked with pg.whole_episodes"):
        pg.train(recipe(), MDP, steps=4096, probes=pg.Probe(marked))
    assert recipe(reward_to_go).estimator.function is reward_to_go  # the mark is on the copy alone
    assert pg.reinforce(marked).estimator.name == "reward_to_go"


@pytest.mark.slow
def test_a_recipe_too_large_to_list_is_checked_at_the_nearest_size_and_says_so():
    report = pg.verify(pg.reinforce(num_envs=100_000), critic="zero", budget=0)
    assert report and f"num_envs={max(case.batch_size for case in report.cases)}," in report.skipped[0]


def test_a_sampled_verdict_sees_the_entropy_bonus():
    recipe = pg.reinforce("reward_to_go", entropy_bonus=3.0, num_envs=2)
    listed = pg.verify(recipe, MDP, None, START, critic="zero")
    sampled = pg.verify(recipe, MDP, None, START, critic="zero", method="sampling", episodes=40_000)
    assert listed.verdict == sampled.verdict == "biased"
    assert np.linalg.norm(sampled.mean - listed.mean) < sampled.first_update.evidence.radius


def test_a_recipe_is_followed_to_where_its_episodes_end():
    def leaks(b):
        return b.step_weight * pg.backward_sum(b.reward + ~b.continues * b.discount * b.next_value, b.gamma)

    # The fifth step may end the episode, which no run's first two segments reach.
    after = [[1, 1], [2, 2], [3, 3], [4, 4], [5, 4], [5, 5]]
    mdp = pg.TabularMDP(np.eye(6)[after], np.ones((6, 2)), np.eye(6)[0], np.arange(6) == 5, horizon=9)
    recipe = pg.a2c(leaks, num_envs=1, num_steps=2, discount_steps=True)
    assert pg.verify(recipe, mdp, critic="exact").mistakes == ("a sum across a reset",)
    bare = pg.verify(leaks, mdp, num_steps=2, critic="exact")
    assert bare and any("No reset falls inside" in note for note in bare.notes)


@pytest.mark.slow
def test_large_batches_still_hold_two_choices_in_an_episode():
    keywords = {"critic": "exact", "up_to_scale": True, "budget": 0}
    assert pg.verify(pg.a2c(num_steps=4), **keywords).verdict == "biased"
    assert pg.verify("undiscounted_steps", batch_size=64, **keywords).kinds == {
        "whole episodes": "biased",
        "segments": "biased",
    }
