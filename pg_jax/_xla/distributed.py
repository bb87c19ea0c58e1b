"""The part of `jax.distributed` that has no public name."""

from typing import Any


def coordinator_client() -> Any:
    """The coordinator's key-value store. Collectives would time out while a host works."""
    from jax._src.distributed import global_state

    return global_state.client
