import dataclasses
import subprocess
import sys
from typing import NamedTuple

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces
from gymnax.wrappers import LogWrapper, StickyActionWrapper
from gymnax.wrappers.purerl import GymnaxWrapper

import pg_jax as pg
from pg_jax.envs.checking import checked
from tests.envs.zoo import Centred, Curriculum, Limited, Params, Repeated, Shown, Store


def lazy(params, obs):
    return jnp.array([0.0, -jnp.inf])


def variant(base=Store, **members):
    return type("Variant", (base,), members)


def changing(change, base=Store):
    """With `change` applied to what `step_env` returns."""
    return variant(base, step_env=lambda self, *args: change(*base.step_env(self, *args)))()


def test_a_wrapper_that_passes_info_on_is_seen_as_gymnax_shows_it():
    env = Shown(Store(3)), Params(3, growth=0.5)
    batch = pg.sample_batch(env, lazy, None, num_envs=1, critic=lambda obs: obs[0], time_limit="bootstrap")
    np.testing.assert_array_equal(batch.obs.ravel(), [100, 150, 200])
    np.testing.assert_array_equal(batch.next_value.ravel(), [150, 200, 250])


def test_a_state_that_starts_as_an_integer_is_not_cut_and_a_flag_is_negated():
    assert pg.sample_batch(Store(start=0), lazy, None, num_envs=1).reward.sum() == 2.5
    assert pg.exact.objective(pg.tabulate(Store(start=0)), lazy, jnp.zeros(1), gamma=1) == 2.5


def test_counts_and_flags_may_be_used_as_python_values():
    def step_env(self, key, state, action, params):
        for _ in range(params.level + 1 if params.flag else 0):
            obs, after, reward, *rest = Store.step_env(self, key, state, action, params)
            state = state.replace(stock=after.stock)
        return obs, after, reward, *rest

    assert pg.sample_batch(variant(step_env=step_env)(1), lazy, None, num_envs=1).reward.item() == 0.75


def test_an_own_time_limit_holds_for_whole_episodes_and_evaluation():
    env = changing(lambda obs, state, reward, *rest: (obs, state, 1.0, *rest))
    env = dataclasses.replace(env, limit=20, clock="own")
    run = pg.train(
        pg.reinforce("reward_to_go", hidden=(), num_envs=1), env, steps=20, eval_episodes=1, log_points=1
    )
    assert run.curves["episode_length"].item() == run.curves["eval_return"].item() == 20


@pytest.mark.parametrize(
    ("env", "horizon"),
    [
        ((Store(20, "own"), Params(None)), 20),
        (Limited(Store(9), 7), 7),
        (variant(is_truncated=lambda self, state, params: state.time * params.growth >= 2)(), 8),
        (variant(default_params=lambda self: Params(6))(), 6),
        (changing(lambda obs, state, *rest: (obs, state.replace(time=jnp.int32(0)), *rest)), None),
        (variant(is_truncated=lambda self, state, params: state.stock > 1)(50), None),
    ],
    ids=[
        "none stated",
        "wrapper",
        "by a float",
        "params by method",
        "time stands still",
        "by the actions alone",
    ],
)
def test_the_time_limit_is_the_one_that_step_keeps(env, horizon):
    assert pg.make_env(env).horizon == horizon


def test_an_edited_limit_is_seen_and_an_unchanged_environment_compiles_nothing(caplog):
    env = Limited(Store(9), 7)
    made = pg.make_env(env)
    with jax.log_compiles():
        assert pg.make_env(Limited(Store(9), 7), {"growth": 0.5}).horizon == 7
    assert "Compiling" not in caplog.text
    env.limit = 5
    assert pg.make_env(made).horizon == 5


def test_lasting_state_is_never_lost():
    env = pg.make_env(Curriculum(Store(), goal=1e6))
    with pytest.raises(pg.InputError, match="keeps state .* but reinforce starts"):
        pg.train(pg.reinforce(), env, steps=100)
    with pytest.raises(pg.InputError, match="but evaluation starts"):
        pg.train(pg.a2c(), env, steps=256, eval_episodes=1)
    with pytest.raises(pg.InputError, match="but a table starts"):
        pg.tabulate(env)
    assert not pg.make_env(Shown(LogWrapper(StickyActionWrapper(Store(), 0.5)))).traits.lasting


def test_a_random_start_is_told_from_lasting_state():
    cartpole, _ = gymnax.make("CartPole-v1")
    assert pg.make_env(Centred(cartpole)).traits.lasting
    repeated = pg.make_env(Repeated(cartpole))
    assert (repeated.horizon, repeated.traits.lasting) == (250, False)


