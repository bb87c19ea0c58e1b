import dataclasses

import flax.linen as nn
import gymnax
import jax
import numpy as np
import pytest
from gymnax.wrappers import FlattenObservationWrapper

import pg_jax as pg
from pg_jax.algorithms.base import Agent
from pg_jax.storage.policies import TrainedPolicy
from tests.runs.toys import ENV, sweep, walk


def untrained(algorithm, env):
    env = pg.make_env(env)
    return TrainedPolicy(algorithm, env, jax.jit(algorithm.init)(jax.random.key(0), env).agent)


def test_the_normaliser_is_saved_and_never_moved(tmp_path):
    # The action's mean is the first number that the network sees.
    first = pg.Network(
        lambda params, obs: pg.Gaussian(obs[:1] + params, params), lambda key, obs: np.zeros(1)
    )
    policy = untrained(pg.a2c(policy=first, normalize_obs=True), "Pendulum-v1")
    moments = policy.agent.obs_moments
    moments = moments._replace(mean=moments.mean + 100, variance=0 * moments.variance + 100)
    file = dataclasses.replace(policy, agent=Agent(policy.params, moments)).save(tmp_path / "policy")
    with pytest.raises(pg.InputError, match="network of your own.*policy="):
        pg.load_policy(file)
    loaded = pg.load_policy(file, policy=first)
    assert loaded.evaluate(2) == loaded.evaluate(2) != loaded.evaluate(2, seed=1)
    np.testing.assert_allclose(loaded.act([110, 0, 0]), [1], rtol=1e-6)


@pytest.mark.parametrize(
    ("algorithm", "env", "obs"),
    [
        (
            pg.ppo(hidden=(5,), activation="relu", squash="tanh", log_std=-1),
            ("Pendulum-v1", {"max_torque": 9}),
            np.eye(3),
        ),
        (pg.reinforce(policy=pg.TablePolicy(4)), ("FrozenLake-misc", None), np.arange(16)),
        (pg.dqn(hidden=(3,), epsilon=0.7, buffer_size=1000), (ENV, None), np.ones((2, 5, 4))),
    ],
)
def test_built_in_networks_and_environments_are_made_again(tmp_path, algorithm, env, obs):
    policy = untrained(algorithm, pg.make_env(*env))
    policy.save(tmp_path)
    loaded, key = pg.load_policy(tmp_path), jax.random.key(1)
    assert len(np.unique(policy.act(obs, key))) > 1
    np.testing.assert_array_equal(loaded.act(obs, key), policy.act(obs, key))


class Own(nn.Module):
    width: int = 2

    @nn.compact
    def __call__(self, obs):
        return nn.Dense(2)(nn.Dense(self.width, param_dtype="bfloat16")(obs))


def test_a_users_network_and_environment_are_passed_in_again(tmp_path):
    env = FlattenObservationWrapper(gymnax.make(ENV)[0])
    policy = untrained(pg.a2c(policy=Own(), critic=None), env)
    file = policy.save(tmp_path / "own.npz")
    with pytest.raises(pg.InputError, match="environment of your own.*env="):
        pg.load_policy(file, policy=Own())
    with pytest.raises(pg.InputError, match="do not fit"):
        pg.load_policy(file, policy=Own(3), env=env)
    jax.tree.map(
        np.testing.assert_array_equal, pg.load_policy(file, policy=Own(), env=env).params, policy.params
    )
    with pytest.raises(pg.InputError, match=r"has shape \(4,\), but this is \(3,\)"):
        policy.act(np.zeros(3))
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(pg.InputError, match="cut off"):
        pg.load_policy(file)


def test_any_run_of_a_sweep_can_be_loaded(tmp_path):
    grid = {"drift": [1, 2, 3], "env.gravity": [4, 5]}
    results = sweep(grid=grid, seeds=3, out=tmp_path / "kept", save_policies=True)
    point = {"drift": 2, "env.gravity": 5}
    loaded = pg.load_policy(tmp_path / "kept", seed=2, point=point, algorithm=walk())
    assert loaded.params == results["episode_return"].sel(point).sel(seed=2)[-1]
    assert loaded.env.params.gravity == 5
    for options, message in [
        ({"point": point}, "3 seeds"),
        ({"seed": 0, "point": {"drift": 2}}, "2 points of the grid fit"),
        ({"seed": 0, "point": {"drift": 7}}, "never 7"),
        ({"seed": 9, "point": point}, "no finished run of seed 9"),
        ({"seed": 0, "point": point}, "algorithm of your own"),
    ]:
        with pytest.raises(pg.InputError, match=message):
            pg.load_policy(tmp_path / "kept", **options)
    sweep(seeds=2, out=tmp_path / "not")
    with pytest.raises(pg.InputError, match="save_policies=True"):
        pg.load_policy(tmp_path / "not", seed=0)
