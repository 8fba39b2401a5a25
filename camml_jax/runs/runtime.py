"""The process that a run lives in: its hosts, compilation cache, memory and signals."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils

from camml_jax.data import cache
from camml_jax.runs import allocator

_CACHED_CODE_BYTES = 2**31


def start() -> None:
    """Turns on the compilation cache and joins the other hosts. Call before using a device."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(compiled_folder()))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    allocator.prepare()
    prune(compiled_folder(), _CACHED_CODE_BYTES)
    if "JAX_COORDINATOR_ADDRESS" in os.environ and not jax.distributed.is_initialized():
        jax.distributed.initialize(**cluster_options(os.environ))


def compiled_folder() -> Path:
    return cache.folder() / "compiled"


def prune(folder: Path, most_bytes: int) -> None:
    """Deletes the compiled programs that were used longest ago, until the rest fit.

    JAX's own limit stops caching for good once a killed process leaves half an entry.
    """
    with contextlib.suppress(FileNotFoundError):  # another run is pruning too
        entries = {path: path.stat() for path in folder.glob("*-cache")}
        total = 0
        for path in sorted(entries, key=lambda path: entries[path].st_atime, reverse=True):
            total += entries[path].st_size
            if total > most_bytes:
                path.unlink()


def cluster_options(environment: Mapping[str, str]) -> dict[str, Any]:
    """Returns the arguments of `jax.distributed.initialize` that JAX cannot find itself."""
    options: dict[str, Any] = {}
    processes = environment.get("SLURM_NTASKS")
    if processes and processes == environment.get("SLURM_STEP_NUM_NODES"):
        # JAX would give each process one GPU, although it has a whole host.
        options = {
            "cluster_detection_method": "deactivate",
            "num_processes": int(processes),
            "process_id": int(environment["SLURM_PROCID"]),
        }
    for name in "num_processes", "process_id":
        if f"JAX_{name.upper()}" in environment:
            options[name] = int(environment[f"JAX_{name.upper()}"])
    return options


def is_first_host() -> bool:
    return jax.process_index() == 0


def agreed(*numbers: int) -> list[int]:
    """Returns the largest of each number over the hosts, which must all take the same path."""
    if jax.process_count() == 1:
        return list(numbers)
    return multihost_utils.process_allgather(np.array(numbers)).max(0).tolist()


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collects SIGINT and SIGTERM in a list, so that a run can save before it stops."""
    received: list[int] = []
    before = {}
    if threading.current_thread() is threading.main_thread():
        for number in signal.SIGINT, signal.SIGTERM:
            before[number] = signal.signal(number, lambda number, _: received.append(number))
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def require_memory(needed: int, purpose: str) -> None:
    """Refuses work that a device cannot hold, before the system kills the process for it."""
    stats = jax.local_devices()[0].memory_stats() or {}
    limit = stats.get("bytes_limit") or psutil.virtual_memory().total
    if needed > limit:
        raise MemoryError(
            f"{purpose} needs {needed / 2**30:,.1f} GiB, and the device has {limit / 2**30:.1f}: "
            "use a narrower model, or set --chunk=1 or --remat"
        )


def compiled(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """Compiles a program, and refuses it if it would not fit in memory."""
    program = lowered.compile()
    if use := program.memory_analysis():
        needed = use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes
        require_memory(needed, "a step")
    return program


def describe() -> dict[str, Any]:
    """Returns the versions and the device, for a run's results."""
    packages = "camml-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "brax", "jraph"
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in packages}
    return {
        "versions": {name: package.version for name, package in found.items() if package},
        "device": jax.devices()[0].device_kind,
        "device_count": jax.device_count(),
    }
