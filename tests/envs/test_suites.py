"""Every adapter against the real suite. A suite that is missing is skipped, unless REQUIRE_SUITES is set."""

import importlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pg_jax as pg
from pg_jax._xla.cpu_forms import rigid_bodies
from pg_jax._xla.rewriting import for_cpu
from pg_jax.cli import main

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore:Brax System", "ignore:np.append"
)
COLUMNS = 8


def need(module):
    return (importlib.import_module if os.environ.get("REQUIRE_SUITES") else pytest.importorskip)(module)


class Case(NamedTuple):
    """What pg_jax is given, and the suite's own way to play it."""

    env: Any
    limit: int
    reset: Callable  # key -> obs, state
    step: Callable  # key, state, action -> obs, state, reward, terminated, ended
    allows: Callable = lambda obs, action: True
    env_params: Any = None
    rows: int = 40
    blows_up: bool = False


def brax_case(given, env, limit, **more):
    env = need("brax.envs.wrappers.training").EpisodeWrapper(env, limit, 1)

    def step(key, state, action):
        state = env.step(state, jnp.clip(action, -1, 1))
        return state.obs, state, state.reward, state.done > state.info["truncation"], state.done > 0

    return Case(given, limit, lambda key: ((state := env.reset(key)).obs, state), step, **more)


def brax():
    envs = need("brax.envs")
    backend = "generalized" if int(need("mujoco").__version__[0]) < 4 else "mjx"
    given = envs.create("inverted_pendulum", episode_length=6, batch_size=3, backend=backend)
    return brax_case(given, envs.get_environment("inverted_pendulum", backend=backend), 6)


def playground():
    """The tasks that need no download terminate only when the physics blows up."""
    env = need("mujoco_playground").registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    short = {"max_steps_in_episode": 5}
    return brax_case("playground/cartpolebalance", env, 5, env_params=short, blows_up=True)


def jumanji_case(env, is_over, allows, **more):
    def reset(key):
        state, timestep = env.reset(key)
        return timestep.observation, state

    def step(key, state, action):
        after, timestep = env.step(state, action)
        return timestep.observation, after, timestep.reward, is_over(state, action, after), timestep.last()

    def is_allowed(obs, action):
        return allows(np.asarray(obs.action_mask), action) or not obs.action_mask.any()

    given = need("jumanji.wrappers").AutoResetWrapper(env)
    return Case(given, env.time_limit, reset, step, is_allowed, **more)


def snake():
    env = need("jumanji").make("Snake-v1", num_rows=2, num_cols=2, time_limit=8)
    return jumanji_case(
        env,
        lambda state, action, after: after.body.all() | ~state.action_mask[action],
        lambda mask, action: mask[action],
    )


def tetris():
    env = need("jumanji").make("Tetris-v0", num_rows=6, num_cols=5, time_limit=4)
    return jumanji_case(env, lambda *step: ~step[2].action_mask.any(), lambda mask, action: mask[*action])


def cleaner():
    generator = need("jumanji.environments.routing.cleaner.generator").RandomGenerator(3, 3, 3)
    env = need("jumanji").make("Cleaner-v0", generator=generator, time_limit=12)
    return jumanji_case(
        env, lambda *step: (step[2].grid != 0).all(), lambda mask, action: mask[[0, 1, 2], action].all()
    )


def craftax():
    name = "Craftax-Classic-Symbolic-v1"
    env = need("craftax.craftax_env").make_craftax_env_from_name(name, auto_reset=False)
    lava = need("craftax.craftax_classic.constants").BlockType.LAVA.value
    params = env.default_params.replace(max_timesteps=150)

    def step(key, state, action):
        obs, state, reward, done, _ = env.step(key, state, action, params)
        return (
            obs,
            state,
            reward,
            (state.player_health <= 0) | (state.map[*state.player_position] == lava),
            done,
        )

    short = {"max_timesteps": 150}
    return Case(f"craftax/{name}", 150, lambda key: env.reset(key, params), step, env_params=short, rows=310)


