"""Groups, losses and a reference policy in training."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pg_jax as pg
from pg_jax import estimators
from pg_jax._util.trees import flatten
from pg_jax.objectives import best_of, kl_regularized

TASK = pg.TokenTask([(0,), (1, 0)], vocabulary=2, max_length=3, weights=[3, 1])
PLAIN = {"policy": pg.TablePolicy(3), "optimizer": "sgd", "learning_rate": 1.0, "max_grad_norm": None}
START = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32) / 2
FROM_START = PLAIN | {"policy": pg.Network(pg.table_policy, lambda key, obs: jnp.asarray(START))}


def after_updates(algorithm, updates=2, env=TASK):
    env = pg.make_env(env)

    def run(key):
        state = algorithm.init(key, env)
        return jax.lax.fori_loop(
            0, updates, lambda _, state: algorithm.step(state, env)[0], state
        ).agent.params

    return jax.jit(run)


@pg.loss_estimator
def clipped(batch):
    ratio, advantage = jnp.exp(batch.log_prob - batch.behaviour_log_prob), estimators.leave_one_out(batch)
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.95, 1.05) * advantage).sum(0).mean()


def test_a_clipped_loss_trains_as_the_clipped_update_does():
    settings, key = FROM_START | {"epochs": 3, "minibatches": 2}, jax.random.key(0)
    as_loss = after_updates(pg.grpo(clipped, **settings))(key)
    as_weights = [after_updates(pg.grpo("leave_one_out", clip=clip, **settings))(key) for clip in (0.05, 10)]
    np.testing.assert_allclose(as_loss, as_weights[0], atol=1e-6)
    assert np.abs(as_loss - as_weights[1]).max() > 1e-2


def test_on_segments_too():
    @pg.loss_estimator
    def own(batch):
        ratio, advantage = jnp.exp(batch.log_prob - batch.behaviour_log_prob), estimators.gae(batch)
        return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage).sum(0).mean()

    settings = FROM_START | {"epochs": 3, "minibatches": 1, "num_envs": 4, "num_steps": 5, "hidden": ()}
    found = [after_updates(pg.ppo(each, **settings))(jax.random.key(0)) for each in (own, "gae")]
    np.testing.assert_allclose(*found, atol=1e-5)
    assert np.abs(found[0] - START).max() > 1e-2


def test_minibatches_hold_whole_groups():
    @pg.loss_estimator
    def only_if_grouped(batch):
        first = batch.obs[0].reshape(-1, batch.group_size, 8)
        return (
            jnp.where(jnp.all(first == first[:, :1]) & (len(first) == 2), 1, jnp.nan)
            * batch.log_prob[0].mean()
        )

    params = after_updates(pg.grpo(only_if_grouped, group_size=4, minibatches=4, **FROM_START), 4)(
        jax.random.key(0)
    )
    assert np.isfinite(params).all() and not np.allclose(params, START)


def test_the_first_update_is_what_verify_lists():
    task = pg.TokenTask([(0,), (1,)], vocabulary=2, max_length=1, weights=[3, 1])
    start, reference = np.random.default_rng(1).normal(size=(2, 2, 3)).astype(np.float32)
    recipe = pg.grpo(
        pg.with_kl(pg.configure(estimators.group_normalized, outcome=True), "k3_in_loss", beta=0.5),
        **PLAIN | {"policy": pg.Network(pg.table_policy, lambda key, obs: jnp.asarray(start))},
        num_envs=8,
        group_size=4,
        epochs=1,
        reference=reference,
    )
    report, count = pg.verify(recipe, task), 20_000
    moves = (
        np.asarray(jax.vmap(after_updates(recipe, 1, task))(jax.random.split(jax.random.key(0), count)))
        - start
    )
    assert report.first_update.method == "enumeration"
    assert np.all(np.abs(moves.mean(0) - report.mean) < 5 * moves.std(0) / count**0.5)
    squares = np.sum((moves - report.mean) ** 2, axis=(1, 2))
    assert abs(squares.mean() - report.variance) < 5 * squares.std() / count**0.5


@pytest.mark.parametrize("given", [False, True])
def test_a_kl_penalty_ends_at_its_known_optimum(given):
    # With one step, the best policy is the reference tilted by exp(reward / beta).
    bandit = pg.TabularMDP(np.ones((1, 3, 1)), [[0.0, 1.0, 0.5]], [1.0], horizon=1)
    first, other = np.array([[0.5, -1.0, 0.0]], np.float32), np.array([[0.0, -0.5, 1.0]], np.float32)
    recipe = pg.grpo(
        pg.with_kl("leave_one_out", beta=0.5),
        **PLAIN | {"policy": pg.Network(pg.table_policy, lambda key, obs: jnp.asarray(first))},
        reference=other if given else None,
    )
    # There every penalised reward is the same, so the noise dies out too.
    params = after_updates(recipe, 300, bandit)(jax.random.key(0))
    assert np.ptp(params - (other if given else first) - bandit.reward / 0.5) < 1e-3


def test_a_run_keeps_a_reference_only_if_it_is_read():
    env = pg.make_env(TASK)
    kept = [
        jax.eval_shape(pg.grpo(each).init, jax.random.key(0), env).memory.reference
        for each in ("baseline", "k2_in_loss")
    ]
    assert kept[0] is None and kept[1] is not None


def test_the_reference_keeps_its_own_view_of_the_observations():
    algorithm, env = pg.reinforce("k2_in_loss", normalize_obs=True, **FROM_START), pg.make_env(TASK)
    state = jax.jit(lambda key: algorithm.step(algorithm.init(key, env), env)[0])(jax.random.key(0))
    assert state.agent.obs_moments.samples > 0 == state.memory.reference.obs_moments.samples


def test_probes_measure_against_the_objective_and_the_initial_policy():
    objective = kl_regularized(0.5)
    probe = pg.Probe(
        {"right": pg.with_kl("leave_one_out", beta=0.5), "none": "leave_one_out"},
        episodes=40_000,
        objective=objective,
    )
    run = pg.train(pg.grpo("leave_one_out", **FROM_START), TASK, steps=1500, log_points=1, probes=probe)
    last, asked = run.curves.isel(step=-1), {"gamma": 1, "objective": objective, "reference": START}
    at = TASK, pg.table_policy, run.params
    assert float(last.exact_objective) == pytest.approx(pg.exact.objective(*at, **asked), abs=1e-5)
    assert float(last.exact_return) == pytest.approx(pg.exact.objective(*at, gamma=1), abs=1e-5)
    assert float(last.exact_gradient_norm) == pytest.approx(
        np.linalg.norm(flatten(pg.exact.gradient(*at, **asked))), rel=1e-4
    )
    assert last.probe_cosine.sel(probe="right") > 0.99 > 0.9 > last.probe_cosine.sel(probe="none")


@pytest.mark.parametrize(
    "objective", [best_of(3), lambda episodes: (episodes.probability @ episodes.returns) ** 2]
)
def test_probes_take_the_runs_objective(objective):
    algorithm = pg.grpo(pg.configure(estimators.best_of_k, k=3), objective=objective, **FROM_START)
    run = pg.train(algorithm, TASK, steps=300, log_points=1, probes=pg.Probe("best_of_k", episodes=64))
    wanted = pg.exact.objective(TASK, pg.table_policy, run.params, gamma=1, objective=objective)
    assert float(run.curves.exact_objective[-1]) == pytest.approx(wanted, abs=1e-5)


@pytest.mark.slow
def test_rloo_solves_the_token_task_and_its_policy_is_saved(tmp_path):
    task = pg.TokenTask()
    algorithm = pg.grpo(pg.configure(estimators.leave_one_out, outcome=True), policy=pg.TokenPolicy())
    results = pg.sweep(algorithm, task, steps=60_000, seeds=3, log_points=6, save_policies=True, out=tmp_path)
    assert results.episode_return.isel(step=-1).median() > 0.95
    policy = pg.load_policy(tmp_path, seed=int(results.episode_return.isel(step=-1).argmax("seed")), env=task)
    assert policy.evaluate() == 1


def test_a_critics_target_may_read_the_reference():
    critic = pg.Critic("value", target=lambda batch: batch.reference_log_prob)
    state = jax.eval_shape(pg.grpo("baseline", critic=critic).init, jax.random.key(0), pg.make_env(TASK))
    assert state.memory.reference is not None


def test_a_run_of_another_network_is_no_reference():
    env, other = pg.make_env(TASK), pg.a2c()
    run = pg.Run(other, env, other.init(jax.random.key(0), env).agent, None, None)
    jax.eval_shape(pg.grpo(reference=run, activation="tanh").init, jax.random.key(0), env)
    with pytest.raises(pg.InputError, match="trained with the network"):
        pg.train(pg.grpo(reference=run), TASK, steps=100)


@pytest.mark.slow
def test_a_folder_sees_a_change_of_a_probes_objective(tmp_path):
    def scaled(episodes, *, factor=1.0):
        return factor * episodes.probability @ episodes.returns

    def sweep(factor):
        probe = pg.Probe("reward_to_go", objective=pg.configure(scaled, factor=factor))
        return pg.sweep(
            pg.reinforce(critic=None, hidden=()),
            TASK,
            steps=30,
            seeds=1,
            log_points=1,
            probes=probe,
            out=tmp_path,
        )

    sweep(1.0)
    with pytest.raises(pg.InputError, match="probes"):
        sweep(2.0)
