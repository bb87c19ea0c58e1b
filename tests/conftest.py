import os

import pytest

# Most of the tests' time is compiling, and this makes that quicker. It is in the environment so that it
# reaches the processes that tests start. .ci/run also runs test_compiling.py without it.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")


@pytest.fixture
def compiles():
    """A list that grows by the name of each program that JAX compiles."""
    import jax.monitoring

    seen = []

    def listen(event, duration, **about):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(about.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def optimized():
    """Full optimisation, for a test whose programs take longer to run than to compile."""
    import jax

    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