def navix():
    env = need("navix").make("Navix-Empty-Random-5x5-v0", max_steps=12)

    def step(key, timestep, action):
        timestep = env.step(timestep, action)
        return (
            timestep.observation,
            timestep,
            timestep.reward,
            timestep.step_type == 2,
            timestep.step_type > 0,
        )

    return Case(env, 12, lambda key: ((first := env.reset(key)).observation, first), step)


def xminigrid():
    env, params = need("xminigrid").make("MiniGrid-EmptyRandom-5x5", max_steps=12)

    def step(key, timestep, action):
        timestep = env.step(params, timestep, action)
        return timestep.observation, timestep, timestep.reward, timestep.reward > 0, timestep.last()

    given = need("xminigrid.wrappers").GymAutoResetWrapper(env), params
    return Case(given, 12, lambda key: ((first := env.reset(params, key)).observation, first), step)


def pgx():
    env, limit = need("pgx").make("2048"), 110

    def seen(state):
        return {"observation": state.observation, "action_mask": state.legal_action_mask}

    def step(key, state, action):
        state = env.step(state, action, key)
        ended = state.terminated | (state._step_count == limit)
        return seen(state), state, state.rewards[0], state.terminated, ended

    def reset(key):
        return seen(state := env.init(key)), state

    short = {"max_steps_in_episode": limit}
    return Case("PGX/2048", limit, reset, step, lambda obs, action: obs["action_mask"][action], short, 230)


def with_keys_shown(env):
    """`env`, showing the key of each start. Those of the steps follow from it, for playing them again."""

    class Shown(type(env.env)):
        def begin(self, key, params):
            obs, state = env.env.begin(key, params)
            return (jax.random.key_data(key), obs), (key, 0, state)

        def advance(self, _, state, action, params):
            key, time, state = state
            obs, state, *rest = env.env.advance(jax.random.fold_in(key, time), state, action, params)
            return (jax.random.key_data(key), obs), (key, time + 1, state), *rest

    return Shown(env.env.source, env.env.task), env.params


def checksum(obs):
    numbers = jnp.concatenate([jnp.ravel(leaf).astype(jnp.float32) for leaf in jax.tree.leaves(obs)])
    return numbers @ (1 + jnp.arange(len(numbers)) % 7)


@pytest.mark.parametrize("case", [brax, playground, snake, tetris, cleaner, craftax, navix, xminigrid, pgx])
def test_a_rollout_has_the_steps_of_the_suite(case):
    case = case()
    env = pg.make_env(case.env, case.env_params)
    assert env.horizon == env.traits.truncation_gap == case.limit

    def policy(params, obs):
        is_doomed = case.blows_up & (obs[0][0] % 3 == 0)
        return env.actions.distribution(jnp.where(is_doomed, jnp.nan, jnp.zeros(env.actions.outputs)))

    options = {"num_steps": case.rows, "critic": lambda obs: checksum(obs[1]), "time_limit": "bootstrap"}
    batch = pg.sample_batch(with_keys_shown(env), policy, None, num_envs=COLUMNS, **options)
    batch = jax.device_get(batch.replace(key=None))
    reset, value = jax.jit(lambda key: jax.tree.map(strong, case.reset(key))), jax.jit(checksum)
    step = jax.jit(lambda key, t, *rest: jax.tree.map(strong, case.step(jax.random.fold_in(key, t), *rest)))
    # Physics in a batch rounds otherwise than alone, over a few steps in float32.
    close = {"rtol": 1e-3, "atol": 1e-3} if env.actions.is_bounded else {"rtol": 1e-6}
    starts = []
    for column in range(COLUMNS):
        ended = True
        for row in range(case.rows):
            at = row, column
            if ended:
                starts.append(key := batch.obs[0][at])
                (obs, state), time = reset(key), 0
            for ours, theirs in zip(jax.tree.leaves(batch.obs[1]), jax.tree.leaves(obs), strict=True):
                np.testing.assert_allclose(ours[at], theirs, **close)
            assert case.allows(obs, batch.action[at]) and batch.time[at] == time
            obs, state, reward, terminated, ended = step(key, time, state, batch.action[at])
            time += 1
            assert (batch.terminated[at], batch.truncated[at]) == (terminated, ended and not terminated)
            np.testing.assert_allclose(batch.reward[at], reward, **close)
            np.testing.assert_allclose(batch.next_value[at], 0 if terminated else value(obs), **close)
    assert batch.terminated.any() and batch.truncated.any()
    assert len(np.unique(starts, axis=0)) == len(starts)


