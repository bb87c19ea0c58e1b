"""What an environment's actions are: one of several, several such at once, or real numbers."""

import dataclasses
import math
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax._util.checks import InputError
from pg_jax.distributions import Categorical, Distribution, Gaussian, JointCategorical, MultiCategorical

# The least and greatest action, each [D]; None where actions are choices.
Bounds = tuple[Array, Array] | None


class Actions(Protocol):
    """An action space, as `env.actions`. It is static. Bounds may be swept, so `Env` holds those."""

    @property
    def kind(self) -> str:
        """For messages: "discrete", "multi-discrete" or "continuous"."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Of a policy's action."""

    @property
    def dtype(self) -> Any:
        """Of a policy's action."""

    @property
    def number(self) -> int | None:
        """A, if an action is one index, as Q [A] and tables need."""

    @property
    def is_bounded(self) -> bool:
        """Whether `Env.action_bounds` gives bounds, which may be infinite."""

    @property
    def outputs(self) -> int:
        """How many numbers a policy's last layer gives to `distribution`."""

    @property
    def wanted(self) -> str:
        """For messages: the distribution that `fits`."""

    def distribution(self, outputs: Array) -> Distribution:
        """The default distribution, from logits or means [..., outputs]. A Gaussian has a spread of 1."""

    def fits(self, distribution: Distribution) -> bool:
        """Whether a policy's distribution for one observation is over these actions. Reads only shapes."""

    def random(self, key: Array, bounds: Bounds) -> Array:
        """An action for trying the environment out. It knows of no mask."""

    def native(self, action: Array, bounds: Bounds) -> Array:
        """A policy's action as the environment takes it."""


@dataclasses.dataclass(frozen=True)
class Discrete:
    """One index below `number`."""

    number: int

    kind: ClassVar[str] = "discrete"
    shape: ClassVar[tuple[int, ...]] = ()
    dtype: ClassVar[Any] = jnp.int32
    is_bounded: ClassVar[bool] = False

    @property
    def outputs(self) -> int:
        return self.number

    @property
    def wanted(self) -> str:
        return f"a Categorical with logits of shape ({self.number},)"

    def distribution(self, outputs: Array) -> Distribution:
        return Categorical(outputs)

    def fits(self, distribution: Distribution) -> bool:
        return isinstance(distribution, Categorical) and distribution.logits.shape == (self.number,)

    def random(self, key: Array, bounds: Bounds) -> Array:
        return jax.random.randint(key, (), 0, self.number)

    def native(self, action: Array, bounds: Bounds) -> Array:
        return action.astype(np.int32)


@dataclasses.dataclass(frozen=True)
class MultiDiscrete:
    """Indices [D], each below its entry of `sizes`. The environment gets them in `native_shape`."""

    sizes: tuple[int, ...]
    native_shape: tuple[int, ...]

    kind: ClassVar[str] = "multi-discrete"
    dtype: ClassVar[Any] = jnp.int32
    number: ClassVar[None] = None
    is_bounded: ClassVar[bool] = False

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.sizes),)

    @property
    def outputs(self) -> int:
        return sum(self.sizes)

    @property
    def wanted(self) -> str:
        return f"a MultiCategorical with logits of shape ({self.outputs},) and sizes {self.sizes}"

    def distribution(self, outputs: Array) -> Distribution:
        return MultiCategorical(outputs, self.sizes)

    def fits(self, distribution: Distribution) -> bool:
        return (
            isinstance(distribution, MultiCategorical | JointCategorical)
            and distribution.sizes == self.sizes
            and distribution.logits.shape == (distribution.num_logits,)
        )

    def random(self, key: Array, bounds: Bounds) -> Array:
        return jax.random.randint(key, self.shape, 0, np.array(self.sizes))

    def native(self, action: Array, bounds: Bounds) -> Array:
        return action.astype(np.int32).reshape(self.native_shape)


