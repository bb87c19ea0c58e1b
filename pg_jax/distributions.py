"""Action distributions. Each is a pytree, and every method broadcasts over leading axes.

Sampling is split into `noise` and `from_noise`, so that a rollout draws all its noise before its loop.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.scipy.special import log_ndtr

from pg_jax._util.checks import InputError

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Distribution(struct.PyTreeNode):
    """What a policy returns."""

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        """Randomness for `shape` draws from each distribution. Reads only the shapes of `self`."""
        raise NotImplementedError

    def from_noise(self, noise: Array) -> Array:
        """The action that this noise selects."""
        raise NotImplementedError

    def mode(self) -> Array:
        """The most likely action."""
        raise NotImplementedError

    def certain(self) -> "Distribution":
        """The distribution that always gives `mode()`."""
        raise NotImplementedError

    def log_prob(self, action: Array) -> Array:
        """Log-probability, or log-density, of the action: shape [...]."""
        raise NotImplementedError

    def entropy(self) -> Array:
        """Entropy in nats: shape [...]."""
        raise NotImplementedError

    def kl(self, other: "Distribution") -> Array:
        """KL(self || other): shape [...]."""
        raise NotImplementedError

    def sample(self, key: Array) -> Array:
        """One action from each distribution."""
        return self.from_noise(self.noise(key, ()))

    def for_env(self, action: Array) -> Array:
        """What the environment gets for a stored action."""
        return action

    def masked(self, mask: Array) -> "Distribution":
        """Of one observation: given that the action is one that `mask` allows. Continuous ones have no mask.

        A mask that allows nothing, as at a dead end, rules nothing out.
        """
        return self


class Categorical(Distribution):
    """Softmax over `logits` [..., A]; actions are integers [...]. A logit of -inf masks its action."""

    logits: Array

    @property
    def log_probs(self) -> Array:
        """Log-probability of every action: [..., A]."""
        return jax.nn.log_softmax(self.logits)

    @property
    def probs(self) -> Array:
        """Probability of every action: [..., A]."""
        return jnp.exp(self.log_probs)

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jax.random.gumbel(key, shape + self.logits.shape, self.logits.dtype)

    def from_noise(self, noise: Array) -> Array:
        return jnp.argmax(self.logits + noise, axis=-1).astype(jnp.int32)

    def mode(self) -> Array:
        return jnp.argmax(self.logits, axis=-1).astype(jnp.int32)

    def certain(self) -> "Categorical":
        return Categorical(jnp.log(jax.nn.one_hot(self.mode(), self.logits.shape[-1])))

    def log_prob(self, action: Array) -> Array:
        return of_action(self.log_probs, action)

    def entropy(self) -> Array:
        return -self._expect(self.log_probs)

    def kl(self, other: Distribution) -> Array:
        assert isinstance(other, Categorical)
        return self._expect(self.log_probs - other.log_probs)

    def masked(self, mask: Array) -> "Categorical":
        if jnp.size(mask) != self.logits.size:
            raise InputError(
                f"The observation's action_mask has shape {jnp.shape(mask)}, but needs one entry "
                f"for each of the policy's logits, {self.logits.shape}."
            )
        return self.replace(logits=_allowed(self.logits, jnp.reshape(mask, self.logits.shape)))

    def _expect(self, values: Array) -> Array:
        # Masked actions would give 0 * inf.
        return jnp.sum(self.probs * jnp.where(self.logits == -jnp.inf, 0, values), axis=-1)


class _Choices(Distribution):
    """Several choices at once, which a `Categorical` of some layout makes. Actions are integers [..., D]."""

    logits: Array
    sizes: tuple[int, ...] = struct.field(pytree_node=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "sizes", tuple(int(size) for size in self.sizes))

    def _is_joint(self, mask: Array) -> bool:
        """Whether `mask` has an entry for each combination, and not one for each choice of each dimension."""
        is_joint = jnp.shape(mask) == self.sizes
        if is_joint and self.sizes == (2, 2):
            raise InputError(
                "An action_mask [2, 2] for two choices between two may mean each choice, or each pair. For "
                "the first make it flat, [4]; for the second make the actions Discrete(4)."
            )
        return is_joint

    def _by_dimension(self, mask: Array) -> Array:
        """A mask [sum(sizes)] or [D, max(sizes)] as the latter."""
        rows, total = (len(self.sizes), max(self.sizes)), sum(self.sizes)
        if jnp.shape(mask) == rows:
            return (mask > 0) & self._is_choice
        if jnp.size(mask) != total:
            raise InputError(
                f"The observation's action_mask has shape {jnp.shape(mask)}. For sizes {self.sizes} "
                f"it needs ({total},) or {rows} to mask each by itself, or {self.sizes} to mask combinations."
            )
        return self._padded(jnp.ravel(mask) > 0, False)

    @property
    def _is_choice(self) -> np.ndarray:
        return np.arange(max(self.sizes)) < np.array(self.sizes)[:, None]

    def _padded(self, flat: Array, fill: Any) -> Array:
        """[..., sum(sizes)] as [..., D, max(sizes)]."""
        if self._is_choice.all():
            return flat.reshape(*flat.shape[:-1], *self._is_choice.shape)
        places = np.cumsum(self._is_choice).reshape(self._is_choice.shape) - 1
        return jnp.where(self._is_choice, flat[..., places], fill)

    def _combined(self, rows: Array, combine: Callable[[Array, Array], Array]) -> Array:
        """From one for each choice [..., D, max(sizes)] to one for each combination [..., prod(sizes)]."""
        total = rows[..., 0, : self.sizes[0]]
        for index, size in enumerate(self.sizes[1:], 1):
            total = combine(total[..., None], rows[..., index, None, :size]).reshape(*total.shape[:-1], -1)
        return total


class MultiCategorical(_Choices):
    """D independent softmaxes. `logits` [..., sum(sizes)] holds those of one choice after another."""

    @property
    def num_logits(self) -> int:
        return sum(self.sizes)

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jax.random.gumbel(key, shape + self.logits.shape, self.logits.dtype)

    def from_noise(self, noise: Array) -> Array:
        return self.replace(logits=self.logits + noise).mode()

    def mode(self) -> Array:
        return self._rows.mode()

    def certain(self) -> "MultiCategorical":
        return self._of_rows(self._rows.certain().logits)

    def log_prob(self, action: Array) -> Array:
        return self._rows.log_prob(action).sum(-1)

    def entropy(self) -> Array:
        return self._rows.entropy().sum(-1)

    def kl(self, other: Distribution) -> Array:
        assert isinstance(other, MultiCategorical)
        return self._rows.kl(other._rows).sum(-1)

    def masked(self, mask: Array) -> "MultiCategorical | JointCategorical":
        """A mask of combinations, of shape `sizes`, makes the choices depend on each other."""
        if self._is_joint(mask):
            return JointCategorical(self._combined(self._rows.logits, jnp.add), self.sizes).masked(mask)
        return self._of_rows(_allowed(self._rows.logits, self._by_dimension(mask)))

    @property
    def _rows(self) -> Categorical:
        if self.logits.shape[-1:] != (self.num_logits,):
            raise InputError(
                f"A MultiCategorical of sizes {self.sizes} needs logits [..., {self.num_logits}], not "
                f"{self.logits.shape}."
            )
        return Categorical(self._padded(self.logits, -jnp.inf))

    def _of_rows(self, rows: Array) -> "MultiCategorical":
        flat = rows.reshape(*rows.shape[:-2], -1)
        return self.replace(
            logits=flat if self._is_choice.all() else flat[..., np.flatnonzero(self._is_choice)]
        )


class JointCategorical(_Choices):
    """One softmax over all combinations of D choices. `logits` [..., prod(sizes)] are in row-major order."""

    @property
    def num_logits(self) -> int:
        return math.prod(self.sizes)

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self._flat.noise(key, shape)

    def from_noise(self, noise: Array) -> Array:
        return self._unravelled(self._flat.from_noise(noise))

    def mode(self) -> Array:
        return self._unravelled(self._flat.mode())

    def certain(self) -> "JointCategorical":
        return self.replace(logits=self._flat.certain().logits)

    def log_prob(self, action: Array) -> Array:
        return self._flat.log_prob(jnp.ravel_multi_index(jnp.unstack(action, axis=-1), self.sizes, "clip"))

    def entropy(self) -> Array:
        return self._flat.entropy()

    def kl(self, other: Distribution) -> Array:
        assert isinstance(other, JointCategorical)
        return self._flat.kl(other._flat)

    def masked(self, mask: Array) -> "JointCategorical":
        if not self._is_joint(mask):
            rows = self._by_dimension(mask)
            mask = self._combined(rows | ~rows.any(-1, keepdims=True), jnp.logical_and)
        return self.replace(logits=self._flat.masked(mask).logits)

    @property
    def _flat(self) -> Categorical:
        return Categorical(self.logits)

    def _unravelled(self, index: Array) -> Array:
        return jnp.stack(jnp.unravel_index(index, self.sizes), -1).astype(jnp.int32)


class Gaussian(Distribution):
    """Independent normals with `mean` [..., D] and a `log_std` that broadcasts to it.

    A rollout clips the action to the environment's bounds, but stores and scores it unclipped.
    """

    mean: Array
    log_std: Array

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jax.random.normal(key, shape + self.mean.shape, self.mean.dtype)

    def from_noise(self, noise: Array) -> Array:
        return self.mean + jnp.exp(self.log_std) * noise

    def mode(self) -> Array:
        return self.mean

    def certain(self) -> "Gaussian":
        return self.replace(log_std=jnp.full_like(self.mean, -jnp.inf))

    def log_prob(self, action: Array) -> Array:
        return self._total(self._log_density(action))

    def entropy(self) -> Array:
        return self._total(self.log_std + 0.5 + _LOG_SQRT_2PI)

    def kl(self, other: Distribution) -> Array:
        assert isinstance(other, Gaussian)
        log_ratio = self.log_std - other.log_std
        return self._total(0.5 * (jnp.expm1(2 * log_ratio) + other._standardize(self.mean) ** 2) - log_ratio)

    def _standardize(self, action: Array) -> Array:
        return (action - self.mean) * jnp.exp(-self.log_std)

    def _log_density(self, action: Array) -> Array:
        return -0.5 * self._standardize(action) ** 2 - self.log_std - _LOG_SQRT_2PI

    def _total(self, parts: Array) -> Array:
        if jnp.ndim(self.mean) == 0:
            return parts
        return jnp.sum(parts + jnp.zeros_like(self.mean), axis=-1)


class TanhGaussian(Gaussian):
    """A Gaussian [..., D] squashed into (`low`, `high`) by tanh.

    Actions are stored before the squash, where saturation loses nothing; `log_prob` is the density of the
    squashed action. `entropy` is that of the Gaussian, since the squashed one has no closed form.
    An entry with an infinite bound, or with `low == high`, is not squashed.
    """

    low: Array | float = -1.0
    high: Array | float = 1.0

    def log_prob(self, action: Array) -> Array:
        squashes, _, width = self._range()
        log_slope = jnp.log(2 * width) - 2 * action - 2 * jax.nn.softplus(-2 * action)
        return self._total(self._log_density(action) - jnp.where(squashes, log_slope, 0))

    def for_env(self, action: Array) -> Array:
        squashes, low, width = self._range()
        clipped = jnp.clip(action, self.low, self.high)
        return jnp.where(squashes, low + width * jax.nn.sigmoid(2 * action), clipped)

    def _range(self) -> tuple[Array, Array, Array]:
        """Which entries are squashed, and from where and how far. Stand-ins keep the others finite."""
        squashes = can_squash(self.low, self.high)
        return squashes, jnp.where(squashes, self.low, 0), jnp.where(squashes, self.high - self.low, 1)


class ClippedGaussian(Gaussian):
    """A Gaussian [..., D] with the clipped-action score (Fujita and Maeda, 2018).

    The environment cannot tell actions past a bound apart, so they are scored by the mass of the whole
    tail. That keeps the mean of the gradient and lowers its variance. `entropy` and `kl` are the Gaussian's.
    """

    low: Array | float = -1.0
    high: Array | float = 1.0

    def log_prob(self, action: Array) -> Array:
        below, above = action <= self.low, action >= self.high
        # One finite edge for each action, so that an infinite bound puts no NaN in the gradient.
        edge = self._standardize(self.for_env(action))
        tail = log_ndtr(jnp.where(below, edge, -edge))
        return self._total(jnp.where(below | above, tail, self._log_density(action)))

    def for_env(self, action: Array) -> Array:
        return jnp.clip(action, self.low, self.high)


def can_squash(low: Array | float, high: Array | float) -> Array:
    """Whether there is a finite range between the bounds."""
    return jnp.isfinite(2 * (high - low)) & (high > low)


def require_known_law(distribution: Distribution) -> None:
    """Refuses a distribution that draws its own way: nothing then says that `log_prob` is the law of it."""
    kind = type(distribution)
    known = next(
        (law for law in (Categorical, MultiCategorical, JointCategorical) if issubclass(kind, law)), Gaussian
    )
    for method in ("noise", "from_noise"):
        if getattr(kind, method) is not getattr(known, method):
            raise InputError(
                f"{kind.__name__} overrides `{method}`. Training draws its actions that way, but their law "
                f"is then unknown, so nothing can be verified. Return a pg.{known.__name__} with that law."
            )


def _allowed(logits: Array, mask: Array) -> Array:
    allows = mask > 0
    return jnp.where(allows | ~jnp.any(allows, axis=-1, keepdims=True), logits, -jnp.inf)


def of_action(values: Array, action: Array) -> Array:
    """The entries of `values` [..., A] at `action` [...], by a mask: its gradient needs no scatter."""
    taken = jnp.expand_dims(action, -1) == jnp.arange(values.shape[-1])
    return jnp.sum(jnp.where(taken, values, 0), axis=-1)
