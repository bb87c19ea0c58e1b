"""A hash of what a traced program computes. Names, and the order of independent steps, play no part."""

import hashlib
import re
import uuid
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

from pg_jax._xla.constants import refresh

UNCONFIRMED = "unconfirmed-"

# They run Python that no trace shows.
_CALLBACKS = ("pure_callback", "io_callback", "buffer_callback")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class _Opaque(Exception):
    """A program whose results depend on something that cannot be hashed."""


def program_hash(program: ClosedJaxpr, outputs: Any = None, order: int = 0) -> str:
    """Of `program`, its constants, the tree of its `outputs`, and its custom rules up to this `order`.

    A program that cannot be seen whole gets a hash that no other has, which begins with `UNCONFIRMED`.
    """
    try:
        return _hash(_Hasher(order).program(program), _ADDRESS.sub("", str(jax.tree.structure(outputs))))
    except _Opaque:
        return UNCONFIRMED + uuid.uuid4().hex


def _hash(*words: str) -> str:
    return hashlib.sha256("|".join(words).encode()).hexdigest()[:32]


class _Hasher:
    def __init__(self, order: int) -> None:
        self.order = order
        self._seen: dict[int, tuple[Any, str]] = {}

    def program(self, program: Any) -> str:
        if id(program) not in self._seen:
            self._seen[id(program)] = program, self._program(program)
        return self._seen[id(program)][1]

    def _program(self, program: Any) -> str:
        """Each variable is named by the hash of what makes it."""
        jaxpr, consts = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        inputs = [*jaxpr.constvars[len(consts) :], *jaxpr.invars]
        names = {var: f"{place}:{var.aval.str_short()}" for place, var in enumerate(inputs)}
        names |= dict(zip(jaxpr.constvars, map(_array, consts)))

        def name(atom: Any) -> str:
            return atom.aval.str_short() + _array(atom.val) if isinstance(atom, Literal) else names[atom]

        effects = ""
        for equation in _live(jaxpr):
            made = _hash(self._operation(equation), *map(name, equation.invars))
            if equation.effects:
                made = effects = _hash(made, effects)
            names |= {var: f"{made}.{place}" for place, var in enumerate(equation.outvars)}
        return _hash(effects, *map(name, jaxpr.outvars))

    def _operation(self, equation: JaxprEqn) -> str:
        kind = equation.primitive.name
        if kind in _CALLBACKS and equation.outvars:
            raise _Opaque
        words = [f"{key}={self._param(x)}" for key, x in sorted(equation.params.items()) if key != "name"]
        if kind.startswith("random_"):
            words.append(str(equation.ctx.threefry_partitionable))
        if kind in _RULES and self.order:
            words.append(_Hasher(self.order - 1).program(_with_rule(equation)))
        return " ".join([kind, *words])

    def _param(self, value: Any) -> str:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return self.program(value)
        if isinstance(value, tuple | list):
            return f"({','.join(map(self._param, value))})"
        if isinstance(value, np.ndarray | jax.Array):
            return _array(value)
        # What a function among the parameters does is seen in `_with_rule`.
        is_function = callable(value) or hasattr(value, "call_wrapped")
        return "" if is_function and not isinstance(value, type) else _ADDRESS.sub("", repr(value))


def _live(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """The equations that a result or an effect needs. A network's `init` also runs it, for nothing."""
    needed, live = {atom for atom in jaxpr.outvars if isinstance(atom, Var)}, []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not needed.isdisjoint(equation.outvars):
            needed.update(atom for atom in equation.invars if isinstance(atom, Var))
            live.append(equation)
    return live[::-1]


def _array(value: Any) -> str:
    if isinstance(value, jax.core.Tracer | jax.Ref):
        raise _Opaque
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        with jax.core.eval_context():
            return f"{value.dtype}:{_array(jax.random.key_data(value))}"
    refresh(value)
    array = np.asarray(value)
    return f"{array.dtype.str}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"


def _with_rule(equation: JaxprEqn) -> ClosedJaxpr:
    """The program that one equation becomes under the transformation that it has a rule for."""
    inputs: Any = [Var(atom.aval) for atom in equation.invars]
    alone = Jaxpr((), inputs, equation.outvars, [equation.replace(invars=inputs)], equation.effects, _ABOUT)
    call, fixed = jaxpr_as_fun(ClosedJaxpr(alone, ())), equation.params.get("num_consts", 0)

    def transformed(*operands: Any) -> Any:
        return _RULES[equation.primitive.name](lambda *x: call(*operands[:fixed], *x), operands[fixed:])

    try:
        return jax.make_jaxpr(transformed)(*(var.aval for var in inputs))
    except Exception as error:  # a rule that closes over a traced value can run only where it was made
        raise _Opaque from error


def _forward(function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    return jax.jvp(function, operands, tuple(map(_tangent, operands)))


def _backward(function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    results, pull_back = jax.vjp(function, *operands)
    return results, pull_back(list(map(_tangent, results)))


def _batched(function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    return jax.vmap(function)(*(x[None] for x in operands))


def _tangent(x: Any) -> Any:
    """Under a name of its own, so that a rule that swaps it with the value hashes differently."""
    return -x if jnp.issubdtype(x.dtype, jnp.inexact) else np.zeros(x.shape, jax.dtypes.float0)


_RULES = {"custom_jvp_call": _forward, "custom_vjp_call": _backward, "custom_vmap_call": _batched}
_ABOUT = jax.api_util.debug_info("a custom rule", _with_rule, (), {}).with_unknown_names()
