"""The return with an entropy bonus or a KL penalty in each reward."""

from typing import Any

import jax.numpy as jnp
from flax import struct

from pg_jax._util import checks
from pg_jax.batch import Batch
from pg_jax.types import Objective, StepObjective


class Regularized(struct.PyTreeNode):
    """Each reward less `weight` times the action's log-probability, or its log-ratio to the reference."""

    weight: Any
    needs_reference: bool = struct.field(pytree_node=False)

    @property
    def name(self) -> str:
        # On Python 3.11, isinstance reads this even where the weight is traced.
        weight = f"{self.weight:g}" if isinstance(self.weight, float) else self.weight
        return f"{'kl' if self.needs_reference else 'entropy'}_regularized({weight})"

    def penalty(self, log_prob: Any, reference_log_prob: Any) -> Any:
        return self.weight * (log_prob - reference_log_prob if self.needs_reference else log_prob)


def entropy_regularized(alpha: float) -> Regularized:
    """The scalar `E sum_t gamma^t (r_t - alpha log pi(a_t|s_t))`, as in maximum-entropy RL."""
    return Regularized(checks.number("alpha", alpha, 0), needs_reference=False)


def kl_regularized(beta: float) -> Regularized:
    """The scalar `E sum_t gamma^t (r_t - beta log(pi / reference)(a_t|s_t))`, as in RLHF.

    At gamma = 1 it is the return less beta times the KL of whole episodes from the reference's.
    """
    return Regularized(checks.number("beta", beta, 0), needs_reference=True)


def penalized(batch: Batch, objective: Objective | None) -> Batch:
    """`batch` with the objective's penalty, if it has one, taken off each reward."""
    if not isinstance(objective, StepObjective):
        return batch
    penalty = objective.penalty(batch.log_prob, batch.reference_log_prob)
    return batch.replace(reward=batch.reward - jnp.where(batch.valid, penalty, 0))
