"""Runs a call as one Pallas kernel for Mosaic GPU."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from camml_kernels import folding, tape
from camml_kernels.call import Call, sum_to
from camml_kernels.program import Program

_THREADS = 128
_AXES = ("split", "phase", "group")


class Tuning(NamedTuple):
    lanes: int  # threads that share a row
    vector: int  # neighbouring elements that a thread moves at once
    prefetch: int = 1  # blocks loaded ahead of the one being computed
    programs: int = 4096  # thread blocks to aim for
    staged: bool = False  # store through shared memory

    @property
    def block(self) -> int:
        return _THREADS // self.lanes


def tune(width: int) -> Tuning:
    """Splits a row so that a thread holds about five elements, which keeps it in registers."""
    lanes = next((n for n in (1, 2, 4, 8, 16) if width <= 5 * n), 32)
    each = -(-width // lanes)
    return Tuning(lanes, next(n for n in (4, 2, 1) if each % n == 0))


def run(call: Call, *args: Array, interpret: bool = False, tuning: Tuning | None = None) -> list[Array]:
    program = call.program
    tuning = tuning or tune(program.width)
    width = program.width + -program.width % (tuning.lanes * tuning.vector)
    plan = folding.plan(call.batch, [*(arg.shape for arg in args), *call.shapes], tuning.block)
    phases, periods = plan.period // tuning.block, -(-plan.rows // plan.period)
    splits = min(max(tuning.programs // (plan.groups * phases), 1), periods)
    shared = [plan.shares(shape) for shape in call.shapes]

    def widen(array: Array) -> Array:
        padding = [(0, 0), (0, 0), (0, width - program.width)]
        return jnp.pad(array, padding) if array.ndim == 3 else array

    out_types = [
        jax.ShapeDtypeStruct(
            (plan.groups, splits * plan.period if is_shared else plan.rows, *[width] * len(row)),
            dtype if leading == call.batch and not is_shared else program.dtype,
        )
        for row, leading, dtype, is_shared in zip(
            program.outputs, call.leading, call.dtypes, shared, strict=True
        )
    ]
    registers = _Registers(tuning, width, interpret)
    sharing = [plan.shares(arg.shape) for arg in args] + shared
    body = functools.partial(_kernel, program, plan, registers, splits, sharing)
    grid = (splits, phases, plan.groups)
    if interpret:
        launch = pl.pallas_call(
            lambda *refs: body([pl.program_id(axis) for axis in range(3)], *refs),
            out_shape=out_types, grid=grid, interpret=True,
        )  # fmt: skip
    else:
        launch = plgpu.kernel(
            lambda *refs: body(_unravel(lax.axis_index("block"), grid), *refs),
            out_type=out_types,
            grid=(splits * phases * plan.groups,),
            grid_names=("block",),
            kernel_name=program.name,
            compiler_params=plgpu.CompilerParams(
                approx_math=True, unsafe_no_auto_barriers=not tuning.staged, lowering_semantics=plgpu.LoweringSemantics.Lane
            ),
        )
    results = launch(*(widen(plan.fold(arg)) for arg in args))
    return [
        sum_to(plan.unfold(r[..., : program.width] if r.ndim == 3 else r, s), shape).astype(dtype)
        for r, s, shape, dtype in zip(results, shared, call.shapes, call.dtypes, strict=True)
    ]


def _unravel(index, grid):
    splits, phases, _ = grid
    rest = lax.div(index, np.int32(phases))
    return lax.rem(rest, np.int32(splits)), lax.rem(index, np.int32(phases)), lax.div(rest, np.int32(splits))


class _Registers(NamedTuple):
    """How a block of rows lies in registers. The interpreter has none, and ignores layouts."""

    tuning: Tuning
    width: int
    interpret: bool

    def layout(self, ndim: int) -> Any:
        lanes, vector = self.tuning.lanes, self.tuning.vector
        tiles = (_THREADS // lanes, lanes * vector), (32 // lanes, lanes * vector), (vector,)
        tiled = mgpu.TiledLayout(
            plgpu.Tiling(tiles), (-5,), (-3, -2), -1, _check_canonical=False
        ).canonicalize()
        layout = plgpu.Layout.TILED(tiled.tiling, tiled.warp_dims, tiled.lane_dims, tiled.vector_dim)
        return layout if ndim == 2 else layout.reduce(1)

    def place(self, value: Array) -> Array:
        return value if self.interpret else plgpu.layout_cast(value, self.layout(value.ndim))

    def load(self, ref: Any) -> Array:
        if self.interpret:
            return ref[...]
        return _load(ref, layout=self.layout(len(ref.shape)), optimized=False)

    def store(self, ref, value):
        if self.interpret or not self.tuning.staged or value.ndim == 1:
            ref[...] = value
            return
        def scoped(smem):
            smem[...] = value
            ref[...] = _load(smem, layout=plgpu.Layout.WG_STRIDED(value.shape, vec_size=1), optimized=False)
        pl.run_scoped(scoped, plgpu.SMEM(value.shape, value.dtype))

    def spread(self, scalars: Array) -> Array:
        return self.place(lax.broadcast_in_dim(scalars, (self.tuning.block, self.width), (0,)))

import inspect
_load = (lambda ref, **kw: plgpu.load(ref, (), **kw)) if inspect.signature(plgpu.load).parameters.get("idx") and inspect.signature(plgpu.load).parameters["idx"].default is inspect.Parameter.empty else plgpu.load


def _kernel(
    program: Program,
    plan: folding.Folding,
    registers: _Registers,
    splits: int,
    shared: Sequence[bool],
    index: Sequence[Array],
    *refs: Any,
) -> None:
    """Visits every `splits`th period of one group, and in each the block at one phase."""
    split, phase, group = index
    block, prefetch = registers.tuning.block, registers.tuning.prefetch
    periods, inputs = -(-plan.rows // plan.period), len(program.inputs)
    streamed = [i for i in range(inputs) if not shared[i]]
    summed = [i for i in range(inputs, len(refs)) if shared[i]]

    def window(i: int, first_row: Array | int) -> Any:
        return refs[i].at[group, pl.ds(first_row + phase * block, block)]

    def first_row(visit: Array | int) -> Array:
        # The last period overlaps the one before it, so no row needs padding.
        return jnp.minimum((split + visit * splits) * plan.period, plan.rows - plan.period)

    def fetch(visit: Array | int) -> dict[int, Array]:
        return {i: registers.load(window(i, first_row(visit))) for i in streamed}

    fixed = {i: registers.load(window(i, 0)) for i in range(inputs) if shared[i]}

    def step(visit: Array, carry: tuple) -> tuple:
        queue, totals = carry
        loaded, *queue = *queue, fetch(visit + prefetch)
        args = [(fixed | loaded)[i].astype(program.dtype) for i in range(inputs)]
        results = tape.replay(program, args, spread=registers.spread, sqrt=_sqrt)
        for i, result in enumerate(results, inputs):
            if not shared[i]:
                registers.store(window(i, first_row(visit)), result.astype(refs[i].dtype))
                continue
            if plan.rows % plan.period:
                seen = (split + visit * splits) * plan.period - first_row(visit) - phase * block
                row = registers.place(lax.broadcasted_iota(np.int32, result.shape, 0))
                result = jnp.where(row >= seen, result, 0)
            totals = totals | {i: totals[i] + result}
        return queue, totals

    zeros = {i: registers.place(jnp.zeros(window(i, 0).shape, program.dtype)) for i in summed}
    visits = lax.div(periods - split + splits - 1, np.int32(splits))
    _, totals = lax.fori_loop(np.int32(0), visits, step, ([*map(fetch, range(prefetch))], zeros))
    for i, total in totals.items():
        window(i, split * plan.period)[...] = total


def _sqrt(x: Array) -> Array:
    return x * lax.rsqrt(jnp.maximum(x, jnp.finfo(x.dtype).tiny))
