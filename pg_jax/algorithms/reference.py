"""The reference policy of a run, which an estimator sees as `batch.reference`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pg_jax._util.checks import InputError, is_none
from pg_jax._util.trees import require_like
from pg_jax.algorithms.base import Agent


def read_reference(name: str, given: Any) -> Agent | None:
    """From parameters, or from a `Run` or a saved policy, which bring their observations' moments."""
    if is_none(given):
        return None
    agent = getattr(given, "agent", given)
    agent = agent if isinstance(agent, Agent) else Agent(agent, None)
    leaves = jax.tree.leaves(agent)
    if not leaves or not all(isinstance(leaf, np.ndarray | np.number | jax.Array | float) for leaf in leaves):
        raise InputError(
            f"{name} must be the policy's parameters, a Run or a loaded policy, not {given!r:.80}."
        )
    if not all(isinstance(leaf, jax.core.Tracer) or np.isfinite(leaf).all() for leaf in leaves):
        raise InputError(
            f"{name} holds NaN or inf. A reference that gives an action no chance makes the KL infinite."
        )
    return agent


def reference_for(first: Agent, given: Agent | None) -> Agent:
    """The reference of a run that began as `first`: the one that was given, or else that agent itself."""
    if given is None:
        return first
    require_like("reference", given.params, first.params)
    params = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), given.params, first.params)
    return Agent(params, jax.tree.map(jnp.asarray, given.obs_moments))
