"""Any optax optimiser, with gradient clipping and annealing around it."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from pg_jax._util import checks
from pg_jax._util.checks import InputError

NAMED = {"adam": optax.adam, "adamw": optax.adamw, "rmsprop": optax.rmsprop, "sgd": optax.sgd}


class Learner(NamedTuple):
    """Parameters and their optimiser's state."""

    params: Any
    opt_state: Any


class Optimizer(NamedTuple):
    """One network's optimiser for one update. `scale` multiplies its steps."""

    transformation: optax.GradientTransformation
    max_grad_norm: Array | float = math.inf
    scale: Array | float = 1.0

    def init(self, params: Any) -> Learner:
        params = jax.tree.map(jnp.asarray, params)
        return Learner(params, self.transformation.init(params))

    def descend(self, learner: Learner, gradient: Any) -> tuple[Learner, Array]:
        """One step down `gradient`, and the gradient's norm before clipping."""
        # One inner product: on a CPU, a sum of squares for each leaf is slower, and slower to compile.
        flat, _ = ravel_pytree(gradient)
        norm = jnp.sqrt(jnp.vdot(flat, flat).real)
        shrink = jnp.where(norm > self.max_grad_norm, self.max_grad_norm / norm, 1)
        gradient = jax.tree.map(lambda leaf: (shrink * leaf).astype(leaf.dtype), gradient)
        updates, opt_state = self.transformation.update(gradient, learner.opt_state, learner.params)
        params = jax.tree.map(lambda p, u: (p + self.scale * u).astype(p.dtype), learner.params, updates)
        return Learner(params, opt_state), norm


def read_optimizer(name: str, value: Any) -> Any:
    """An optimiser such as `optax.adam(1e-3)`, its factory such as `optax.adam`, or a factory's name."""
    if isinstance(value, str):
        return NAMED[checks.choice(name, value, NAMED)]
    if not is_built(value) and not callable(value):
        raise InputError(
            f"{name} must be an optax optimiser, or a function of the learning rate, not {value!r}."
        )
    return value


def is_built(optimizer: Any) -> bool:
    """Whether `optimizer` already has its learning rate."""
    return not isinstance(optimizer, type) and hasattr(optimizer, "init") and hasattr(optimizer, "update")


def built(optimizer: Any, learning_rate: Any) -> optax.GradientTransformation:
    """`optimizer` with this learning rate, unless it already has one."""
    return optimizer if is_built(optimizer) else optimizer(learning_rate)
