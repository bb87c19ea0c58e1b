"""The one rule for "is this the same code?": it is, if it traces to the same program.

JAX keeps a traced function for as long as the function object lives, whatever has become of the globals and
attributes that it read. So wherever a compiled program that holds a user's code outlives a call:

    code = fingerprint(part, *arguments).code   # of each part of the user's, on every call
    with keyed_on(code):
        program(...)                            # any jitted function; and `code` joins the key of any cache
"""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax._src.interpreters.partial_eval import trace_to_jaxpr

from pg_jax._xla.hashing import UNCONFIRMED, program_hash

# JAX has this in the key of all its caches, those of scan bodies and jitted helpers too.
_KEY = jax.make_user_context()
_UNUSED = itertools.count()
_BLOCK: contextvars.ContextVar[tuple[str, dict[Any, Any]] | None] = contextvars.ContextVar(
    "block", default=None
)
# A Hessian runs the rules that rules call.
_ORDER = 2
# Of some 7 kB each.
_MOST_TRACES = 20_000


class Fingerprint(NamedTuple):
    """The hash of a function's program, and the shapes of its results."""

    code: str
    shapes: Any


def fingerprint(function: Callable[..., Any], *args: Any, **static: Any) -> Fingerprint:
    """Traces `function(*args, **static)` anew, with all that it calls. It compiles nothing.

    Constants and custom derivative rules count. Of `args`, pytrees of arrays or of their shapes, only the
    shapes do. `static` must be hashable.
    """
    leaves, tree = jax.tree.flatten(args)
    types = tuple(x if isinstance(x, jax.ShapeDtypeStruct) else _type_of(x) for x in leaves)
    key, known = _BLOCK.get() or _new_block()
    call = function, tree, types, tuple(static.items()), jax.enable_x64.value
    if call not in known:
        _bound_memory()
        with keyed_on(key):
            trace = jax.make_jaxpr(lambda *args: function(*args, **static), return_shape=True)
            program, shapes = trace(*jax.tree.unflatten(tree, types))
            known[call] = Fingerprint(program_hash(program, shapes, _ORDER), shapes)
    return known[call]


def keyed_on(*codes: str) -> contextlib.AbstractContextManager[Any]:
    """A block, of this thread, in which JAX reuses only what was traced under the same `codes`.

    They must cover all the user's code that the block runs, since they replace those of any block around
    it. Eager operations compile again under new codes, so keep the block to calls of jitted functions.
    """
    return _KEY("".join(codes) or None)


def new_key() -> str:
    """For `keyed_on`: one under which nothing was traced before now, or before this `same_code` block."""
    return (_BLOCK.get() or _new_block())[0]


def current_key() -> str:
    """That of the `keyed_on` block around the caller, for the key of a cache of its own."""
    return _KEY.value or ""


def is_confirmed(code: str) -> bool:
    """Whether the trace showed all of the code. A `pure_callback`, for one, hides its Python."""
    return UNCONFIRMED not in code


@contextlib.contextmanager
def same_code() -> Iterator[None]:
    """A block in which your code does not change, so that pg_jax looks at it only once.

    Otherwise each call traces your policy or environment anew, to see whether it has been edited.
    """
    before = _BLOCK.set(_BLOCK.get() or _new_block())
    try:
        yield
    finally:
        _BLOCK.reset(before)


def _new_block() -> tuple[str, dict[Any, Any]]:
    return f"new-{next(_UNUSED)}", {}


def _bound_memory() -> None:
    """JAX keeps every trace under every key for good. Compiled programs do not need theirs."""
    if trace_to_jaxpr.cache_info().currsize > _MOST_TRACES:
        trace_to_jaxpr.cache_clear()


def _type_of(leaf: Any) -> jax.ShapeDtypeStruct:
    kind = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)
