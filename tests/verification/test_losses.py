"""Losses as people write them: what they mean, and their bias as the acting policy falls behind."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pg_jax as pg
from pg_jax._util.trees import flatten
from tests import episodes as oracle

MDP = pg.exact.random_mdp(3, num_states=3, num_actions=2, num_outcomes=1, horizon=3)
TABLE = np.random.default_rng(0).normal(size=(3, 2))


def tangled(batch, log_prob, distribution):
    per_step = jnp.tanh(log_prob) * pg.returns(batch) + distribution.entropy() ** 2
    return jnp.log(1 + jnp.sum(per_step * batch.valid) ** 2) + jnp.mean(
        distribution.kl(batch.reference), where=batch.valid
    )


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_the_estimate_is_minus_the_gradient_of_the_loss(env):
    env = pg.make_env(env, {"max_steps_in_episode": 20})
    policy = pg.SoftmaxPolicy(2, (4,)) if env.num_actions else pg.GaussianPolicy(1, (4,))
    params, reference = (policy.init(jax.random.key(seed), env.blank_obs()) for seed in (0, 1))
    batch = pg.sample_batch(
        env, policy, params, reference=jax.tree.map(lambda x: x + 0.3, reference), num_envs=3
    )

    def of_params(params):
        distribution = jax.vmap(jax.vmap(lambda obs: policy.apply(params, obs)))(batch.obs)
        return -tangled(batch, distribution.log_prob(batch.action), distribution)

    loss = pg.loss_estimator(lambda batch: tangled(batch, batch.log_prob, batch.distribution))
    found, wanted = jax.jit(lambda: (pg.estimate(loss, batch, policy, params), jax.grad(of_params)(params)))()
    np.testing.assert_allclose(
        flatten(found), flatten(wanted), rtol=1e-4, atol=1e-6 * np.abs(flatten(wanted)).max()
    )


def test_a_mean_over_real_steps_is_biased_and_a_mean_over_episodes_is_not():
    def terms(batch):
        return -batch.step_weight * pg.returns(batch) * batch.log_prob

    mdp = pg.exact.random_mdp(0, num_states=3, num_actions=2, num_terminal=1, horizon=3)
    asked = {"critic": "zero", "up_to_scale": True, "behind": ()}
    assert pg.verify(pg.loss_estimator(lambda batch: terms(batch).sum(0).mean()), mdp, **asked)
    assert not pg.verify(
        pg.loss_estimator(lambda batch: terms(batch).sum() / batch.valid.sum()), mdp, **asked
    )


def test_the_bias_as_the_acting_policy_falls_behind():
    @pg.loss_estimator
    def per_token(batch):
        return (
            -jnp.sum(jnp.exp(batch.log_prob - batch.behaviour_log_prob) * pg.returns(batch))
            / batch.reward.shape[1]
        )

    report = pg.verify(per_token, MDP, pg.table_policy, TABLE, gamma=1, batch_size=1, critic="zero")
    assert report and [round(each.kl, 6) for each in report.behind] == [0.001, 0.01, 0.1]
    assert "falls behind" in str(report) and report.to_dict()["behind"][1]["kl"] == report.behind[1].kl

    # By hand: step back along the gradient until the KL is 0.1, and list what the loss then gives.
    def listed(params):
        return oracle.every_episode(MDP, lambda states: params[states[-1]])

    gradient = oracle.complex_step(
        lambda params: sum(e.probability * e.paid(1) for e in listed(params)), TABLE
    )
    now, low, high = np.array([oracle.log_softmax(row) for row in TABLE]), 0.0, 100.0
    for _ in range(60):
        middle = (low + high) / 2
        then = np.array([oracle.log_softmax(row) for row in TABLE - middle * gradient])
        each = np.sum(np.exp(then) * (then - now), axis=1)
        kl = sum(e.probability * each[list(e.states[:-1])].mean() for e in listed(TABLE))
        low, high = (middle, high) if kl < 0.1 else (low, middle)

    def gain(params):
        own = np.array([oracle.log_softmax(row) for row in params])
        return sum(
            e.probability * np.exp(own[s, a] - then[s, a]) * sum(e.rewards[t:])
            for e in listed(then)
            for t, (s, a) in enumerate(zip(e.states, e.actions))
        )

    bias = np.linalg.norm(oracle.complex_step(gain, TABLE) - gradient) / np.linalg.norm(gradient)
    assert report.behind[2].relative_bias == pytest.approx(bias, rel=1e-4) and bias > 0.01


def test_compare_shows_which_ratio_survives():
    names = ["token_ratio", "sequence_ratio", "truncated_ratio"]
    table = pg.compare(names, MDP, pg.table_policy, TABLE, gamma=1, batch_size=2, behind="0.01, 0.5")
    assert all(row.relative_bias < 1e-12 for row in table)
    assert [max(each.relative_bias for each in row.behind) < 1e-12 for row in table] == [False, True, False]
    assert "at KL 0.5" in str(table) and "relative_bias_at_kl_0.5" in table.to_pandas()


def test_a_loss_in_minibatches_is_verified_at_their_size():
    report = pg.verify(
        pg.grpo("token_ratio", num_envs=8, group_size=2, minibatches=4), MDP, critic="zero", behind=()
    )
    assert {case.batch_size for case in report.cases} == {2}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pg.verify(pg.loss_estimator(lambda batch: batch.log_prob), MDP), "a loss is one number"),
        (lambda: pg.verify(pg.loss_estimator(lambda batch: (batch.log_prob.sum(), {})), MDP), "a tuple"),
        (
            lambda: pg.train(pg.grpo(pg.loss_estimator(lambda b: b.log_prob.sum(0))), MDP, steps=100),
            "one number",
        ),
        (lambda: pg.verify(lambda batch: batch.log_prob.sum(), MDP), "loss_estimator"),
        (lambda: pg.trpo("token_ratio"), "is a loss"),
        (lambda: pg.ppo("token_ratio", clip=0.1), "estimator.clip"),
        (lambda: pg.grpo(clip=0.05).with_settings({"estimator": "token_ratio"}), "estimator.clip"),
        (lambda: pg.ppo("token_ratio", num_envs=6), "does not divide num_envs"),
        (lambda: pg.grpo(minibatches=8), "the number of groups"),
        (lambda: pg.normalized("token_ratio"), "a loss"),
        (lambda: pg.verify("token_ratio", "CartPole-v1", behind=[0.1]), "behaviour="),
        (lambda: pg.verify("token_ratio", MDP, behind=[-1]), "KL"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(pg.InputError, match=message):
        call()
