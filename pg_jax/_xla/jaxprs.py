"""Reading a traced program: what it depends on, and what it allocates."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend.core
from jax.interpreters.partial_eval import dce_jaxpr


def inputs_read(function: Callable[..., Any], *arguments: Any) -> Callable[[Any], list[bool]]:
    """Maps a mask over the outputs of `function` (a tree prefix) to a flat mask of the inputs they read."""
    traced, outputs = jax.make_jaxpr(function, return_shape=True)(*arguments)
    return lambda wanted: list(
        dce_jaxpr(traced.jaxpr, jax.tree.leaves(jax.tree.broadcast(wanted, outputs)))[1]
    )


def inputs_used(program: Any) -> list[bool]:
    """A mask of the inputs that any output of a traced program reads."""
    return list(dce_jaxpr(program.jaxpr, [True] * len(program.jaxpr.outvars))[1])


def size_in_bytes(shape: Any) -> int:
    """Of an array, or of its shape and type."""
    return shape.size * shape.dtype.itemsize


def made_bytes(jaxpr: Any) -> Iterator[int]:
    """The size of every array that a program makes."""
    for equation in jaxpr.eqns:
        yield from (size_in_bytes(v.aval) for v in equation.outvars if hasattr(v.aval, "dtype"))
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from made_bytes(inner)
