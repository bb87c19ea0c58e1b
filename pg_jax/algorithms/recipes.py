"""The named algorithms. Each takes any of its settings as a keyword; docs/algorithms.md lists them."""

from collections.abc import Callable
from typing import Any

from pg_jax import estimators
from pg_jax._util.configured import configure
from pg_jax.algorithms.base import Algorithm
from pg_jax.algorithms.policy_gradient import PolicyGradient
from pg_jax.algorithms.updates import Clipped
from pg_jax.algorithms.updates.trust_region import TrustRegion
from pg_jax.algorithms.value_based import DQN, QLearning
from pg_jax.batch import lambda_returns
from pg_jax.collect.collectors import Episodes
from pg_jax.critics import Critic

_NORMALIZED_GAE = estimators.normalized(estimators.gae)
_GROUP_RELATIVE = configure(estimators.group_normalized, outcome=True)


def reinforce(estimator: Any = estimators.baseline, **settings: Any) -> PolicyGradient:
    """REINFORCE (Williams, 1992): one gradient step for every `num_envs` whole episodes, with gamma^t.

    A batch is [T, num_envs], where T is the time limit, or `num_steps` if that is to cut episodes sooner.
    It learns a baseline if the estimator reads one.
    """
    recipe = PolicyGradient(
        name="reinforce",
        collects=Episodes,
        num_envs=8,
        time_limit="terminal",
        discount_steps=True,
        critic=Critic(),
        activation="relu",
        learning_rate=3e-3,
    )
    return recipe.with_settings({"estimator": estimator, **settings})


def grpo(estimator: Any = _GROUP_RELATIVE, **settings: Any) -> PolicyGradient:
    """GRPO (Shao et al., 2024): `epochs * minibatches` clipped steps on whole episodes, in groups.

    A batch is [T, num_envs], and each run of `group_size` columns shares a start. Minibatches are whole
    groups. It learns a critic only if the estimator reads one.
    """
    recipe = PolicyGradient(
        name="grpo",
        collects=Episodes,
        num_envs=32,
        group_size=8,
        gamma=1.0,
        time_limit="terminal",
        discount_steps=True,
        critic=Critic(),
        update=Clipped(epochs=2, minibatches=1, clip=0.2),
        activation="relu",
        learning_rate=4e-4,
        max_grad_norm=1.0,
    )
    return recipe.with_settings({"estimator": estimator, **settings})


def a2c(estimator: Any = estimators.gae, **settings: Any) -> PolicyGradient:
    """A2C (Mnih et al., 2016): one gradient step for every segment [num_steps, num_envs]."""
    recipe = PolicyGradient(
        name="a2c",
        num_envs=16,
        num_steps=16,
        discount_steps=False,
        critic=Critic(target=lambda_returns),
        learning_rate=2e-3,
        max_grad_norm=0.5,
    )
    return recipe.with_settings({"estimator": estimator, **settings})


def ppo(estimator: Any = _NORMALIZED_GAE, **settings: Any) -> PolicyGradient:
    """PPO (Schulman et al., 2017): `epochs * minibatches` clipped steps on each segment.

    A segment is [num_steps, num_envs].
    """
    recipe = PolicyGradient(
        name="ppo",
        num_envs=16,
        num_steps=64,
        discount_steps=False,
        critic=Critic(target=lambda_returns),
        update=Clipped(epochs=4, minibatches=4, clip=0.2),
        learning_rate=1e-3,
        max_grad_norm=0.5,
    )
    return recipe.with_settings({"estimator": estimator, **settings})


def trpo(estimator: Any = _NORMALIZED_GAE, **settings: Any) -> PolicyGradient:
    """TRPO (Schulman et al., 2015): one natural-gradient step of KL `max_kl` on each segment.

    A segment is [num_steps, num_envs]. The optimiser's settings, `epochs` and `minibatches` are the
    critic's.
    """
    recipe = PolicyGradient(
        name="trpo",
        num_envs=16,
        num_steps=128,
        discount_steps=False,
        critic=Critic(target=lambda_returns),
        update=TrustRegion(max_kl=0.01, epochs=5, minibatches=8),
        learning_rate=2e-3,
    )
    return recipe.with_settings({"estimator": estimator, **settings})


def impala(estimator: Any = estimators.vtrace, **settings: Any) -> PolicyGradient:
    """IMPALA (Espeholt et al., 2018), synchronous: A2C whose actors are `lag` updates behind.

    A batch is a segment [num_steps, num_envs].
    """
    recipe = PolicyGradient(
        name="impala",
        num_envs=16,
        num_steps=16,
        lag=4,
        discount_steps=False,
        critic=Critic(),
        entropy_bonus=0.01,
        learning_rate=1e-3,
        max_grad_norm=0.5,
    )
    return recipe.with_settings({"estimator": estimator, **settings})


def dqn(**settings: Any) -> DQN:
    """DQN (Mnih et al., 2015) with double Q-learning. `policy` is a network from one observation to Q [A]."""
    recipe = DQN(name="dqn", num_envs=8, num_steps=4, updates=4, activation="relu", max_grad_norm=10.0)
    return recipe.with_settings(settings)


def q_learning(**settings: Any) -> QLearning:
    """Online one-step Q-learning (Watkins, 1989). With `hidden=()` on one-hot observations, Q is a table.

    `policy` is a network from one observation to Q [A].
    """
    return QLearning(name="q_learning", num_envs=16, num_steps=1, activation="relu").with_settings(settings)


RECIPES: dict[str, Callable[..., Algorithm]] = {
    "reinforce": reinforce,
    "grpo": grpo,
    "a2c": a2c,
    "ppo": ppo,
    "trpo": trpo,
    "impala": impala,
    "dqn": dqn,
    "q_learning": q_learning,
}
