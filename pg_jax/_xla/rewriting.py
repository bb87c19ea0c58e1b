"""Replacing equations of a traced program by equal forms.

It works on the finished program, derivatives and `vmap` included, so it serves any network or environment.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun

from pg_jax._xla.cpu_forms import Form, faster_form, forms_within, unfused_form

Choice = Callable[[JaxprEqn], Form | None]


def for_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of pytrees of arrays, with the same random numbers, and the same results up to rounding."""
    return _rewritten(function, faster_form)


def guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with no matrix product that XLA can fuse with what follows, whoever compiles it.

    Fused, as is the default on a CPU in jax 0.10 and 0.11, a product with a constant matrix reads stray
    memory: tests/test_compiling.py.
    """
    return _rewritten(function, unfused_form)


def _rewritten(function: Callable[..., Any], choose: Choice) -> Callable[..., Any]:
    @functools.wraps(function)
    def rewritten(*args: Any, **kwargs: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
        return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(_rewrite(jaxpr, choose))())

    return rewritten


def _rewrite(part: Any, choose: Choice) -> Any:
    """A program, or a parameter of one of its equations, which may hold programs in turn."""
    if isinstance(part, Jaxpr):
        return part.replace(eqns=[_rewrite_equation(equation, choose) for equation in part.eqns])
    if isinstance(part, ClosedJaxpr):
        return part.replace(jaxpr=_rewrite(part.jaxpr, choose))
    return tuple(_rewrite(each, choose) for each in part) if type(part) is tuple else part


def _rewrite_equation(equation: JaxprEqn, choose: Choice) -> JaxprEqn:
    form = choose(equation)
    if form is None:
        inner = forms_within(equation, choose)
        return equation.replace(params={name: _rewrite(x, inner) for name, x in equation.params.items()})
    # Under `jit` the form is one equation, which takes the old one's place.
    (call,) = jax.make_jaxpr(jax.jit(form))(*(operand.aval for operand in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars, source_info=equation.source_info)