def strong(leaf):
    """With no weak type, which would compile the step twice."""
    return jnp.asarray(leaf, jnp.result_type(leaf))


@pytest.mark.parametrize(
    ("module", "name", "horizon"),
    [
        ("brax", "Brax/Hopper", 1000),
        ("brax", "brax/inverted-pendulum/mjx", 1000),
        ("jumanji", "jumanji/snake-v1", 4000),
        ("jumanji", "jumanji/MultiCVRP-v0", 10_000),
        ("craftax", "craftax/Craftax-Classic-Symbolic-v1", 10_000),
        ("navix", "navix/empty-5x5-v0", 100),
        ("xminigrid", "xminigrid/XLand-MiniGrid-R1-9x9", 243),
    ],
)
def test_a_name_gives_one_environment_and_is_looked_at_once(module, name, horizon, compiles):
    need(module)
    env = pg.make_env(name)
    compiles.clear()
    again = pg.make_env(env.name)
    assert again.env is env.env and again.traits == env.traits and env.horizon == horizon
    assert pg.make_env(name, {"max_steps_in_episode": 7}).horizon == 7
    assert not compiles


def test_what_cannot_be_trained_is_refused_by_name():
    wrappers, _ = need("jumanji.wrappers"), need("pgx")
    for env, params, cause in [
        ("pgx/tic_tac_toe", None, "pgx/tic_tac_toe is a two-player game"),
        (need("pgx").make("connect_four"), None, "two-player game"),
        ("jumanji/LevelBasedForaging-v0", None, "2 agents .*MultiToSingleWrapper"),
        ("jumanji/Snake-v1", {"max_steps_in_episode": 5000}, "ends its episodes after 4000 steps"),
        ("jumanji/Snak-v1", None, "Did you mean 'Snake-v1'"),
    ]:
        with pytest.raises(pg.InputError, match=cause):
            pg.make_env(env, params)
    team = pg.make_env(wrappers.MultiToSingleWrapper(need("jumanji").make("LevelBasedForaging-v0")))
    assert team.actions.sizes == (6, 6)


def test_a_suite_goes_through_the_command_line_a_folder_and_a_saved_policy(tmp_path):
    need("jumanji")
    small = "hidden=8 num_envs=4 num_steps=8 env.max_steps_in_episode=6"
    command = f"sweep ppo jumanji/tetris-v0 --steps 64 --seeds 2 --set {small} --save-policies --out"
    status = main([*command.split(), str(tmp_path)])
    assert status == 0 and pg.load(tmp_path).episode_length.max() <= 6
    policy = pg.load_policy(tmp_path, seed=1)
    assert (policy.env.name, policy.env.horizon) == ("jumanji/Tetris-v0", 6)
    _, first = need("jumanji").make("Tetris-v0").reset(jax.random.PRNGKey(0))
    only = jnp.zeros((4, 10), bool).at[3, 2].set(True)
    assert policy.act(first.observation._replace(action_mask=only)).tolist() == [3, 2]


def test_marked_physics_keeps_its_values_in_the_forms_for_a_cpu():
    def turned(a, b):
        return jnp.concatenate([jnp.stack([a @ b, a[0] * b[1]]), jnp.cross(a, b)])

    a, b = np.random.default_rng(0).normal(size=(2, 5, 3)).astype(np.float32)
    program = for_cpu(jax.vmap(rigid_bodies(turned)))
    assert "dot_general" in (text := str(jax.make_jaxpr(program)(a, b))) and "layout_constraint" in text
    wanted = np.column_stack([(a * b).sum(1), a[:, 0] * b[:, 1], np.cross(a, b)])
    np.testing.assert_allclose(jax.jit(program)(a, b), wanted, atol=1e-6)
