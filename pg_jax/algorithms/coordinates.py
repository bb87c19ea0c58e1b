"""The numbers that an update rule moves, and the network's variables that they stand for.

The two differ where some variables are not to be trained, and where a default policy's actions have units of
their own. The variables are what is stored, so acting with them needs nothing from here.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pg_jax.algorithms.optimizers import Learner, Optimizer
from pg_jax.networks import map_constants
from pg_jax.networks.feedforward import gaussian_units
from pg_jax.networks.memory import adapted

# Bounds that reach at least this far each way from 0, and no further than that, suit a standard normal.
_EVERYDAY = (0.5, 5.0)
# A bound this large is a way to write that there is none.
_NO_BOUND = 1e9


class Coordinates(NamedTuple):
    """`point` is what is trained, and `variables(point)` what the network takes."""

    point: Any
    variables: Callable[[Any], Any]

    def of_point(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function(variables, obs)` as a function of the point."""
        return adapted(function, before=lambda point, obs: (self.variables(point), obs))


def parameters_only(network: Any, variables: Any) -> Coordinates:
    """A linen module's constants and batch statistics are zeros in the point, and nothing reads those."""
    point = map_constants(network, lambda x: jnp.zeros(jnp.shape(x), jnp.float32), variables)
    return Coordinates(point, lambda moved: map_constants(network, lambda _, x: x, moved, variables))


def in_action_units(variables: Any, centre: Array, spread: Array) -> Coordinates:
    """The point is the `GaussianPolicy` of `(action - centre) / spread`, so learning rates need no units."""
    origin, unit = gaussian_units(variables, centre, spread)

    def converted(convert: Callable[..., Array], tree: Any) -> Any:
        # Where nothing changes, nothing is rounded differently either.
        def leaf(x: Array, origin: Any, unit: Any) -> Array:
            is_same = (origin == 0) & (unit == 1)
            return x if is_same is True else jnp.where(is_same, x, convert(x, origin, unit))

        return jax.tree.map(leaf, tree, origin, unit)

    point = converted(lambda x, origin, unit: (x - origin) / unit, variables)
    return Coordinates(point, functools.partial(converted, lambda x, origin, unit: origin + unit * x))


def first_learner(optimizer: Optimizer, coordinates: Coordinates, drawn: Any) -> Learner:
    """The variables and optimiser state at the start. What the network has `drawn` is the first point."""
    variables = jax.tree.map(jnp.asarray, coordinates.variables(drawn))
    like_point = jax.tree.map(lambda x, like: jnp.asarray(x, jnp.result_type(like)), drawn, coordinates.point)
    return Learner(variables, optimizer.init(like_point).opt_state)


def first_normal(low: Array, high: Array) -> tuple[Array, Array]:
    """The mean and spread [D] with which to start between these bounds: two spreads from each, or N(0, 1)."""
    near, far = _EVERYDAY
    has_low, has_high = low > -_NO_BOUND, high < _NO_BOUND
    is_closed = has_low & has_high | (jnp.abs(high - low) < _NO_BOUND)
    is_everyday = (low <= -near) & (high >= near) & (~is_closed | (jnp.maximum(-low, high) <= far))
    centre = jnp.where(is_closed, low / 2 + high / 2, jnp.where(has_low, low + 2, high - 2))
    spread = jnp.where(is_closed & (high > low), (high - low) / 4, 1)
    return jnp.where(is_everyday, 0, centre), jnp.where(is_everyday, 1, spread)
