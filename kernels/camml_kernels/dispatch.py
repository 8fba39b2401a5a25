"""Chooses the back end for a call, once its platform and its size after `vmap` are known."""

import functools
from collections.abc import Callable
from typing import Literal, get_args

import jax
import numpy as np

from camml_kernels import cpu, xla
from camml_kernels.call import Call

Implementation = Literal["auto", "xla", "pallas", "interpret"]
IMPLEMENTATIONS = get_args(Implementation)

# Where the kernels were run, found right and measured faster than XLA: see docs/kernels.md.
_MEASURED_CARDS = ("H100",)
_MEASURED_WIDTHS = range(4, 41)
_FEWEST_ELEMENTS = 2**26

# Earlier versions of Mosaic put an H100's instruction in every kernel, and abort on an A100.
OLDEST_GPU = 8.0 if jax.__version_info__ >= (0, 11, 2) else 9.0
_WIDEST_ROW = 4096
_MOST_ELEMENTS = 2**31 - 1  # kernels index with 32 bits


def choose(
    call: Call, implementation: Implementation, platform: str, partitioned: bool
) -> Callable:
    """Returns `run(call, *args)`. `partitioned` says that XLA will split it over devices."""
    if call.rows * call.program.width == 0:
        return xla.run
    if implementation == "auto" and platform == "cuda" and not partitioned and _is_faster(call):
        implementation = "pallas"
    if implementation in ("auto", "xla"):
        return cpu.run if platform == "cpu" and not partitioned else xla.run
    if implementation == "pallas" and (obstacle := _obstacle(call, platform)):
        raise ValueError(
            f'implementation="pallas" cannot run {call.program.name}: {obstacle}. '
            'Use "auto" or "xla", or "interpret" to emulate the kernel.'
        )
    # Importing Pallas takes over a second.
    from camml_kernels import mosaic_gpu, tpu

    backend = tpu if platform == "tpu" else mosaic_gpu
    return functools.partial(backend.run, interpret=implementation == "interpret")


def _gpu() -> tuple[str, float]:
    """Returns the target's name and compute capability, which may be unknown (infinite)."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.local_devices()[0]
    return device.device_kind, float(getattr(device, "compute_capability", np.inf))


def _is_faster(call: Call) -> bool:
    return (
        any(card in _gpu()[0] for card in _MEASURED_CARDS)
        and all(dtype == np.float32 for dtype in call.dtypes)
        and call.program.width in _MEASURED_WIDTHS
        and call.rows * call.program.width >= _FEWEST_ELEMENTS
        and not _obstacle(call, "cuda")
    )


def _obstacle(call: Call, platform: str) -> str | None:
    if platform not in ("cuda", "tpu"):
        return f"it needs an NVIDIA GPU or a TPU, and the platform is {platform}"
    if platform == "cuda" and _gpu()[1] < OLDEST_GPU:
        return (
            "it needs compute capability 9.0, or 8.0 with JAX 0.11.2 or later, "
            f"and the {_gpu()[0]} has {_gpu()[1]}"
        )
    if call.program.dtype != np.float32:
        return f"kernels compute in float32, not {call.program.dtype}"
    if call.program.width > _WIDEST_ROW:
        return f"rows hold at most {_WIDEST_ROW} elements, not {call.program.width}"
    if call.rows * call.program.width > _MOST_ELEMENTS:
        return f"arrays hold at most {_MOST_ELEMENTS} elements"
    return None
