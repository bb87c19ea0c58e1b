"""The reference policy of a run, which an estimator sees as `batch.reference`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from pg_jax._util.checks import InputError, is_none
from pg_jax._util.trees import require_like
from pg_jax.algorithms.base import Agent
from pg_jax.algorithms.normalizers import RunningMoments
from pg_jax.types import Params, Recipe


class Reference(struct.PyTreeNode):
    """A reference that was given. `network` is the one that it was trained with, where that is known."""

    params: Params
    obs_moments: RunningMoments | None
    network: Any = struct.field(pytree_node=False, default=None)


def read_reference(name: str, given: Any) -> Reference | None:
    """From parameters, or from a `Run` or a saved policy, which bring their observations' moments."""
    if is_none(given) or isinstance(given, Reference):
        return None if is_none(given) else given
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
    if not hasattr(given, "algorithm"):
        return Reference(*agent)
    if not isinstance(given.algorithm, Recipe):
        raise InputError(f"{name} must be a policy gradient's policy, but this is {given.algorithm.name}'s.")
    return Reference(*agent, given.algorithm.policy_network(given.env))


def reference_for(first: Agent, network: Any, given: Reference | None) -> Agent:
    """The reference of a run that began as `first`: the one that was given, or else that agent itself."""
    if given is None:
        return first
    if given.network not in (None, network):
        raise InputError(
            f"The reference was trained with the network {_one_line(given.network)}, but this run's is "
            f"{_one_line(network)}. Give the run the same policy, hidden and activation."
        )
    require_like("reference", given.params, first.params)
    params = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), given.params, first.params)
    return Agent(params, jax.tree.map(jnp.asarray, given.obs_moments))


def _one_line(network: Any) -> str:
    return " ".join(repr(network).replace("# attributes", "").split())
