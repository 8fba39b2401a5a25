"""Lowers programs for accelerators that are not there."""

import jax


def mesh_of(kind, platform="gpu", **axes):
    device = jax.sharding.AbstractDevice(kind, 1 if platform == "tpu" else None, platform)
    return jax.sharding.AbstractMesh(
        tuple(axes.values()),
        tuple(axes),
        (jax.sharding.AxisType.Auto,) * len(axes),
        abstract_device=device,
    )


def lower(f, *args, kind="NVIDIA H100", platform="cuda", **axes):
    with jax.sharding.use_abstract_mesh(mesh_of(kind, platform.replace("cuda", "gpu"), **axes)):
        return jax.jit(f).trace(*args).lower(lowering_platforms=(platform,))


def lowered(f, *args, **target):
    return lower(f, *args, **target).as_text()
