import jax.monitoring
import pytest

_EVENTS = ("/jax/core/compile/backend_compile_duration", "/jax/core/compile/jaxpr_trace_duration")


@pytest.fixture
def compiles():
    """A list that grows by "compile" or "trace" whenever JAX does either."""
    seen = []

    def listen(event, duration, **_):
        if event in _EVENTS:
            seen.append("compile" if event == _EVENTS[0] else "trace")

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
