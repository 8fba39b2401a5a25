"""The JAX primitive that applies a row program, with rules for every transformation.

The derivative of a call is a call of the program's derivative, which recomputes what it needs
from the inputs. So one primitive serves any order and mode, and stores no intermediates.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike, DTypeLike

from camml_kernels import dispatch
from camml_kernels.call import Call
from camml_kernels.dispatch import Implementation
from camml_kernels.program import (
    Program,
    Shape,
    merge,
    negate,
    require_floating,
    select,
    tangent,
    transpose,
)

rows_p = core.Primitive("map_rows")
rows_p.multiple_results = True


def map_rows(
    program: Program,
    *args: ArrayLike,
    dtype: DTypeLike | None = None,
    implementation: Implementation = "auto",
) -> list[Array]:
    """Applies a program to every row of its arguments, in one fused pass.

    It works under `jit`, `vmap`, and derivatives of any order and mode, which are fused as well.

    Args:
        program: The result of `trace`.
        *args: A real array for each of the program's inputs: `[..., width]` for a vector and
            `[...]` for a scalar. The leading axes broadcast against each other.
        dtype: The floating dtype of the results, by default the one that the program computes in.
        implementation: `"auto"` runs a kernel where the table of measurements shows one to be
            right and faster, and otherwise XLA. `"xla"` and `"pallas"` force the choice, and
            `"interpret"` emulates the kernel on any device.

    Returns:
        A list with each of the formula's results, over the broadcast leading axes.

    Raises:
        ValueError: If the arguments do not fit the program, if the formula uses more than
            `trace` allows, or if `"pallas"` cannot run on this device.
    """
    if implementation not in dispatch.IMPLEMENTATIONS:
        raise ValueError(
            f"implementation must be one of {dispatch.IMPLEMENTATIONS}, not {implementation!r}"
        )
    dtype = jax.dtypes.canonicalize_dtype(program.dtype if dtype is None else dtype)
    require_floating(program.name, dtype)
    rows = _paired(program, [jnp.asarray(arg) for arg in args])
    batch = jnp.broadcast_shapes(*(arg.shape[: arg.ndim - len(row)] for arg, row in rows))
    aligned = [jnp.expand_dims(arg, range(len(batch) + len(row) - arg.ndim)) for arg, row in rows]
    count = len(program.outputs)
    call = Call(program, batch, (batch,) * count, (dtype,) * count)
    return rows_p.bind(*_varying_alike(aligned), call=call, implementation=implementation)


def _varying_alike(args: Sequence[Array]) -> list[Array]:
    """In a checked `shard_map`, this is what sums a shared argument's gradient over the devices."""
    own = [jax.typeof(arg).manual_axis_type.varying for arg in args]
    every = frozenset().union(*own)
    return [
        arg if axes == every else jax.lax.pcast(arg, tuple(every - axes), to="varying")
        for arg, axes in zip(args, own, strict=True)
    ]


def _paired(program: Program, args: Sequence[Array]) -> list[tuple[Array, Shape]]:
    """Pairs each argument with the shape of its rows, once it is known to have such rows."""
    if len(args) != len(program.inputs):
        raise ValueError(f"`{program.name}` takes {len(program.inputs)} arguments, not {len(args)}")
    rows = list(zip(args, program.inputs, strict=True))
    for number, (arg, row) in enumerate(rows, 1):
        if jnp.iscomplexobj(arg):
            raise ValueError(f"argument {number} of `{program.name}` must be real, not {arg.dtype}")
        if row and arg.shape[-1:] != row:
            raise ValueError(
                f"argument {number} of `{program.name}` has shape {arg.shape}, but the program was "
                f"traced for [..., {program.width}]: trace it again for another width"
            )
    return rows


@functools.partial(jax.jit, static_argnames=("call", "implementation"))
def _compiled(*args: Array, **params: Any) -> list[Array]:
    return rows_p.bind(*args, **params)


@rows_p.def_impl
def _impl(*args: Array, **params: Any) -> list[Array]:
    with jax.disable_jit(False):
        return _compiled(*args, **params)


@rows_p.def_abstract_eval
def _abstract_eval(first: Any, *_: Any, call: Call, implementation: Implementation) -> list:
    results = list(map(jax.core.ShapedArray, call.shapes, call.dtypes))
    if not first.manual_axis_type.varying:
        return results
    sharding = jax.NamedSharding(first.sharding.mesh, jax.P())
    return [r.update(sharding=sharding, manual_axis_type=first.manual_axis_type) for r in results]


def _jvp(primals: Sequence, tangents: Sequence, *, call: Call, **params: Any) -> tuple:
    moving = tuple(not isinstance(t, ad.Zero) for t in tangents)
    derivative = dataclasses.replace(call, program=tangent(call.program, moving))
    return (
        rows_p.bind(*primals, call=call, **params),
        rows_p.bind(*primals, *select(tangents, moving), call=derivative, **params),
    )


def _transpose(cotangents: Sequence, *args: Any, call: Call, **params: Any) -> list:
    linear = tuple(map(ad.is_undefined_primal, args))
    used = tuple(not isinstance(c, ad.Zero) for c in cotangents)
    if not any(used):
        return [None] * len(args)
    avals = [arg.aval for arg in select(args, linear)]
    transposed = Call(
        transpose(call.program, linear, used),
        call.batch,
        tuple(aval.shape[: len(call.batch)] for aval in avals),
        tuple(aval.dtype for aval in avals),
    )
    inputs = *select(args, negate(linear)), *select(cotangents, used)
    return merge(linear, rows_p.bind(*inputs, call=transposed, **params), [None] * len(args))


def _batch(args: Sequence[Array], axes: Sequence, *, call: Call, **params: Any) -> tuple:
    args = [
        arg[None] if axis is None else jnp.moveaxis(arg, axis, 0)
        for arg, axis in zip(args, axes, strict=True)
    ]
    size = jnp.broadcast_shapes(*(arg.shape[:1] for arg in args))
    leading = tuple(size + shape for shape in call.leading)
    call = dataclasses.replace(call, batch=size + call.batch, leading=leading)
    return rows_p.bind(*args, call=call, **params), [0] * len(leading)


def _is_split(context: Any) -> bool:
    """Whether XLA will divide the work among devices. `shard_map` has done so along its axes."""
    if hasattr(context, "manual_axes"):
        return any(
            n > 1 for axis, n in context.mesh.shape.items() if axis not in context.manual_axes
        )
    return getattr(context, "num_devices", 1) > 1


def _lower(platform: str, ctx: Any, *args: Any, call: Call, implementation: Implementation) -> Any:
    split = _is_split(ctx.module_context.axis_context)
    run = dispatch.choose(call, ctx.avals_in, implementation, platform, split)
    return mlir.lower_fun(functools.partial(run, call), multiple_results=True)(ctx, *args)


ad.primitive_jvps[rows_p] = _jvp
ad.primitive_transposes[rows_p] = _transpose
batching.primitive_batchers[rows_p] = _batch
mlir.register_lowering(rows_p, functools.partial(_lower, "unknown"))
for _platform in ("cpu", "cuda", "tpu"):
    mlir.register_lowering(rows_p, functools.partial(_lower, _platform), platform=_platform)
