"""The options that every program of pg_jax is compiled with. They belong to the program, not the process."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import find_top_trace

COMPILER_OPTIONS: dict[str, Any] = {
    # Matrix products go to XLA's CPU library one at a time. Fused with their neighbours, as is the default
    # in jax 0.10 and 0.11, a product with a constant matrix reads stray memory: tests/test_compiling.py.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_cpu_prefer_vector_width": 512,
}

with jax.core.eval_context():
    _UNTRACED = find_top_trace(())


def cpu_loop_options(one_core: bool) -> dict[str, Any]:
    """For the training loop on a CPU. With `one_core`, XLA does not split a kernel between threads."""
    # At full optimisation its hundreds of small kernels take longer to compile, and gain little.
    options = COMPILER_OPTIONS | {"xla_backend_optimization_level": 1}
    return options | {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"} if one_core else options


def jit(function: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """`jax.jit` with `COMPILER_OPTIONS`. Inside another transformation, JAX takes only the outermost."""
    outermost = jax.jit(function, compiler_options=COMPILER_OPTIONS, **settings)
    nested = jax.jit(function, **settings)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (outermost if find_top_trace(()) is _UNTRACED else nested)(*args, **kwargs)

    return call
