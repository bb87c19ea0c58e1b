"""Estimators that JAX cannot trace: NumPy functions and PyTorch losses, for `verify` and `compare`."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pg_jax._util.checks import InputError
from pg_jax._util.configured import configure
from pg_jax.batch import RUNS_EAGERLY, Batch, batch_fields
from pg_jax.distributions import Categorical, Gaussian
from pg_jax.surrogate import Credit, WrongAnswer, not_a_loss


class EagerBatch(Batch):
    """A `Batch` of NumPy arrays or of tensors. Each field is fetched when it is first read."""

    @classmethod
    def fetching(cls, fetch: Callable[[str], Any], grouped_by: int | None) -> "EagerBatch":
        """The batch whose field `name` is `fetch(name)`."""
        batch = object.__new__(cls)
        vars(batch).update(_fetch=fetch, grouped_by=grouped_by)
        return batch

    # Loops index these two at every step.
    @functools.cached_property
    def discount(self) -> Any:  # type: ignore[override]
        return super().discount

    @functools.cached_property
    def continues(self) -> Any:  # type: ignore[override]
        goes_on = self.valid & False
        goes_on[:-1] = self.valid[1:]
        return goes_on & ~self.terminated & ~self.truncated

    @property
    def q(self) -> Any:
        return sum(
            self.q_values[..., each] * (self.action == each) for each in range(self.q_values.shape[-1])
        )

    @property
    def q_values(self) -> Any:
        if "q_values" not in self.critic:
            raise InputError("batch.q_values needs discrete actions and a critic with one output for each.")
        return self.critic["q_values"]


class _Fetched:
    """A field of an `EagerBatch`, until the batch holds its value."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, batch: Any, owner: type) -> Any:
        return self if batch is None else vars(batch).setdefault(self._name, batch._fetch(self._name))


for _name in batch_fields():
    setattr(EagerBatch, _name, _Fetched(_name))


def from_numpy(function: Callable[..., Any]) -> Any:
    """An estimator from `function(batch, **settings)`, which runs eagerly and returns weights [T, B].

    Its `Batch` holds NumPy arrays of its own, so it may loop, branch and write into them. `batch.key` is a
    seed for `np.random.default_rng`. It works in `verify` and `compare`, and cannot train.
    """
    configured = configure(function)
    inner = configured.function

    @functools.wraps(inner)
    def eager(batch: Batch, **settings: Any) -> Any:
        return _eagerly(inner, _converted(batch, _as_numpy), **settings)

    eager.is_eager = True  # type: ignore[attr-defined]
    return eager if inner is function else configured.replace(function=eager)


def from_torch(loss: Callable[..., Any]) -> Any:
    """An estimator from `loss(batch, **settings)`, which returns a scalar tensor to minimise.

    Its `Batch` holds float64 tensors [T, B]. `batch.log_prob` carries gradients, and so does
    `batch.distribution`, which is one of PyTorch's. It works in `verify` and `compare`, and cannot train.
    """
    if importlib.util.find_spec("torch") is None:
        raise InputError("pg.from_torch needs PyTorch. Install it with: pip install torch")
    configured = configure(loss)
    inner = configured.function

    @functools.wraps(inner)
    def eager(batch: Batch, **settings: Any) -> Credit:
        return _torch_credit(
            configured.name, functools.partial(inner, **settings), _converted(batch, _as_numpy)
        )

    eager.is_eager = eager.is_loss = True  # type: ignore[attr-defined]
    return eager if inner is loss else configured.replace(function=eager)


def some_columns(batch: Batch, columns: slice) -> Batch:
    """Those columns of an eager estimator's batch."""
    return _converted(batch, lambda x: x[:, columns] if np.ndim(x) > 1 else x)


def _eagerly(function: Callable[..., Any], batch: Batch, /, **settings: Any) -> Any:
    before = RUNS_EAGERLY.set(True)
    try:
        return function(batch, **settings)
    finally:
        RUNS_EAGERLY.reset(before)


def on_arrays(function: Callable[[Any], Any], tree: Any) -> Any:
    """`jax.tree.map`, which on one small array would cost more than `function` does."""
    return function(tree) if type(tree) is np.ndarray else jax.tree.map(function, tree)


def _converted(batch: Batch, convert: Callable[[Any], Any]) -> EagerBatch:
    return EagerBatch.fetching(lambda name: on_arrays(convert, getattr(batch, name)), batch.grouped_by)


def _as_numpy(leaf: Any) -> Any:
    if type(leaf) is np.ndarray:
        return leaf.copy()[()]
    if isinstance(leaf, jax.core.Tracer):
        raise InputError("it runs eagerly, and so can be neither compiled nor called by code that is.")
    is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.array(jax.random.key_data(leaf) if is_key else leaf)[()]


def _torch_credit(name: str, loss: Callable[[Batch], Any], batch: Batch) -> Credit:
    import torch

    # The tensors that the loss is differentiated by, once it has read them.
    moving: dict[str, Any] = {}

    def as_tensor(x: Any) -> Any:
        return torch.as_tensor(x.astype(np.int64) if x.dtype.kind in "iu" else x)

    # A field is kept as it was first read, and that may be under the loss's own `no_grad`.
    @torch.enable_grad()
    def fetch(field: str) -> Any:
        value = on_arrays(as_tensor, getattr(batch, field))
        if field in ("log_prob", "distribution"):
            moving[field] = value = jax.tree.map(torch.Tensor.requires_grad_, value)
        if field in ("distribution", "reference"):
            return _torch_distribution(value)
        # A copy, since a loss may write into it.
        return value.clone() if field in moving else value

    with torch.enable_grad():
        value = _eagerly(loss, EagerBatch.fetching(fetch, batch.grouped_by))
        if not torch.is_tensor(value) or value.numel() != 1:
            raise not_a_loss(name, value)
        if value.requires_grad:
            value.backward()

    def slope(x: Any) -> np.ndarray:
        return np.zeros(x.shape) if x.grad is None else -batch.valid.shape[1] * x.grad.numpy()

    slopes = jax.tree.map(slope, moving)
    if any(np.any(np.abs(part[~batch.valid]) > 0) for part in jax.tree.leaves(slopes)):
        raise WrongAnswer(
            f"{name} has a gradient on padding, where a trainer would learn from tokens that were never "
            "chosen. Multiply its terms by the mask, batch.valid."
        )
    return Credit(
        slopes.get("log_prob", np.zeros(batch.valid.shape)), distribution=slopes.get("distribution")
    )


def _torch_distribution(distribution: Any) -> Any:
    import torch
    from torch import distributions

    kind = type(distribution)
    if kind is Categorical:
        return distributions.Categorical(logits=distribution.logits, validate_args=False)
    if kind is Gaussian:
        normal = distributions.Normal(distribution.mean, torch.exp(distribution.log_std), validate_args=False)
        return distributions.Independent(normal, 1)
    raise InputError(f"PyTorch has no {kind.__name__}. Use batch.log_prob in its place.")
