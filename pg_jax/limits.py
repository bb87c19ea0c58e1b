"""How large a problem may be. Past a limit, input is refused from its shapes, before anything compiles."""

import os
import resource
from pathlib import Path
from typing import Any

from pg_jax._util.checks import InputError

MOST_HORIZON = 1_000_000
MOST_PARAMETERS = 1_000_000_000
MOST_BUFFER = 100_000_000

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check_horizon(steps: int | None) -> None:
    """For whatever runs whole episodes or works back from their end."""
    if steps is not None and steps > MOST_HORIZON:
        raise InputError(
            f"A time limit of {steps:,} steps is past the limit of {MOST_HORIZON:,} on whole episodes. "
            "Lower the horizon or max_steps_in_episode."
        )


def check_parameters(count: int) -> None:
    """For a policy or Q-network."""
    if count > MOST_PARAMETERS:
        raise InputError(
            f"A network of {count:,} parameters is past the limit of {MOST_PARAMETERS:,}. Narrow `hidden`."
        )


def check_buffer(steps: int) -> None:
    """For a replay buffer."""
    if steps > MOST_BUFFER:
        raise InputError(f"buffer_size={steps:,} is past the limit of {MOST_BUFFER:,} steps. Lower it.")


def check_memory(what: str, needed: int, device: Any, way_out: str) -> None:
    """Refuses `needed` bytes that cannot fit on `device`."""
    available = memory_bytes(device)
    if available is not None and needed > available:
        raise InputError(
            f"{what} needs at least {needed / 1e9:,.1f} GB, but this process has {available / 1e9:,.1f} GB "
            f"on its {device.platform.upper()}. {way_out}"
        )


def memory_bytes(device: Any) -> int | None:
    """What this process may use on `device`; None if the device does not say."""
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit")
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    if _CONTAINER_LIMIT.is_file() and (text := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        limits.append(int(text))
    return min(limit for limit in limits if limit > 0)
