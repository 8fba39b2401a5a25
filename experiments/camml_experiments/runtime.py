"""The process that a run lives in: its hosts, compilation cache and signals."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from camml_jax.data import cache


def start() -> None:
    """Call before anything touches a device."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache.folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    if "JAX_COORDINATOR_ADDRESS" in os.environ and not jax.distributed.is_initialized():
        names = [name for name in ("NUM_PROCESSES", "PROCESS_ID") if f"JAX_{name}" in os.environ]
        given: dict[str, Any] = {name.lower(): int(os.environ[f"JAX_{name}"]) for name in names}
        jax.distributed.initialize(**given)  # on a cluster that JAX knows, it finds these itself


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
    numbers = (signal.SIGINT, signal.SIGTERM) * (
        threading.current_thread() is threading.main_thread()
    )
    before = {n: signal.signal(n, lambda number, _: received.append(number)) for n in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def compiled(function: Callable, *args: Any) -> tuple[Callable, float]:
    """Returns the compiled function, and the seconds that tracing and compiling took."""
    began = time.perf_counter()
    return jax.jit(function).lower(*args).compile(), time.perf_counter() - began


def describe() -> dict[str, Any]:
    packages = "camml-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "brax", "jraph"
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in packages}
    return {
        "versions": {name: package.version for name, package in found.items() if package},
        "device": jax.devices()[0].device_kind,
        "device_count": jax.device_count(),
    }