@dataclasses.dataclass(frozen=True)
class Continuous:
    """Real numbers [D]. The environment gets them clipped, in its own shape, and rounded for integers."""

    native_shape: tuple[int, ...]
    native_dtype: Any

    kind: ClassVar[str] = "continuous"
    dtype: ClassVar[Any] = jnp.float32
    number: ClassVar[None] = None
    is_bounded: ClassVar[bool] = True

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.outputs,)

    @property
    def outputs(self) -> int:
        return math.prod(self.native_shape)

    @property
    def wanted(self) -> str:
        return f"a Gaussian with a mean of shape {self.shape}"

    def distribution(self, outputs: Array) -> Distribution:
        return Gaussian(outputs, jnp.zeros_like(outputs))

    def fits(self, distribution: Distribution) -> bool:
        return isinstance(distribution, Gaussian) and distribution.mean.shape == self.shape

    def random(self, key: Array, bounds: Bounds) -> Array:
        assert bounds is not None
        centre = jnp.clip(0, *bounds)
        low, high = jnp.maximum(bounds[0], centre - 1), jnp.minimum(bounds[1], centre + 1)
        return jax.random.uniform(key, self.shape, minval=low, maxval=high)

    def native(self, action: Array, bounds: Bounds) -> Array:
        assert bounds is not None
        low, high = bounds
        if jnp.issubdtype(self.native_dtype, jnp.floating):
            return jnp.clip(jnp.ravel(action), low, high).reshape(self.native_shape)
        whole = jnp.clip(jnp.round(jnp.ravel(action)), jnp.ceil(low), jnp.floor(high))
        return whole.astype(self.native_dtype).reshape(self.native_shape)


def read_actions(name: str, space: Any) -> Actions:
    """From a space of gymnax's, or of any library that gives its spaces the same names and attributes."""
    if isinstance(space, Discrete | MultiDiscrete):
        return space
    if (number := _number(space)) is not None:
        return Discrete(number)
    if (sizes := _sizes(space)) is not None:
        return MultiDiscrete(tuple(map(int, sizes.ravel())), sizes.shape)
    if not _is(space, "Box", "low", "high", "shape"):
        raise InputError(
            f"{name}'s action space is a {type(space).__module__}.{type(space).__name__}. It must be a Box, "
            "or a Discrete or MultiDiscrete with actions from 0 on, as in gymnax.environments.spaces."
        )
    is_known = not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((space.low, space.high)))
    if is_known and not np.all(np.less_equal(space.low, space.high)):
        raise InputError(f"{name}'s actions need low <= high, but low is {space.low} and high {space.high}.")
    dtype = jax.dtypes.canonicalize_dtype(getattr(space, "dtype", np.float32))
    shape = tuple(int(size) for size in np.ravel(space.shape))
    return Continuous(shape, np.dtype(np.float32) if jnp.issubdtype(dtype, jnp.floating) else dtype)


def _is(space: Any, kind: str, *attributes: str) -> bool:
    is_named = any(base.__name__ == kind for base in type(space).__mro__)
    return is_named and all(hasattr(space, name) for name in attributes)


def _number(space: Any) -> int | None:
    is_index = _is(space, "Discrete", "n") and not getattr(space, "start", 0) and space.n > 0
    return int(space.n) if is_index else None


def _sizes(space: Any) -> np.ndarray | None:
    """Of a `MultiDiscrete`, as Gymnasium or JaxMARL write it, or of a `Tuple` of `Discrete` spaces."""
    if _is(space, "Tuple", "spaces"):
        sizes = np.array([_number(part) or 0 for part in space.spaces])
    elif _is(space, "MultiDiscrete") and not np.any(getattr(space, "start", 0)):
        sizes = np.asarray(getattr(space, "nvec", getattr(space, "num_categories", ())))
    else:
        return None
    return sizes if sizes.size and sizes.min() > 0 else None
