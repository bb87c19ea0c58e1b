"""Replacing the equations of a traced program by their `cpu_forms`.

It works on the finished program, derivatives and `vmap` included, so it serves any network or environment.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun

from pg_jax._xla.cpu_forms import faster_form


def for_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of pytrees of arrays, with the same random numbers, and the same results up to rounding."""

    @functools.wraps(function)
    def rewritten(*args: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        results = jaxpr_as_fun(_rewrite(jaxpr))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return rewritten


def _rewrite(part: Any) -> Any:
    """A program, or a parameter of one of its equations, which may hold programs in turn."""
    if isinstance(part, Jaxpr):
        return part.replace(eqns=[_rewrite_equation(equation) for equation in part.eqns])
    if isinstance(part, ClosedJaxpr):
        return part.replace(jaxpr=_rewrite(part.jaxpr))
    return tuple(map(_rewrite, part)) if type(part) is tuple else part


def _rewrite_equation(equation: JaxprEqn) -> JaxprEqn:
    form = faster_form(equation)
    if form is None:
        return equation.replace(params={name: _rewrite(value) for name, value in equation.params.items()})
    # Under `jit` the form is one equation, which takes the old one's place.
    (call,) = jax.make_jaxpr(jax.jit(form))(*(operand.aval for operand in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars, source_info=equation.source_info)
