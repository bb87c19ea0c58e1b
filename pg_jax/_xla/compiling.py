"""How pg_jax compiles. Options belong to the program, not the process, and only a CPU gets any."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax
from jax.extend.core import find_top_trace

from pg_jax._xla.rewriting import for_cpu, guarded

# Matrix products go to XLA's CPU library one at a time. It does what `guarded` does, at no cost in tracing.
_UNFUSED = "xla_cpu_experimental_ynn_fusion_type"
_CPU_OPTIONS: dict[str, Any] = {
    _UNFUSED: "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_cpu_prefer_vector_width": 512,
}
# At full optimisation the loop's hundreds of small kernels take longer to compile, and gain little.
_LOOP_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 1}
_ONE_CORE_OPTIONS: dict[str, Any] = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}

_IN_THE_LOOP = contextvars.ContextVar("in_the_loop", default=False)

Function = TypeVar("Function", bound=Callable[..., Any])

with jax.core.eval_context():
    _UNTRACED = find_top_trace(())


def jit(function: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """`jax.jit`, with results that are right whether or not a caller's transformation is around it.

    JAX takes options only from the outermost `jit`, so anywhere else the function is `guarded`.
    """
    anywhere = jax.jit(guarded(function), **settings)

    @functools.cache
    def outermost(platform: str) -> Callable[..., Any]:
        options = _known(_CPU_OPTIONS) if platform == "cpu" else {}
        return jax.jit(function, compiler_options=options, **settings) if _UNFUSED in options else anywhere

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (anywhere if is_traced() else outermost(default_device().platform))(*args, **kwargs)

    return call


def is_traced() -> bool:
    """Whether the caller runs inside a transformation, such as `jit` or `vmap`."""
    return find_top_trace(()) is not _UNTRACED


def for_any_caller(function: Function) -> Function:
    """`function`, which users may put in a program of their own: `guarded`, except `in_the_loop`."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (function if _IN_THE_LOOP.get() else guarded(function))(*args, **kwargs)

    return cast(Function, call)


@contextlib.contextmanager
def in_the_loop() -> Iterator[None]:
    """A block that is traced for `for_loop`, which sees to its matrix products."""
    before = _IN_THE_LOOP.set(True)
    try:
        yield
    finally:
        _IN_THE_LOOP.reset(before)


def for_loop(
    function: Callable[..., Any], platform: str, one_core: bool
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """A program of the training loop, in the form and with the options that suit `platform`.

    With `one_core`, XLA does not split a kernel between threads.
    """
    if platform != "cpu":
        return function, {}
    options = _known(_CPU_OPTIONS | _LOOP_OPTIONS | (_ONE_CORE_OPTIONS if one_core else {}))
    return for_cpu(function) if _UNFUSED in options else guarded(for_cpu(function)), options


def default_device() -> Any:
    """The caller's `jax.default_device`, or else this host's first."""
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]


def _known(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if _is_known(name, value)}


@functools.cache
def _is_known(name: str, value: Any) -> bool:
    """XLA refuses to compile with an option, or a value, that it has dropped."""
    from jax._src.lib import xla_client

    options = xla_client.CompileOptions()
    options.env_option_overrides = [(name, value)]
    backend = jax.local_devices(backend="cpu")[0]
    try:
        backend.client.compile_and_load(_EMPTY, xla_client.DeviceList((backend,)), options)
    except jax.errors.JaxRuntimeError:
        return False
    return True


_EMPTY = "func.func @main() { return }"
