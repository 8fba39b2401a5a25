"""Keeps traced functions on disk, so that a later start of a binary skips their tracing.

A trace is StableHLO from `jax.export`, filed under everything that it depends on: the source of
the packages that made it, the libraries' versions, JAX's options, and the arguments' types.
"""

import contextlib
import functools
import hashlib
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import psutil
from jax import export

from camml_jax.runs import runtime, workdir

_PACKAGES = "camml_jax", "camml_kernels"
_LIBRARIES = "jax", "jaxlib", "flax", "optax", "numpy", "brax", "jraph", "mujoco", "mujoco-mjx"

_is_on_disk = False


def keep_on_disk() -> None:
    """Turns the store on. Only a process in which nobody can patch the library may call this."""
    global _is_on_disk
    _is_on_disk = True


def can_keep() -> bool:
    """Whether a function's name tells what it computes. On a GPU, so does the kernels' table."""
    return jax.default_backend() == "cpu" and all(map(_source, _PACKAGES))


def context() -> str:
    """Returns the options of JAX that are in force."""
    return str(sorted((k, str(v)) for k, v in jax.config.values.items() if "cache" not in k))


def _source(package: str) -> str | None:
    """Hashes a package's files, unless one has changed since this process could have read it."""
    files = sorted(Path(sys.modules[package].__path__[0]).rglob("*.py"))
    started = psutil.Process().create_time()
    if not files or any(file.stat().st_ctime >= started for file in files):
        return None
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()


@functools.cache
def _versions() -> list[str]:
    return [found.version for name in _LIBRARIES for found in metadata.distributions(name=name)]


def call(name: str, module: str, function: Callable, *args: Any) -> Any:
    """Returns `function(*args)`, from its stored trace if there is one.

    Args:
        name: Tells the function from every other that the same source can make.
        module: Where its code is, beside the library's own.
        function: Returns arrays in plain lists, tuples or dicts.
        *args: Pytrees of arrays.
    """
    if not _is_on_disk or jax.device_count() > 1:
        return function(*args)
    packages = sorted({*_PACKAGES, module.partition(".")[0]})
    sources = list(map(_source, packages))
    leaves, structure = jax.tree.flatten(args)
    types = list(map(jax.typeof, leaves))
    key = repr([name, module, sources, _versions(), context(), structure, types])
    file = runtime.compiled_folder() / f"trace-{hashlib.sha256(key.encode()).hexdigest()}-cache"
    if not all(sources):
        return function(*args)
    if (trace := _read(file)) is None:
        flat = jax.jit(lambda *leaves: function(*jax.tree.unflatten(structure, leaves)))
        data = bytes(export.export(flat)(*types).serialize())
        if sources == list(map(_source, packages)):  # tracing may have imported more
            with contextlib.suppress(OSError):  # a full or read-only cache only costs time
                file.parent.mkdir(parents=True, exist_ok=True)
                workdir.write_bytes(file, hashlib.sha256(data).digest() + data)
        trace = export.deserialize(bytearray(data))  # so that XLA's cache sees the same program
    return trace.call(*leaves)


def _read(file: Path) -> export.Exported | None:
    try:
        stored = file.read_bytes()
    except OSError:
        return None
    digest, data = stored[:32], stored[32:]
    return export.deserialize(bytearray(data)) if hashlib.sha256(data).digest() == digest else None
