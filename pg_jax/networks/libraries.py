"""Flax nnx and Equinox modules, which hold their own weights, as plain `apply` and `init` functions.

Neither library is imported here: whoever has one of its modules has imported it.
"""

import dataclasses
import hashlib
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax._util.checks import InputError


class ByValue:
    """A pytree that is equal to any other with the same structure and numbers."""

    def __init__(self, tree: Any) -> None:
        leaves, structure = jax.tree.flatten(tree)
        self.tree, self._identity = tree, (structure, *map(_identity, leaves))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByValue) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity[1:])


def is_module(candidate: Any) -> bool:
    """Whether `candidate` is a module of nnx or of Equinox."""
    return _is_of("flax.nnx", candidate) or _is_of("equinox", candidate)


def plain_functions(module: Any, make: Callable[[Array], Any] | None = None) -> tuple[Any, Any]:
    """`apply(params, *inputs)` and `init(key, *inputs)`, which gives the weights of `make(key)` or `module`.

    The parameters are `nnx.state(module, nnx.Param)`, or `eqx.filter(module, eqx.is_inexact_array)`.
    """
    kind = _Nnx if _is_of("flax.nnx", module) else _Equinox
    params, rest = kind.split(module)
    init = _Given(ByValue(jax.tree.map(np.array, params))) if make is None else _Made(make, kind.split)
    return kind(ByValue(rest)), init


def impure(detail: str) -> InputError:
    """The refusal of dropout and of batch statistics that move."""
    return InputError(
        "A network must be a pure function of its variables and the observation, so it can neither update "
        "batch statistics (BatchNorm) nor drop units out (Dropout): the update would not see the policy "
        f"that acted. {detail}"
    )


@dataclasses.dataclass(frozen=True)
class _Nnx:
    rest: ByValue

    @staticmethod
    def split(module: Any) -> tuple[Any, Any]:
        nnx = sys.modules["flax.nnx"]
        graph, params, constants = nnx.split(module, nnx.Param, ...)
        # New variables, so that later changes to the module do not reach them.
        return jax.tree.map(lambda x: x, (params, (graph, constants)))

    def __call__(self, params: Any, *inputs: Any) -> Any:
        nnx, (graph, constants) = sys.modules["flax.nnx"], self.rest.tree
        module = nnx.merge(graph, *jax.tree.map(jnp.asarray, (params, constants)))
        before = jax.tree.leaves_with_path(nnx.state(module))
        way_out = "Call module.eval() first, or take the layer out."
        try:
            output = module(*inputs)
        except ValueError as error:
            if "deterministic" in str(error):
                raise impure(f"{way_out} Flax says: {error}") from error
            raise
        after = dict(jax.tree.leaves_with_path(nnx.state(module)))
        for path, leaf in before:
            if after.get(path) is not leaf:
                name = jax.tree_util.keystr(path[:-1], simple=True, separator=".")
                raise impure(f"{type(module).__name__} changes its {name}. {way_out}")
        return output


@dataclasses.dataclass(frozen=True)
class _Equinox:
    rest: ByValue

    @staticmethod
    def split(module: Any) -> tuple[Any, Any]:
        eqx = sys.modules["equinox"]

        def is_state(part: Any) -> bool:
            return isinstance(part, eqx.nn.StateIndex)

        if any(map(is_state, jax.tree.leaves(module, is_leaf=is_state))):
            raise impure(f"{type(module).__name__} has a layer with an eqx.nn.State. Take it out.")
        return eqx.partition(module, eqx.is_inexact_array)

    def __call__(self, params: Any, *inputs: Any) -> Any:
        try:
            return sys.modules["equinox"].combine(params, self.rest.tree)(*inputs)
        except RuntimeError as error:
            if "Dropout" in str(error):
                raise impure("Pass eqx.nn.inference_mode(module), or take the layer out.") from error
            raise


@dataclasses.dataclass(frozen=True)
class _Given:
    params: ByValue

    def __call__(self, key: Array, *inputs: Any) -> Any:
        return jax.tree.map(lambda x: jnp.asarray(x.copy()), self.params.tree)


@dataclasses.dataclass(frozen=True)
class _Made:
    make: Callable[[Array], Any]
    split: Callable[[Any], tuple[Any, Any]]

    def __call__(self, key: Array, *inputs: Any) -> Any:
        return self.split(self.make(key))[0]


def _is_of(library: str, candidate: Any) -> bool:
    return isinstance(candidate, getattr(sys.modules.get(library), "Module", ()))


def _identity(leaf: Any) -> Any:
    if not isinstance(leaf, np.ndarray | Array):
        return leaf
    is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    with jax.ensure_compile_time_eval():
        array = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
    return array.shape, array.dtype.str, hashlib.sha256(array.tobytes()).digest()
