"""The exact side of a probe: each run's return, objective and gradient, from the environment's tables."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from pg_jax._xla.compiling import jit
from pg_jax.algorithms.base import Agent
from pg_jax.algorithms.normalizers import normalized_obs
from pg_jax.algorithms.policy_gradient import PolicyGradient
from pg_jax.critics import prediction
from pg_jax.distributions import Categorical, Distribution
from pg_jax.envs import Env
from pg_jax.exact.differentiable import Differentiable
from pg_jax.exact.models.mdp import TabularMDP
from pg_jax.exact.policies import StatePolicy
from pg_jax.types import Objective, Policy, StepObjective

# Numbers that the exact gradients of the runs of one call may hold at once.
_EXACT_ENTRIES = 2**24


class Measurement(NamedTuple):
    """Of one run: the `mean` [K, P] and `variance` [K] of the estimates, and all that its target needs."""

    mean: Any
    variance: Any
    agent: Agent
    critic_params: Any
    spread: Any
    gamma: Any
    reference: Agent | None
    objective: Objective | None


def _uniform(logits: Array, obs: Any) -> Categorical:
    return Categorical(logits)


def tables_of(mdp: TabularMDP) -> Differentiable:
    """The undiscounted return on `mdp`, with no policy yet."""
    uniform = StatePolicy(mdp, _uniform, np.zeros(mdp.num_actions))
    objective = Differentiable.of(uniform, 1.0)
    if mdp.horizon is None:
        return objective
    # A time limit that no episode reaches would only cost time.
    longest = sum(1 for _ in uniform.chain(1.0).visits_by_time(1.0))
    return objective.replace(horizon=min(mdp.horizon, longest + 1))


@dataclasses.dataclass(frozen=True)
class _AgentPolicy:
    """A policy whose parameters are a whole `Agent`, so that new moments compile nothing."""

    policy: Policy

    def __call__(self, agent: Agent, obs: Any) -> Distribution:
        return self.policy(agent.params, normalized_obs(agent.obs_moments, obs))


def has_exact_results(algorithm: PolicyGradient) -> bool:
    """Tables hold one policy and one value for each state, which a network with memory does not have."""
    return not algorithm.has_memory


@jit
def exact_results(
    algorithm: PolicyGradient, env: Env, tables: Differentiable, runs: Measurement
) -> tuple[Array, Array]:
    """For N runs: the return, the objective and the mean length [N, 3], and the gradient [N, P]."""
    policy = _AgentPolicy(algorithm.policy_function(env))
    aimed = tables.replace(policy=policy)
    tables = aimed.replace(gamma=1.0, of_episodes=None)
    bootstraps = algorithm.time_limit == "bootstrap" and not env.traits.limit_is_end

    def of_run(run: Measurement) -> tuple[Array, Array]:
        agent, tail = run.agent, tables.tail
        if bootstraps and (used := algorithm.critic_in_use(env, agent.params)) is not None:
            critic = functools.partial(used.function, run.critic_params)

            def value(obs: Any) -> Array:
                return prediction(critic(normalized_obs(agent.obs_moments, obs)), policy(agent, obs))["value"]

            tail = tables.live * jnp.nan_to_num(run.spread * jax.vmap(value)(tables.observation))
        discounted = aimed.replace(
            gamma=run.gamma,
            penalized=run.objective if isinstance(run.objective, StepObjective) else None,
            reference=run.reference and jax.nn.log_softmax(tables.logits(run.reference)),
        )
        gradient = jax.grad(lambda params: discounted.replace(tail=tail)(agent._replace(params=params)))
        # An episode that starts in a terminal state still takes a row.
        length = tables.replace(reward=jnp.ones_like(tables.reward))(agent) + tables.initial @ ~tables.live
        totals = jnp.stack([tables(agent), discounted(agent), length])
        return totals, ravel_pytree(gradient(agent.params))[0]

    entries = max(map(np.size, jax.tree.leaves((tables.probability, aimed.of_episodes))))
    at_once = _EXACT_ENTRIES // ((tables.horizon or 1) * entries)
    return jax.lax.map(of_run, runs, batch_size=max(1, min(at_once, len(runs.gamma))))
