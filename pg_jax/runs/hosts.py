"""Hosts that share a sweep. There are several only if the caller has run `jax.distributed.initialize`.

They train apart and meet in the results folder, so all that passes between them is a few words.
"""

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

import jax

from pg_jax._util.checks import InputError
from pg_jax._xla.distributed import coordinator_client

# Hosts wait for each other as long as a sweep takes. JAX ends them all when one stops answering.
_WAIT_MS = 30 * 24 * 3600 * 1000
_MEETINGS = itertools.count()


def gather(value: Any) -> list[Any]:
    """Every host's `value`, which must be JSON. It returns once all have given theirs."""
    if jax.process_count() == 1:
        return [value]
    client = coordinator_client()
    meeting = f"pg_jax/{next(_MEETINGS)}"
    client.key_value_set(f"{meeting}/{jax.process_index()}", json.dumps(value))
    hosts = range(jax.process_count())
    return [json.loads(client.blocking_key_value_get(f"{meeting}/{host}", _WAIT_MS)) for host in hosts]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """A block that all hosts leave at once. An error on one stops the others, who would else wait."""
    try:
        yield
    except Exception as error:
        gather(str(error))
        raise
    for host, error_text in enumerate(gather(None)):
        if error_text is not None:
            raise InputError(f"Host {host} stopped: {error_text}")
