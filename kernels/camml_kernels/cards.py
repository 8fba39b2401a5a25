"""Which GPU a call is being lowered for, and whether Mosaic can build a kernel for it."""

import re
from typing import Any

import jax

# Earlier versions of Mosaic put an H100's instruction in every kernel, and abort on an A100.
OLDEST_GPU = 8.0 if jax.__version_info__ >= (0, 11, 2) else 9.0
# Mosaic builds for this capability whenever it cannot ask the device, as inside `shard_map`.
_ASSUMED = 9.0
_AT_LEAST_ASSUMED = re.compile(r"\bG?[HB]\d+\b")  # as in H100, GH200 and B200


def target() -> Any:
    """Returns the device. Under a mesh it is abstract, and has a kind but no capability."""
    return jax.sharding.get_abstract_mesh().abstract_device or jax.local_devices()[0]


def is_nvidia(device: Any) -> bool:
    """Returns whether a real device is an NVIDIA GPU. AMD's capabilities begin with letters."""
    return getattr(device, "compute_capability", "")[:1].isdigit()


def obstacle(device: Any) -> str | None:
    """Returns why no Mosaic GPU kernel can run on a device, or `None` if one can."""
    kind = device.device_kind
    if device.platform == "cpu":  # lowering for a GPU elsewhere, with none named
        return None
    if hasattr(device, "compute_capability"):
        if float(device.compute_capability) >= OLDEST_GPU:
            return None
        return (
            "it needs compute capability 9.0, or 8.0 with JAX 0.11.2 or later, "
            f"and the {kind} has {device.compute_capability}"
        )
    real = next((d for d in jax.local_devices() if d.device_kind == kind), None)
    if capability := getattr(real, "compute_capability", None):
        if float(capability) >= _ASSUMED:
            return None
    elif _AT_LEAST_ASSUMED.search(kind):
        return None
    return (
        f"under a mesh, as in shard_map, it needs compute capability {_ASSUMED}, "
        f"and the {kind} has {capability or 'less, or is unknown'}"
    )
