"""Where runs go: how many share one call of a program, and on which cores or devices."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from pg_jax._util.checks import InputError
from pg_jax._xla.compiling import default_device
from pg_jax.limits import memory_bytes

RUNS = "runs"

_CPU_CHUNK_BYTES = 8 * 2**20
_MOST_ON_A_CORE = 256
# What a chunk takes however few runs it has, as a share of a full one's work.
_CALL_COST = 0.08
_SHARE_OF_MEMORY = 0.25


@dataclasses.dataclass(frozen=True)
class Placement:
    """The devices of this host that share every chunk."""

    devices: tuple[Any, ...]

    @property
    def platform(self) -> str:
        return self.devices[0].platform

    @property
    def workers(self) -> int:
        """How many chunks run at once. One vmapped program gains little from a second CPU core."""
        return cores() if self.platform == "cpu" and len(self.devices) == 1 else 1

    @property
    def mesh(self) -> Mesh | None:
        return Mesh(np.array(self.devices), (RUNS,)) if len(self.devices) > 1 else None

    def sharding(self, stacked: bool) -> Sharding:
        """Of an array with one row for each run, or of one that all runs share."""
        mesh = self.mesh
        return SingleDeviceSharding(self.devices[0]) if mesh is None else NamedSharding(mesh, spec(stacked))

    def filled(self, size: int) -> int:
        """`size` rounded up, so that every device holds as many runs."""
        return -(-size // len(self.devices)) * len(self.devices)


def place(devices: Sequence[Any] | None) -> Placement:
    """On `devices`, or by default on all of this host's."""
    chosen = tuple(jax.local_devices() if devices is None else np.ravel(np.array(devices, object)))
    local = all(isinstance(d, jax.Device) and d.process_index == jax.process_index() for d in chosen)
    if not chosen or not local or len(set(chosen)) < len(chosen) or len({d.platform for d in chosen}) > 1:
        raise InputError(f"devices must be some of jax.local_devices(), each once, but is {devices!r}.")
    return Placement(chosen)


def place_one() -> Placement:
    """On the caller's `jax.default_device`, or else on this host's first."""
    return Placement((default_device(),))


def spec(stacked: bool) -> PartitionSpec:
    """Split over the devices by run, or copied to all."""
    return PartitionSpec(RUNS) if stacked else PartitionSpec()


def cores() -> int:
    """The CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def runs_per_chunk(placement: Placement, runs: int, run_bytes: int, hosts: int = 1) -> int:
    """As many runs as fit a core's cache or a device's memory, evened out so that nothing is left idle."""
    if placement.platform == "cpu":
        fitting = min(_CPU_CHUNK_BYTES // run_bytes, _MOST_ON_A_CORE)
    elif memory := memory_bytes(placement.devices[0]):
        fitting = int(_SHARE_OF_MEMORY * memory) // run_bytes
    else:
        raise InputError(
            f"This {placement.platform.upper()} does not say how much memory it has. Say how many runs share "
            f"a call, with chunk_size= (--chunk-size). Each takes about {run_bytes / 1e6:,.1f} MB."
        )
    lanes = hosts * placement.workers * len(placement.devices)
    fitting = max(fitting, 1)
    fewest = -(-runs // (lanes * fitting))
    sizes = {rounds: -(-runs // (lanes * rounds)) for rounds in range(fewest, fewest + 3)}
    # A short chunk is filled up, so one more round of smaller ones can be less work.
    best = min(sizes, key=lambda rounds: rounds * (sizes[rounds] + _CALL_COST * fitting))
    return sizes[best] * len(placement.devices)
