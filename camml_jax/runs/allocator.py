"""Keeps a step's working memory for the next step, on a CPU.

XLA allocates it afresh for each call. The C library would hand it back to the system each time, and
faulting its pages in again can take as long as the step's arithmetic.
"""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

import jax

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -2, -3, -4  # from glibc's malloc.h
_KEEPING = {_TRIM_THRESHOLD: -1, _TOP_PAD: 2**26, _MMAP_MAX: 0}
# Setting any option stops glibc from raising its thresholds, so they return to their ceilings.
_USUAL = {_TRIM_THRESHOLD: 2**26, _TOP_PAD: 2**17, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 2**16}


def prepare() -> None:
    """Runs programs on the calling thread, since only the main one's heap holds large blocks.

    It has no effect once JAX has used a device.
    """
    jax.config.update("jax_cpu_enable_async_dispatch", False)


@contextlib.contextmanager
def keeping_memory() -> Iterator[None]:
    """Reuses freed memory until the block ends, and then returns it to the system."""
    if platform.libc_ver()[0] != "glibc" or jax.default_backend() != "cpu":
        yield
        return
    libc = ctypes.CDLL(None)
    for option, value in _KEEPING.items():
        libc.mallopt(option, value)
    try:
        yield
    finally:
        for option, value in _USUAL.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)
