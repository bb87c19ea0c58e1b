import jax
import numpy as np
import pytest

import pg_jax as pg

MDP = pg.exact.random_mdp(1, num_states=4, num_actions=3, num_terminal=1, horizon=5)
ALGORITHM = pg.reinforce(policy=pg.TablePolicy(3), hidden=(), gamma=0.7, learning_rate=0.05)


def test_probes_agree_with_exact_moments_and_leave_training_alone():
    probe = pg.Probe(["reward_to_go", "batch_mean"], episodes=80_000, batch_size=2)
    run = pg.train(ALGORITHM, MDP, steps=500, log_points=2, probes=probe)
    plain = pg.train(ALGORITHM, MDP, steps=500, log_points=2)
    jax.tree.map(np.testing.assert_array_equal, run.params, plain.params)

    table, end = run.params["params"]["table"], run.curves.isel(step=-1)
    gradient = pg.exact.gradient(MDP, pg.table_policy, table, gamma=0.7)
    variance = pg.exact.moments(MDP, pg.table_policy, table, gamma=0.7).variance / 2
    assert end.exact_return == pytest.approx(pg.exact.objective(MDP, pg.table_policy, table, gamma=1))
    assert end.exact_gradient_norm == pytest.approx(np.linalg.norm(gradient))
    # 40,000 estimates with a kurtosis below 10 give a variance to 1.5%; this allows four times that.
    sound, halved = end.sel(probe="reward_to_go"), end.sel(probe="batch_mean")
    assert sound.probe_variance == pytest.approx(variance, rel=0.06)
    assert sound.probe_error == pytest.approx(variance, rel=0.06)
    # A norm's square, from a mean that is known to sqrt(variance / n).
    noise = 4 * 2 * np.sqrt(variance / 40_000) / np.linalg.norm(gradient)
    assert sound.probe_snr == pytest.approx(np.sum(gradient**2) / variance, rel=0.06 + noise)
    assert halved.probe_error - halved.probe_variance == pytest.approx(np.sum(gradient**2) / 4, rel=2 * noise)


def test_a_sweep_probes_each_run_and_has_no_exact_figures_without_a_table():
    algorithm = pg.a2c(hidden=(4,), num_envs=2, num_steps=4, normalize_obs=True, normalize_rewards=True)
    probe = pg.Probe({"plain": "reward_to_go", "td": "td"}, episodes=8, batch_size=2)
    results = pg.sweep(algorithm, "CartPole-v1", steps=32, seeds=2, log_points=2, probes=probe)
    assert results.probe_variance.dims == ("seed", "step", "probe")
    assert (results.probe_variance.sel(probe="td") < results.probe_variance.sel(probe="plain")).all()
    assert "exact_return" not in results


@pytest.mark.parametrize(
    ("algorithm", "estimator", "message"),
    [
        (pg.dqn(), "reward_to_go", "dqn has none"),
        (pg.reinforce("reward_to_go"), "baseline", "baseline reads the critic"),
        (pg.reinforce(), "q_value", "critic='q'"),
    ],
)
def test_what_cannot_be_probed_is_refused(algorithm, estimator, message):
    with pytest.raises(pg.InputError, match=message):
        pg.train(algorithm, MDP, steps=1000, probes=pg.Probe(estimator))


def test_the_runs_own_estimator_follows_the_grid_unless_it_is_pinned():
    def scaled(batch, *, by=1.0):
        return by * pg.estimators.reward_to_go(batch)

    probe = pg.Probe({"own": scaled, "pinned": pg.configure(scaled, by=1.0)}, episodes=16)
    algorithm = ALGORITHM.with_settings({"estimator": scaled})
    results = pg.sweep(algorithm, MDP, steps=8, seeds=1, grid={"estimator.by": [1, 8]}, probes=probe)
    ratio = results.probe_variance.sel(probe="own") / results.probe_variance.sel(probe="pinned")
    np.testing.assert_allclose(ratio.squeeze(), [1, 64], rtol=1e-6)