@pytest.mark.parametrize("library", [spaces, gymnasium.spaces], ids=["gymnax", "gymnasium"])
def test_integer_actions_are_whole_and_within_bounds(library):
    box = library.Box(0, 10, (4,), np.int32)
    env = pg.make_env(variant(action_space=lambda self, params: box)())
    action = env.native_action(jnp.array([-3, 2.4, 2.6, 1e20]))
    assert action.dtype == jnp.int32 and action.tolist() == [0, 2, 3, 10]
    assert pg.make_env(variant(action_space=lambda self, params: library.Discrete(3))()).num_actions == 3


class Timeless(NamedTuple):
    stock: float


class FourValues(GymnaxWrapper):
    def step(self, key, state, action, params):
        return self._env.step(key, state, action, params)[:4]


class LimitedAndShown(Limited):
    def step(self, key, state, action, params=None):
        obs, *rest = super().step(key, state, action, params)
        return 100 * obs, *rest


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ((Store(), Params(None)), "If max_steps_in_episode is None"),
        (("CartPole-v1", gymnax.make("CartPole-v1")[1].replace(max_steps_in_episode=None)), "is None"),
        (changing(lambda obs, state, *rest: (obs, Timeless(state.stock), *rest)), "a field `time`"),
        (Store(start=np.int32(0)), r"state.stock is int32\[\] after a reset, but float32\[\] after"),
        (changing(lambda obs, *rest: (obs[0], *rest)), r"observation is float32\[1\] after a reset"),
        (changing(lambda obs, *rest: ({"x": obs}, *rest)), "starts with .* but steps to"),
        (changing(lambda obs, *rest: (object(), *rest)), "must be pytrees of arrays"),
        (LogWrapper(Store(start=0)), "same shapes and types"),
        (FourValues(Store()), "as in gymnax 1.1"),
        (LimitedAndShown(Store()), "it must do to that too"),
        (variant(observation_space=lambda self, params: spaces.Discrete(2))(), "outside of it"),
        (Store(actions=spaces.Box(1.0, 0.0, (1,))), "low <= high"),
        (variant(action_space=lambda *_: gymnasium.spaces.Discrete(2, start=1))(), "gymnasium.spaces"),
        (gymnasium.make("CartPole-v1"), "from gymnasium"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_cause(env, cause):
    with pytest.raises(pg.InputError, match=cause):
        pg.make_env(env)


def test_another_package_under_the_name_of_gymnax_is_named(tmp_path):
    (tmp_path / "gymnax").mkdir()
    (tmp_path / "gymnax" / "__init__.py").touch()
    (tmp_path / "fork-1.dist-info").mkdir()
    (tmp_path / "fork-1.dist-info" / "METADATA").write_text("Name: a-fork\nVersion: 1\n")
    (tmp_path / "fork-1.dist-info" / "top_level.txt").write_text("gymnax\n")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import pg_jax; pg_jax.make_env('CartPole-v1')"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "InputError" in error and "Installed under that name: a-fork" in error


@pytest.mark.parametrize("name", ["Pendulum-v1", "DeepSea-bsuite", "BernoulliBandit-misc"])
def test_what_is_trusted_passes_the_check(name):
    env = pg.make_env(name)
    assert checked(env).with_traits(dtypes=None).traits == env.traits


@pytest.mark.parametrize(
    "space", [gymnasium.spaces.MultiDiscrete([2, 3]), spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)])]
)
def test_several_choices_are_read_from_a_space(space):
    env = pg.make_env(variant(action_space=lambda self, params: space)())
    assert (env.actions.kind, env.actions.sizes, env.bounds) == ("multi-discrete", (2, 3), None)
    with pytest.raises(pg.InputError, match=r"needs a MultiCategorical .* \(5,\) and sizes \(2, 3\)"):
        pg.sample_batch(env, lambda params, obs: pg.Categorical(jnp.zeros(5)), None)


def test_a_suite_that_is_not_installed_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "navix", None)
    monkeypatch.delitem(sys.modules, "pg_jax.envs.suites.navix", raising=False)
    with pytest.raises(pg.InputError, match=r"pip install navix\. .*\[navix\]"):
        pg.make_env("Navix/Empty-5x5-v0")
    with pytest.raises(pg.InputError, match="Unknown suite 'barx'. Did you mean 'brax'"):
        pg.make_env("barx/hopper")
