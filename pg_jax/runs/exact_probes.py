"""The exact side of a probe: each run's return, objective and gradient, from the environment's tables."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from pg_jax._util.checks import InputError
from pg_jax._xla.compiling import jit
from pg_jax.algorithms.base import Agent, of_agent
from pg_jax.algorithms.policy_gradient import PolicyGradient
from pg_jax.critics import prediction
from pg_jax.distributions import Categorical
from pg_jax.envs import Env
from pg_jax.exact.differentiable import Differentiable
from pg_jax.exact.histories import AfterHistory, list_histories
from pg_jax.exact.models.mdp import TabularMDP
from pg_jax.exact.policies import StatePolicy
from pg_jax.types import Objective, StepObjective

# Numbers that the exact gradients of the runs of one call may hold at once.
_EXACT_ENTRIES = 2**24
# Steps of all histories together, for which one run's gradient holds the network's activations.
_MOST_REPLAYED = 2**15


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


def as_seen_by(algorithm: PolicyGradient, mdp: TabularMDP) -> TabularMDP:
    """`mdp`, or where a network has memory, the table of its histories."""
    if not algorithm.has_memory:
        return mdp
    listed = list_histories(mdp).mdp
    if listed.num_states * listed.observation.length.max() > _MOST_REPLAYED:
        raise InputError(f"{mdp!r} has too many histories to replay at every logging point.")
    return listed


@jit
def exact_results(
    algorithm: PolicyGradient, env: Env, tables: Differentiable, runs: Measurement
) -> tuple[Array, Array]:
    """For N runs: the return, the objective and the mean length [N, 3], and the gradient [N, P]."""

    def on_tables(function: Any) -> Any:
        """Its parameters are a whole `Agent`, so that new moments compile nothing."""
        return AfterHistory(of_agent(function)) if algorithm.has_memory else of_agent(function)

    policy = on_tables(algorithm.policy_function(env))
    aimed = tables.replace(policy=policy)
    tables = aimed.replace(gamma=1.0, of_episodes=None)
    bootstraps = algorithm.time_limit == "bootstrap" and not env.traits.limit_is_end

    def of_run(run: Measurement) -> tuple[Array, Array]:
        agent, tail = run.agent, tables.tail
        if bootstraps and (used := algorithm.critic_in_use(env, agent.params)) is not None:
            critic = functools.partial(on_tables(used.function), agent._replace(params=run.critic_params))

            def value(obs: Any) -> Array:
                return prediction(critic(obs), policy(agent, obs))["value"]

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
    at_once = 1 if algorithm.has_memory else _EXACT_ENTRIES // ((tables.horizon or 1) * entries)
    return jax.lax.map(of_run, runs, batch_size=max(1, min(at_once, len(runs.gamma))))