def test_segments_are_probed_as_segments_and_lag_as_lag():
    def leaks(b):
        return b.step_weight * pg.backward_sum(b.reward + ~b.continues * b.discount * b.next_value, b.gamma)

    # One action pays 1 and ends; the other pays 0.6 and stays. An episode's end only seems to cost nothing.
    mdp = pg.TabularMDP(np.eye(2)[[[1, 0], [1, 1]]], [[1, 0.6], [0, 0]], [1, 0], [False, True])
    values = pg.exact.values(mdp, pg.table_policy, np.zeros((2, 2)), gamma=0.9)
    frozen = pg.Critic(pg.Network(lambda v, obs: obs @ v, lambda *_: np.float32(values)), learning_rate=0.0)
    settings = {"policy": pg.TablePolicy(2), "gamma": 0.9, "discount_steps": True, "critic": frozen}
    probe = pg.Probe({"sound": "reward_to_go", "leaks": leaks}, episodes=64_000)
    end = pg.train(pg.a2c(learning_rate=0.0, **settings), mdp, steps=256, probes=probe).curves.isel(step=-1)
    np.testing.assert_allclose(end.probe_cosine, [1, -1], atol=1e-5)
    # Unbiased, its error is its variance, but for the noise in a mean of 4,000 and one segment from a reset.
    sound = end.sel(probe="sound")
    assert abs(sound.probe_error / sound.probe_variance - 1) < 25 / 4000

    # After one large step the actors still have the first policy, which the plain return is an estimate for.
    bandit = pg.TabularMDP(np.ones((1, 2, 1)), [[0, 1]], [1], horizon=1)
    stale = pg.impala(policy=pg.TablePolicy(2), optimizer="sgd", learning_rate=4.0, time_limit="terminal")
    probe = pg.Probe(["reward_to_go", "importance_sampling"], episodes=16_000)
    run = pg.train(stale, bandit, steps=256, probes=probe)
    chance, end = jax.nn.softmax(run.params["params"]["table"][0])[1], run.curves.isel(step=-1)
    bias = np.sqrt(np.maximum(end.probe_error - end.probe_variance, 0)) / (16 * end.exact_gradient_norm)
    np.testing.assert_allclose(bias, [1 - 0.5 / chance, 0], atol=0.01)


@pytest.mark.slow
def test_a_chunks_runs_are_probed_together_as_each_would_be_alone():
    probe = pg.Probe(["reward_to_go", "td"], episodes=64)
    algorithm = pg.a2c(policy=pg.TablePolicy(3), hidden=(), normalize_rewards=True)
    grid = {"gamma": [0.5, 0.9]}
    results = pg.sweep(algorithm, MDP, steps=512, seeds=2, grid=grid, probes=probe, chunk_size=4)
    alone = pg.train(algorithm.with_settings({"gamma": 0.9}), MDP, steps=512, seed=1, probes=probe).curves
    for name in ("probe_variance", "probe_error", "probe_cosine", "exact_objective", "exact_gradient_norm"):
        np.testing.assert_allclose(results[name].sel(gamma=0.9, seed=1), alone[name], rtol=1e-3)


@pytest.mark.slow
def test_a_probe_of_a_policy_with_memory_has_its_exact_return_and_gradient():
    mdp = MDP.replace(horizon=3)
    algorithm = pg.reinforce("reward_to_go", recurrent="gru", hidden=(3,), gamma=0.7, learning_rate=0.1)
    run = pg.train(algorithm, mdp, steps=100, log_points=1, probes=pg.Probe("reward_to_go", episodes=16))
    network, end = algorithm.policy_network(run.env), run.curves.isel(step=-1)
    gradient = jax.tree.leaves(pg.exact.gradient(mdp, network, run.params, gamma=0.7))
    assert end.exact_return == pytest.approx(pg.exact.objective(mdp, network, run.params, gamma=1))
    assert end.exact_gradient_norm**2 == pytest.approx(sum(np.sum(leaf**2) for leaf in gradient))
