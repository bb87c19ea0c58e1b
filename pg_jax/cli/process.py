"""Settings of the whole process. The library leaves these to its caller, which here is the command line."""

import gc
import os

import platformdirs

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax.cli.arguments import Sweep

_CACHE_BYTES = 2**30


def collect_less_often() -> None:
    """Importing and tracing make many lasting objects, which the collector would search again and again."""
    gc.set_threshold(100_000)


def keep_compiled_programs() -> None:
    """In the user's cache directory, unless JAX was given another."""
    import jax

    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update(
            "jax_compilation_cache_dir", str(platformdirs.user_cache_path("pg-jax") / "programs")
        )
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def join_hosts(command: Sweep) -> bool:
    """Starts `jax.distributed` only if several hosts were asked for. Returns whether this is the first."""
    import jax

    explicit = (command.coordinator, command.hosts, command.host_index)
    if not command.distributed and not any(explicit):
        return True
    if any(explicit) and not all(explicit):
        raise InputError("--coordinator, --hosts and --host-index go together. Give all three.")
    if command.out is None:
        raise InputError("Several hosts need --out, a folder that all of them can write to.")
    # Hosts exchange no arrays, and the CPU's collectives would open a port on each.
    jax.config.update("jax_cpu_collectives_implementation", None)
    # It would swallow SIGTERM.
    jax.config.update("jax_enable_preemption_service", False)
    if command.coordinator:
        hosts, index = (
            checks.count("--hosts", command.hosts),
            checks.count("--host-index", command.host_index, 0),
        )
        if index >= hosts or not command.coordinator.rpartition(":")[2].isdigit():
            raise InputError("--coordinator is HOST:PORT, and --host-index counts from 0 to below --hosts.")
        jax.distributed.initialize(
            command.coordinator,
            hosts,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=command.coordinator,
        )
    else:
        try:
            jax.distributed.initialize(local_device_ids=_gpus_of_a_whole_node())
        except ValueError as error:
            raise InputError(
                f"JAX found no cluster ({error}). Give --coordinator, --hosts and --host-index."
            ) from error
    return jax.process_index() == 0


def _gpus_of_a_whole_node() -> list[int] | None:
    """JAX gives a SLURM task one GPU, even where it is the only task on a node with eight."""
    tasks, nodes, gpus = (os.environ.get(f"SLURM_{x}") for x in ("NTASKS", "STEP_NUM_NODES", "GPUS_ON_NODE"))
    is_chosen = "JAX_LOCAL_DEVICE_IDS" in os.environ
    return list(range(int(gpus))) if gpus and tasks and tasks == nodes and not is_chosen else None
