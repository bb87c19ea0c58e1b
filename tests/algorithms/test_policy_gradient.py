import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import pg_jax as pg
from pg_jax._xla.compiling import jit
from pg_jax.algorithms import normalizers
from pg_jax.estimators import CATALOGUE
from tests.probe_envs import Scripted, box

MDP = pg.exact.random_mdp(1, num_states=4, num_actions=3, num_terminal=1, horizon=5)
TABLE = pg.TablePolicy(3)


def flat(tree):
    return np.asarray(ravel_pytree(tree)[0])


def updates(algorithm, env, count=1):
    """The states before and after, and every update's metrics."""
    env = pg.make_env(env)

    def run():
        first = algorithm.init(jax.random.key(0), env)
        return first, *jax.lax.scan(lambda state, _: algorithm.step(state, env), first, length=count)

    return jit(run)()


def traced(algorithm, env):
    env = pg.make_env(env)
    return jax.eval_shape(lambda a: a.step(a.init(jax.random.key(0), env), env), algorithm)


@pytest.mark.parametrize("estimator", ["baseline", "trajectory_control", "dice"])
@pytest.mark.slow
def test_reinforce_with_sgd_moves_along_the_exact_gradient(estimator):
    episodes, settings = 200_000, {"gamma": 0.7, "policy": TABLE, "hidden": ()}
    algorithm = pg.reinforce(estimator, optimizer=optax.sgd(1.0), num_envs=episodes // 100, **settings)
    env = pg.make_env(MDP)

    def moved(key):
        return algorithm.step(algorithm.init(key, env), env)[0].agent.params["params"]["table"]

    steps = np.asarray(jit(jax.vmap(moved))(jax.random.split(jax.random.key(0), 100)), np.float64)
    exact = pg.exact.gradient(MDP, pg.table_policy, np.zeros((4, 3)), gamma=0.7)
    error = steps.std(axis=0, ddof=1) / 10
    assert np.all(np.abs(steps.mean(axis=0) - exact) <= 4.5 * error)
    assert np.linalg.norm(error) < 0.05 * np.linalg.norm(exact)


@pytest.mark.parametrize("name", CATALOGUE)
def test_every_estimator_trains(name):
    # One step from each of two states, in which different actions pay.
    env = Scripted(1, lambda s, a: 1.0 * (a == s.coin), obs=lambda s: jax.nn.one_hot(s.coin, 2))
    _, _, metrics = updates(pg.reinforce(name, hidden=(), learning_rate=0.1, num_envs=16), env, 60)
    assert metrics["episode_return"].total[-10:].sum() / 160 > 0.9


def test_the_policy_loss_does_not_reach_the_critic():
    critic = pg.Critic("value", loss=lambda output, action, target: 0 * output[0])
    first, last, _ = updates(pg.ppo(critic=critic, hidden=(4,), num_envs=4, num_steps=8), MDP)
    np.testing.assert_array_equal(flat(last.memory.critic.params), flat(first.memory.critic.params))
    assert not np.array_equal(flat(last.agent.params), flat(first.agent.params))


def test_a_running_mean_is_applied_before_it_is_fitted():
    def own_value(batch):
        return batch.value

    env = Scripted(1, lambda state, action: 8.0)
    first, last, metrics = updates(pg.reinforce(own_value, critic=pg.running_mean(0.5), hidden=()), env, 2)
    assert metrics["gradient_norm"].total[0] == 0
    assert last.memory.critic.params == 6


@pytest.mark.parametrize(
    ("algorithm", "outputs"),
    [
        (pg.reinforce("reward_to_go"), None),
        (pg.reinforce("reward_to_go", time_limit="bootstrap"), 1),
        (pg.reinforce("baseline"), 1),
        (pg.reinforce("baseline", critic=None), None),
        (pg.a2c("reward_to_go"), 1),
        (pg.a2c("advantage"), 3),
    ],
)
def test_the_critic_is_the_least_that_the_estimator_reads(algorithm, outputs):
    critic = traced(algorithm, MDP)[0].memory.critic
    assert (critic and critic.params["params"]["Linear_2"]["bias"].size) == outputs


def test_the_normaliser_stands_still_during_an_update():
    def checked(batch):
        now = batch.distribution.log_prob(batch.action)
        return jnp.where(jnp.abs(now - batch.behaviour_log_prob) < 1e-5, batch.reward, jnp.nan)

    # With no learning, any KL between the acting policy and the one in the loss is the normaliser's doing.
    policy = pg.Network(lambda params, obs: params * obs[:2], lambda key, obs: jnp.full(2, 3.0))
    algorithm = pg.ppo(checked, policy=policy, normalize_obs=True, learning_rate=0, num_envs=4, critic=None)
    _, last, metrics = updates(algorithm, "CartPole-v1", 3)
    assert last.agent.obs_moments.samples == 3 * 4 * 64
    assert np.isfinite(flat(last.agent.params)).all()
    assert np.abs(metrics["kl"].total).max() < 1e-6


def test_moments_merge_as_if_computed_at_once():
    rng = np.random.default_rng(0)
    samples, valid = rng.normal(100, 10, (3, 6, 5, 2)).astype(np.float32), rng.random((3, 6, 5)) < 0.7
    moments = normalizers.no_moments(jnp.zeros(2))
    for part, real in zip(samples, valid):
        moments = normalizers.merged(moments, part, real)
    np.testing.assert_allclose(moments.mean, samples[valid].mean(axis=0), rtol=1e-6)
    # Differences from a mean that is ten spreads away lose one digit.
    np.testing.assert_allclose(moments.variance, samples[valid].var(axis=0), rtol=1e-5)


def test_normalised_rewards_make_training_blind_to_their_scale():
    def learned(scale):
        env = Scripted(4, lambda state, action: scale * (action + 1.0))
        algorithm = pg.a2c("reward_to_go", normalize_rewards=True, critic=None, hidden=(), learning_rate=0)
        return updates(algorithm.with_settings({"num_steps": 6}), env, 3)[2]

    small, large = learned(1.0), learned(1024.0)
    np.testing.assert_allclose(
        large["gradient_norm"].total / small["gradient_norm"].total, [1024, 1, 1], rtol=1e-5
    )
    np.testing.assert_array_equal(large["episode_return"].total, 1024 * small["episode_return"].total)


def test_impala_acts_with_the_parameters_of_lag_updates_ago():
    # The one parameter grows by 1 in each update, and is the first action's logit.
    @pg.gradient_estimator
    def age(batch, policy, params):
        odds = jnp.exp(batch.behaviour_log_prob[0, 0])
        acting = jnp.where(batch.action[0, 0] == 0, 1, -1) * jnp.log(odds / (1 - odds))
        return {"logit": 1.0, "age": params["logit"] - acting - params["age"]}

    policy = pg.Network(lambda p, obs: jnp.array([p["logit"], 0]), lambda *_: {"logit": 0.0, "age": 0.0})
    settings = {"optimizer": optax.sgd(1.0), "max_grad_norm": None, "entropy_bonus": 0, "num_steps": 1}
    _, last, _ = updates(pg.impala(age, policy=policy, lag=3, **settings), Scripted(2, lambda s, a: 0.0), 6)
    assert last.agent.params["age"] == pytest.approx(3, abs=1e-4)


@pytest.mark.parametrize("recipe", [pg.ppo, pg.trpo, pg.dqn])
def test_masked_actions_are_never_taken(recipe):
    def obs(state):
        return {"time": jnp.float32(state.time), "action_mask": jnp.arange(3) != state.coin}

    env = Scripted(
        3, lambda s, a: 1.0 * (a == s.coin), obs=obs, actions=gymnax.environments.spaces.Discrete(3)
    )
    own = {"warmup": 0} if recipe is pg.dqn else {"entropy_bonus": 0.1}
    algorithm = recipe(hidden=(), normalize_obs=True, num_envs=4, num_steps=8, **own)
    first, last, metrics = updates(algorithm, env, 4)
    assert metrics["episode_return"].count.all()
    assert not metrics["episode_return"].total.any()
    assert np.isfinite(flat(last.agent.params)).all()


@pytest.mark.parametrize(
    "algorithm",
    [
        pg.reinforce(squash="clipped_score", learning_rate=0.03),
        pg.a2c(squash="tanh", state_dependent_std=True, learning_rate=optax.cosine_decay_schedule(0.05, 150)),
        pg.trpo(num_steps=8, log_std=-1.0),
    ],
    ids=lambda algorithm: algorithm.name,
)
def test_continuous_actions_find_the_best_one(algorithm):
    env = Scripted(
        1, lambda state, action: -((action[0] - 1.2) ** 2), ends=lambda state: True, actions=box(2.0)
    )
    _, last, _ = updates(algorithm.with_settings({"hidden": (), "num_envs": 32}), env, 150)
    action = algorithm.with_settings({"hidden": ()}).act(last.agent, pg.make_env(env), jnp.zeros(1))
    assert action[0] == pytest.approx(1.2, abs=0.2)


def test_a_convolution_is_the_one_that_flax_computes():
    image = jax.random.normal(jax.random.key(0), (6, 5, 2))
    network = pg.MLP(3, hidden=(), activation="relu", channels=4)
    params = network.init(jax.random.key(1), image)["params"]
    first = {"kernel": params["Linear_0"]["kernel"].T.reshape(3, 3, 2, 4), "bias": params["Linear_0"]["bias"]}
    features = nn.relu(nn.Conv(4, (3, 3), padding="VALID").apply({"params": first}, image))
    np.testing.assert_allclose(
        network.apply({"params": params}, image), params["Linear_1"]["kernel"] @ features.ravel(), atol=1e-5
    )


@pytest.mark.parametrize("name", [name for name in gymnax.registered_envs if "MNIST" not in name])
def test_ppo_traces_on_every_environment(name):
    # experiments/every_env.py also compiles and runs them all.
    state, metrics = traced(pg.preset("ppo", name), name)
    assert metrics["episode_return"].total.dtype == jnp.float32
    assert all(x.dtype == jnp.float32 for x in jax.tree.leaves(state.agent.params))


def branches(batch, *, lam=0.5):
    return batch.reward if lam > 0 else batch.value


@pytest.mark.parametrize(
    ("make", "env", "message"),
    [
        (lambda: pg.ppo("dice"), MDP, "dice returns a gradient, but ppo"),
        (lambda: pg.trpo("optimal_baseline"), MDP, "optimal_baseline returns a gradient, but trpo"),
        (lambda: pg.a2c("all_action"), "Pendulum-v1", "all_action .* needs discrete actions"),
        (lambda: pg.a2c("advantage", critic="value"), MDP, "advantage .* critic='q'"),
        (lambda: pg.reinforce("leave_one_out", num_envs=1), MDP, "leave_one_out .* at least 2"),
        (lambda: pg.dqn(), "Pendulum-v1", "dqn .* continuous"),
        (lambda: pg.q_learning(), "Pendulum-v1", "q_learning .* continuous"),
        (lambda: pg.ppo(gamma=1.5), MDP, r"gamma must be in \[0, 1\]"),
        (lambda: pg.ppo(learning_rat=1), MDP, "Did you mean 'learning_rate'"),
        (lambda: pg.ppo(lam=1), MDP, "Did you mean 'estimator.lam'"),
        (lambda: pg.ppo(minibatches=7), MDP, "does not divide"),
        (lambda: pg.ppo(optimizer=optax.sgd(0.1), learning_rate=0.1), MDP, "has no effect"),
        (lambda: pg.ppo(policy=pg.table_policy), MDP, "pg.Network"),
        (lambda: pg.ppo(channels=4), MDP, r"\[H, W, C\]"),
        (lambda: pg.ppo(branches), MDP, "branches needs the value of a traced array"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(make, env, message):
    with pytest.raises(pg.InputError, match=message):
        traced(make(), env)


def test_ppo_stops_at_the_first_step_that_finds_the_policy_too_far():
    # One state, in which the second action has a weight of 1 and the first of 0.
    env, policy = (
        pg.make_env(Scripted(1, lambda s, a: 1.0 * a)),
        pg.Network(lambda p, o: p, lambda k, o: jnp.zeros(2)),
    )
    settings = {"policy": policy, "critic": None, "optimizer": optax.sgd(0.1), "minibatches": 1}
    algorithm = pg.ppo(lambda batch: batch.reward, clip=np.inf, epochs=6, target_kl=1.0, **settings)

    def update(target_kl):
        limited = algorithm.replace(update=algorithm.update.replace(target_kl=target_kl))
        state, metrics = limited.step(limited.init(jax.random.key(0), env), env)
        return state.agent.params, metrics["skipped"].total, metrics["episode_return"].total / 1024

    params, skipped, (share, *_) = jit(jax.vmap(update))(jnp.array([0, 0.005, np.inf]))
    path = [0.0]  # of the second logit; the first is its negative
    for _ in range(6):
        chance = 1 / (1 + np.exp(-2 * path[-1]))
        path.append(path[-1] + 0.1 * float(share) * chance * (1 - chance) / 0.5)
    ratios = 2 / (1 + np.exp(np.outer(path, [2, -2])))
    taken = int(np.argmax((ratios - 1 - np.log(ratios)) @ [1 - share, share] > 0.005))
    assert 1 < taken < 6
    np.testing.assert_allclose(params[:, 1], [path[1], path[taken], path[6]], atol=1e-6)
    np.testing.assert_allclose(skipped, [5 / 6, 1 - taken / 6, 0], atol=1e-6)


def test_the_entropy_bonus_moves_in_a_line_over_the_budget():
    env, logits = pg.make_env(Scripted(1, lambda s, a: 0.0)), jnp.array([1.0, 0.0])
    settings = {"policy": pg.Network(lambda p, o: p, lambda k, o: logits), "optimizer": optax.sgd(1.0)}
    algorithm = pg.a2c("reward_to_go", critic=None, entropy_bonus=0.5, final_entropy_bonus=0.1, **settings)
    first = algorithm.init(jax.random.key(0), env)
    moved = jit(jax.vmap(lambda at: algorithm.step(first, env, at)[0].agent.params))(jnp.array([0, 0.25, 1]))
    slope = -np.e / (1 + np.e) ** 2  # of the entropy, in the first logit
    np.testing.assert_allclose(moved[:, 0] - 1, slope * np.array([0.5, 0.4, 0.1]), atol=1e-6)
    with pytest.raises(pg.InputError, match="final_entropy_bonus"):
        pg.ppo(entropy_bonus=optax.linear_schedule(1, 0, 10))
