"""Runs a call as one Pallas kernel for TPU, with rows along the lanes."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from camml_kernels import tape
from camml_kernels.call import Call
from camml_kernels.program import Program

_BLOCKS = 512, 256, 128  # rows in a block, of which the lanes need at least 128
_SCOPED_BYTES = 16 * 2**20  # of vector memory, which every TPU grants a kernel unasked


def _bytes_per_row(program: Program) -> int:
    """Bounds the vector memory: two buffers for each operand, and the live temporaries."""
    code = tape.record(program)

    def elements(positions: Iterable[int]) -> int:
        return sum(-(-program.width // 8) * 8 if p in code.vectors else 8 for p in positions)

    live, peak = set(code.outputs), 0
    for position, step in reversed(code.steps.items()):
        live.update(step.sources)
        peak = max(peak, elements(live))
        live.remove(position)
    operands = elements([*range(len(program.inputs)), *code.outputs])
    return (2 * operands + peak) * program.dtype.itemsize


def _fit(program: Program, interpret: bool) -> tuple[int, int | None]:
    """Returns the rows in a block, and the memory to ask for if the default is too little."""
    each = _bytes_per_row(program)
    block = next((rows for rows in _BLOCKS if rows * each <= _SCOPED_BYTES), _BLOCKS[-1])
    if block * each <= _SCOPED_BYTES or interpret:
        return block, None
    limit = pltpu.get_tpu_info().vmem_capacity_bytes * 7 // 8  # the compiler needs some too
    if block * each > limit:
        raise ValueError(
            f'implementation="pallas" cannot run {program.name}: rows of {program.width} elements '
            f"need {block * each >> 20} MiB of vector memory, and this TPU offers {limit >> 20}. "
            'Use "auto" or "xla".'
        )
    return block, limit


def run(call: Call, *args: Array, interpret: bool = False) -> list[Array]:
    program = call.program
    block, memory = _fit(program, interpret)
    blocks = -(-call.rows // block)

    def to_columns(array: Array) -> Array:
        array = jnp.broadcast_to(array, call.batch + array.shape[len(call.batch) :])
        columns = array.astype(program.dtype).reshape(call.rows, -1).T
        return jnp.pad(columns, [(0, 0), (0, blocks * block - call.rows)])

    def kernel(*refs: Any) -> None:
        results = tape.replay(
            program,
            [ref[...] for ref in refs[: len(args)]],
            spread=lambda scalars: scalars,
            reduce_sum=lambda terms: terms.sum(0, terms.dtype, keepdims=True),
        )
        for ref, result in zip(refs[len(args) :], results, strict=True):
            ref[...] = jnp.broadcast_to(result, ref.shape)

    def specs(rows: tuple) -> list[pl.BlockSpec]:
        return [pl.BlockSpec((sum(row) or 1, block), lambda i: (0, i)) for row in rows]

    results = pl.pallas_call(
        kernel,
        out_shape=[
            jax.ShapeDtypeStruct((sum(row) or 1, blocks * block), program.dtype)
            for row in program.outputs
        ],
        grid=(blocks,),
        in_specs=specs(program.inputs),
        out_specs=specs(program.outputs),
        compiler_params=pltpu.CompilerParams(vmem_limit_bytes=memory),
        interpret=interpret,
    )(*map(to_columns, args))
    return call.finish(
        [
            result[:, : call.rows].T.reshape(call.batch + row)
            for result, row in zip(results, program.outputs, strict=True)
        ]
    )
