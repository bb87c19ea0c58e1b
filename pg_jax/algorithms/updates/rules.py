"""The first-order update rules: one step on the whole batch, or clipped steps on minibatches."""

from typing import Any, ClassVar

import jax.numpy as jnp
from flax import struct
from jax import Array

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax._util.configured import Configured
from pg_jax._util.settings import real, setting, whole
from pg_jax.algorithms.base import Mean, Metrics
from pg_jax.algorithms.updates.descent import descend
from pg_jax.algorithms.updates.problem import Learners, Problem
from pg_jax.surrogate import is_loss, returns_gradient

_CLIP = 0.2


class Update(struct.PyTreeNode):
    """One gradient step on the whole batch."""

    # Whether the critic may be a head on the policy's network.
    can_share: ClassVar[bool] = True

    @property
    def parts(self) -> int:
        """Into how many minibatches a batch is split."""
        return 1

    def require_fit(self, name: str, estimator: Configured) -> None:
        """Refuses an estimator that this rule, of the algorithm `name`, cannot use."""

    def apply(self, problem: Problem, learners: Learners, key: Array) -> tuple[Learners, Metrics]:
        learners, norms = descend(problem, learners, key)
        return learners, {"gradient_norm": norms["policy"]}


class Minibatched(Update):
    """An update that passes over the batch `epochs` times, in `minibatches` parts."""

    epochs: int = whole(4)
    minibatches: int = whole(4)

    takes_losses: ClassVar[bool] = False

    @property
    def parts(self) -> int:
        return self.minibatches

    def require_fit(self, name: str, estimator: Configured) -> None:
        if returns_gradient(estimator):
            raise InputError(
                f"{estimator.name} returns a gradient, but {name} needs weights, which it applies "
                "again as the policy moves. Use pg.reinforce or pg.a2c."
            )
        if is_loss(estimator) and not self.takes_losses:
            raise InputError(f"{estimator.name} is a loss, but {name} needs weights. Use pg.ppo or pg.grpo.")


def _read_kl(name: str, value: Any) -> Any:
    return None if checks.is_none(value) else checks.number(name, value, 0, finite=False)


class Clipped(Minibatched):
    """PPO's update: the ratio earns nothing past `1 +- clip`, and the steps stop at a KL of `target_kl`."""

    clip: Any = real(_CLIP, finite=False)
    target_kl: Any = setting(None, _read_kl, static=False)

    takes_losses: ClassVar[bool] = True

    def require_fit(self, name: str, estimator: Configured) -> None:
        super().require_fit(name, estimator)
        if is_loss(estimator) and isinstance(self.clip, float) and self.clip != _CLIP:
            raise InputError(
                f"clip={self.clip:g} has no effect on {estimator.name}: a loss does its own clipping. Give "
                "the loss a keyword, and set that as estimator.clip."
            )

    def apply(self, problem: Problem, learners: Learners, key: Array) -> tuple[Learners, Metrics]:
        sizes = self.epochs, self.minibatches
        learners, norms = descend(problem, learners, key, *sizes, self.clip, self.target_kl)
        metrics = {"gradient_norm": norms["policy"]}
        if self.target_kl is not None:
            metrics["skipped"] = Mean(1 - jnp.float32(norms["policy"].count))
        return learners, metrics
