"""What an estimator reads of a batch, found by tracing it, so that a run keeps and computes nothing else."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from pg_jax._util.configured import Configured
from pg_jax.batch import Batch
from pg_jax.collect.assembly import assemble, with_reference
from pg_jax.collect.rollout import Steps
from pg_jax.critics import prediction
from pg_jax.distributions import Categorical
from pg_jax.envs import Env
from pg_jax.networks.memory import first_step
from pg_jax.surrogate import batch_gradient, fields_read
from pg_jax.types import Actor, Collector, CriticFunction, Policy

REFERENCE_FIELDS = frozenset({"reference", "reference_log_prob"})


def fields_needed(
    estimator: Configured,
    policy: Policy,
    params: Any,
    env: Env,
    collector: Collector,
    critic: CriticFunction | None = None,
    target: Configured | None = None,
) -> frozenset[str]:
    """The fields that the estimate, and the critic's `target`, depend on.

    With no `critic`, the batch has a built-in one's outputs.
    """
    batch = jax.eval_shape(lambda: _blank_batch(functools.partial(policy, params), env, collector, critic))
    return fields_read(
        lambda batch: (batch_gradient(estimator, batch, policy, params), target and target(batch)), batch
    )


def _blank_batch(act: Actor, env: Env, collector: Collector, critic: CriticFunction | None) -> Batch:
    obs, shape = env.blank_obs(), (collector.rows(env), collector.num_envs)
    _, distribution = first_step(act, obs)
    output = distribution.logits if isinstance(distribution, Categorical) else jnp.zeros(())
    predicted = prediction(
        {"q_values" if output.ndim else "value": output} if critic is None else first_step(critic, obs)[1],
        distribution,
    )
    obs, distribution, predicted = jax.tree.map(
        lambda x: jnp.broadcast_to(x, shape + jnp.shape(x)), (obs, distribution, predicted)
    )
    zero, no = jnp.zeros(shape, jnp.float32), jnp.zeros(shape, bool)
    steps = Steps(obs, distribution.mode(), distribution, zero, no, no, no, zero.astype(jnp.int32), zero)
    settings: dict[str, Any] = {"gamma": 1.0, "discount_steps": True, "bootstrap": True}
    batch = assemble(
        steps,
        distribution,
        predicted,
        zero,
        key=jax.random.key(0),
        group_size=collector.group_size,
        **settings,
    )
    return with_reference(batch, distribution)
