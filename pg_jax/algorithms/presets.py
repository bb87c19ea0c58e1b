"""Settings for particular environments: a rule for each kind, and on top of it what sweeps found."""

from typing import Any

import jax

from pg_jax._util import checks
from pg_jax._util.precision import float32
from pg_jax.algorithms.base import Algorithm
from pg_jax.algorithms.optimizers import is_built
from pg_jax.algorithms.recipes import RECIPES
from pg_jax.envs import Env, make_env

Settings = dict[str, Any]

_RAW: Settings = {"normalize_obs": False, "normalize_rewards": False}
_MINATAR: Settings = {"activation": "relu", "num_envs": 64, "entropy_bonus": 0.01, **_RAW}
# The grids of suites hold codes and counts, not just 0 and 1.
_GRIDS: Settings = {"activation": "relu", "entropy_bonus": 0.01, "normalize_obs": True, "learning_rate": 2e-3}

# By algorithm, and by the environment's name, the family after its dash, or its suite.
# Tuned on seeds from 1000 on.
_TUNED: dict[tuple[str, str], Settings] = {
    ("reinforce", "CartPole-v1"): {"learning_rate": 2e-3, **_RAW},
    ("reinforce", "Pendulum-v1"): {"gamma": 0.98, "num_envs": 4, "max_grad_norm": 1.0},
    ("a2c", "CartPole-v1"): {"learning_rate": 3e-3, "anneal": False, **_RAW},
    ("a2c", "Acrobot-v1"): {"learning_rate": 3e-3, "normalize_rewards": False},
    ("a2c", "Pendulum-v1"): {"gamma": 0.95, "learning_rate": 1e-3},
    ("a2c", "MinAtar"): {**_MINATAR, "num_steps": 8, "learning_rate": 1e-3},
    ("ppo", "CartPole-v1"): {"learning_rate": 3e-3, **_RAW},
    ("ppo", "Acrobot-v1"): {"learning_rate": 4e-3, "estimator.lam": 0.8},
    ("ppo", "Pendulum-v1"): {"gamma": 0.97, "learning_rate": 2e-3, "entropy_bonus": 0.01},
    ("ppo", "MountainCar-v0"): {
        "learning_rate": 4e-3,
        "num_steps": 16,
        "minibatches": 2,
        "estimator.lam": 0.98,
    },
    ("ppo", "MountainCarContinuous-v0"): {"gamma": 0.999, "learning_rate": 3e-3, "activation": "tanh"},
    ("ppo", "MinAtar"): {**_MINATAR, "num_steps": 128, "minibatches": 8, "learning_rate": 2e-3},
    ("ppo", "Breakout-MinAtar"): {"learning_rate": 5e-3, "entropy_bonus": 0.04},
    ("ppo", "SpaceInvaders-MinAtar"): {"learning_rate": 5e-3},
    ("ppo", "brax"): {"activation": "tanh"},
    ("ppo", "playground"): {"activation": "tanh", "learning_rate": 3e-3, "gamma": 0.98},
    ("ppo", "jumanji"): _GRIDS,
    ("ppo", "craftax"): {**_GRIDS, "normalize_obs": False, "estimator.lam": 0.8},
    ("ppo", "navix"): _GRIDS,
    ("ppo", "xminigrid"): _GRIDS,
    ("ppo", "pgx"): {**_GRIDS, "normalize_obs": False},
    ("trpo", "CartPole-v1"): {"anneal": False, **_RAW},
    ("trpo", "Acrobot-v1"): {"learning_rate": 3e-3, "normalize_rewards": False},
    ("trpo", "Pendulum-v1"): {"gamma": 0.98, "activation": "tanh", "anneal": False},
    ("impala", "CartPole-v1"): _RAW,
    ("impala", "Acrobot-v1"): {"learning_rate": 1.5e-3},
    ("impala", "Pendulum-v1"): {"gamma": 0.95, "entropy_bonus": 0.0},
    ("impala", "MinAtar"): {**_MINATAR, "num_steps": 8},
    ("dqn", "CartPole-v1"): {"learning_rate": 2e-3, "target_period": 1000, "buffer_size": 20_000},
    ("dqn", "Acrobot-v1"): {"learning_rate": 3e-3},
    ("q_learning", "CartPole-v1"): {"normalize_obs": False},
}

# On top of those, with `recurrent`. Velocities must be read off small changes, which standardising magnifies.
_WITH_MEMORY: dict[tuple[str, str], Settings] = {
    ("ppo", "CartPole-v1"): {"normalize_obs": True, "normalize_rewards": True},
}


def preset(algorithm: str, env: Any, **settings: Any) -> Algorithm:
    """The named algorithm with settings that suit `env`, and any of your own on top.

    Presets anneal the learning rate over whatever budget they are given.
    """
    name, env = checks.choice("algorithm", algorithm, RECIPES), make_env(env)
    default = RECIPES[name]()
    suited = {key: value for key, value in _by_kind(env).items() if key in default.settings()}
    if default.collector.group_size:
        # Scaled rewards would change the weight of a KL term, which estimators for groups often have.
        suited["normalize_rewards"] = False
    for place in (env.name.rpartition("-")[2], env.name.partition("/")[0], env.name):
        suited |= _TUNED.get((name, place), {})
    if not checks.is_none(settings.get("recurrent") or None):
        suited |= _WITH_MEMORY.get((name, env.name), {})
    # A rate that comes with the caller's own optimiser or schedule is theirs to anneal.
    if is_built(settings.get("optimizer")) or callable(settings.get("learning_rate")):
        suited["anneal"] = False
    return default.with_settings(suited).with_settings(settings)


def _by_kind(env: Env) -> Settings:
    with float32():
        obs = jax.tree.leaves(jax.eval_shape(env.blank_obs))
    # Images, grids and one-hot states are small and sparse as they are; standardising blows up rare cells.
    is_measured = not env.traits.classes and env.name != "TabularMDP" and all(leaf.ndim <= 1 for leaf in obs)
    settings: Settings = {"anneal": True, "normalize_obs": is_measured, "normalize_rewards": True}
    return settings | {"activation": "relu"} if env.actions.is_bounded else settings
