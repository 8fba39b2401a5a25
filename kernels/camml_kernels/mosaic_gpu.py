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
_PROGRAMS = 1056  # thread blocks to aim for: eight on each multiprocessor of an H100
_ROUGH = {"tanh", "sin", "cos"}  # their approximate instructions can be wrong from the fourth digit


class Tuning(NamedTuple):
    lanes: int  # threads that share a row
    vector: int  # neighbouring elements that a thread moves at once
    prefetch: int  # blocks loaded ahead of the one being computed

    @property
    def block(self) -> int:
        return _THREADS // self.lanes


def tune(width: int) -> Tuning:
    """Splits a row so that a thread's share stays in registers. Chosen by a sweep on an H100."""
    lanes = next(
        n for most, n in ((5, 1), (10, 2), (40, 4), (80, 16), (width, 32)) if width <= most
    )
    each = -(-width // lanes)
    vector = next(n for n in (4, 2, 1) if each % n == 0)
    return Tuning(lanes, vector, prefetch=2 if vector == 1 and lanes <= 2 else 1)


def run(call: Call, *args: Array, interpret: bool = False) -> list[Array]:
    program, tuning = call.program, tune(call.program.width)
    width = program.width + -program.width % (tuning.lanes * tuning.vector)
    plan = folding.plan(call.batch, [*(arg.shape for arg in args), *call.shapes], tuning.block)
    phases = plan.period // tuning.block
    splits = min(max(_PROGRAMS // (plan.groups * phases), 1), plan.periods)
    shared = [plan.shares(shape) for shape in call.shapes]
    sharing = [plan.shares(arg.shape) for arg in args] + shared
    body = functools.partial(
        _kernel, program, plan, _Registers(tuning, width, interpret), splits, sharing
    )
    out_types = [
        jax.ShapeDtypeStruct(
            (plan.groups, splits * plan.period if is_shared else plan.rows, *[width] * len(row)),
            dtype if leading == call.batch and not is_shared else program.dtype,
        )
        for row, leading, dtype, is_shared in zip(
            program.outputs, call.leading, call.dtypes, shared, strict=True
        )
    ]
    grid = (plan.groups * splits * phases,)
    if interpret:
        launch = pl.pallas_call(
            lambda *refs: body(pl.program_id(0), *refs), out_types, grid=grid, interpret=True
        )
    else:
        launch = plgpu.kernel(
            lambda *refs: body(lax.axis_index("block"), *refs),
            out_type=out_types,
            grid=grid,
            grid_names=("block",),
            kernel_name=program.name,
            compiler_params=plgpu.CompilerParams(
                approx_math=not any(
                    step.name in _ROUGH for step in tape.record(program).steps.values()
                ),
                unsafe_no_auto_barriers=True,  # no memory is both read and written
                lowering_semantics=plgpu.LoweringSemantics.Lane,
            ),
        )

    def resized(array: Array, to: int) -> Array:
        padding = [(0, 0, 0), (0, 0, 0), (0, to - array.shape[-1], 0)]
        return lax.pad(array, np.zeros((), array.dtype), padding) if array.ndim == 3 else array

    results = launch(*(resized(plan.fold(arg), width) for arg in args))
    return [
        sum_to(plan.unfold(resized(result, program.width), is_shared), shape).astype(dtype)
        for result, is_shared, shape, dtype in zip(
            results, shared, call.shapes, call.dtypes, strict=True
        )
    ]


class _Registers(NamedTuple):
    """How a block of rows lies in registers. The interpreter has none, and ignores layouts."""

    tuning: Tuning
    width: int
    interpret: bool

    def layout(self, ndim: int) -> Any:
        """Warps take rows, lanes take rows and then columns. A row's scalars are replicated."""
        lanes, vector = self.tuning.lanes, self.tuning.vector
        tiles = (_THREADS // lanes, lanes * vector), (32 // lanes, lanes * vector), (vector,)
        tiled = mgpu.TiledLayout(
            plgpu.Tiling(tiles), (-5,), (-3, -2), -1, _check_canonical=False
        ).canonicalize()
        layout = plgpu.Layout.TILED(
            tiled.tiling, tiled.warp_dims, tiled.lane_dims, tiled.vector_dim
        )
        return layout if ndim == 2 else layout.reduce(1)

    def place(self, value: Array) -> Array:
        return value if self.interpret else plgpu.layout_cast(value, self.layout(value.ndim))

    def spread(self, scalars: Array) -> Array:
        return self.place(lax.broadcast_in_dim(scalars, (self.tuning.block, self.width), (0,)))

    def sum(self, terms: Array, columns: int) -> Array:
        """Leaves out the padding after `columns`, which a formula may have made anything of."""
        if columns < self.width:
            column = self.place(lax.broadcasted_iota(np.int32, terms.shape, 1))
            terms = jnp.where(column < columns, terms, 0)
        return terms.sum(-1, terms.dtype)

    def load(self, ref: Any) -> Array:
        if self.interpret:
            return ref[...]
        index: Any = [()] if jax.__version_info__ < (0, 11) else []
        return plgpu.load(ref, *index, layout=self.layout(len(ref.shape)), optimized=False)

    def store(self, ref: Any, value: Array) -> None:
        if self.interpret or jax.__version_info__ < (0, 12):
            ref[...] = value
        else:  # a plain store would refuse rows that do not fill whole 32-byte sectors
            plgpu.store(ref, value, optimized=False)  # type: ignore[attr-defined]


def _kernel(
    program: Program,
    plan: folding.Folding,
    registers: _Registers,
    splits: int,
    shared: Sequence[bool],
    index: Array,
    *refs: Any,
) -> None:
    """Visits every `splits`th period of one group, and in each the block at one phase."""
    block, prefetch, inputs = registers.tuning.block, registers.tuning.prefetch, len(program.inputs)
    rest, phase = _divmod(index, plan.period // block)
    group, split = _divmod(rest, splits)
    streamed = [i for i in range(inputs) if not shared[i]]
    summed = [i for i in range(inputs, len(refs)) if shared[i]]

    def window(i: int, first_row: Array | int) -> Any:
        return refs[i].at[group, pl.ds(first_row + phase * block, block)]

    def first_row(visit: Array | int) -> Array:
        # The last period overlaps the one before it, so no row needs padding.
        return jnp.minimum((split + visit * splits) * plan.period, plan.rows - plan.period)

    def fetch(visit: Array | int) -> dict[int, Array]:
        return {i: registers.load(window(i, first_row(visit))) for i in streamed}

    total_of = functools.partial(registers.sum, columns=program.width)
    fixed = {i: registers.load(window(i, 0)) for i in range(inputs) if shared[i]}

    def step(visit: Array, carry: tuple) -> tuple:
        queue, totals = carry
        queue = [*queue, fetch(visit + prefetch)]
        loaded = queue.pop(0)
        args = [(fixed | loaded)[i].astype(program.dtype) for i in range(inputs)]
        results = tape.replay(
            program, args, spread=registers.spread, reduce_sum=total_of, sqrt=_sqrt
        )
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
    visits, _ = _divmod(plan.periods - split + splits - 1, splits)
    _, totals = lax.fori_loop(np.int32(0), visits, step, ([*map(fetch, range(prefetch))], zeros))
    for i, total in totals.items():
        registers.store(window(i, split * plan.period), total)


def _divmod(x: Array, y: int) -> tuple[Array, Array]:
    return lax.div(x, np.int32(y)), lax.rem(x, np.int32(y))


def _sqrt(x: Array) -> Array:
    """Mosaic GPU has no square root before JAX 0.11."""
    return jnp.where((jnp.abs(x) < jnp.finfo(x.dtype).tiny) | (x == np.inf), x, x * lax.rsqrt(x))
