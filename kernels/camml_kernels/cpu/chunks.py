"""Takes a large call in chunks, because fresh pages for temporaries cost more than arithmetic."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from camml_kernels.call import Call
from camml_kernels.cpu import stages
from camml_kernels.program import Shape

_CACHED_ELEMENTS = 2**19
_CHUNK_ROWS = 2**15
_FEWEST_CHUNKS = 8


def run(call: Call, args: Sequence[Array]) -> list[Array]:
    rows = min(_CHUNK_ROWS, max(_CACHED_ELEMENTS // max(call.program.width, 1), 1))
    if call.rows < _FEWEST_CHUNKS * rows or not _has_temporaries(call):
        return call.finish(stages.run(call, args))
    axis = int(np.argmax(call.batch))
    return _in_chunks(call, args, axis, max(call.batch[axis] * rows // call.rows, 1))


def _has_temporaries(call: Call) -> bool:
    """Whether temporaries would outweigh the extra pass that chunked results cost."""
    results = sum(map(math.prod, call.shapes)) / call.rows
    return stages.temporaries(call.program) > max(results, call.program.width / 2)


def _in_chunks(call: Call, args: Sequence[Array], axis: int, size: int) -> list[Array]:
    def cut(shape: Shape) -> Shape:
        return (*shape[:axis], min(shape[axis], size), *shape[axis + 1 :])

    summed = [shape[axis] == 1 for shape in call.shapes]
    pairs = zip(summed, call.dtypes, strict=True)
    exact = tuple(call.program.dtype if is_sum else dtype for is_sum, dtype in pairs)
    chunk = Call(call.program, cut(call.batch), tuple(map(cut, call.leading)), exact)

    def step(index: Array, totals: list[Array]) -> list[Array]:
        # The last chunk overlaps the one before it, and sums skip the rows seen already.
        start = jnp.minimum(index * size, call.batch[axis] - size)
        parts = [
            a if a.shape[axis] == 1 else lax.dynamic_slice_in_dim(a, start, size, axis)
            for a in args
        ]
        rows = [
            jnp.where(
                start + lax.broadcasted_iota(start.dtype, chunk.batch + row, axis) >= index * size,
                result,
                0,
            )
            if is_sum
            else result
            for result, row, is_sum in zip(
                stages.run(chunk, parts), call.program.outputs, summed, strict=True
            )
        ]
        return [
            total + part if is_sum else lax.dynamic_update_slice_in_dim(total, part, start, axis)
            for total, part, is_sum in zip(totals, chunk.finish(rows), summed, strict=True)
        ]

    zeros = [jnp.zeros(shape, dtype) for shape, dtype in zip(call.shapes, exact, strict=True)]
    totals = lax.fori_loop(0, -(-call.batch[axis] // size), step, zeros)
    return [total.astype(dtype) for total, dtype in zip(totals, call.dtypes, strict=True)]
