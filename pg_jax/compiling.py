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
# For the training loop on a CPU. Its hundreds of small kernels then compile in 60% of the time, and run
# between 2% faster and 8% slower.
QUICK_CPU_OPTIONS = COMPILER_OPTIONS | {"xla_backend_optimization_level": 1}

with jax.core.eval_context():
    _UNTRACED = find_top_trace(())


def jit(function: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """`jax.jit` with `COMPILER_OPTIONS`. Inside another transformation, JAX takes only the outermost."""
    outermost = jax.jit(function, compiler_options=COMPILER_OPTIONS, **settings)
    nested = jax.jit(function, **settings)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (outermost if find_top_trace(()) is _UNTRACED else nested)(*args, **kwargs)

    return call
