"""Runs a call as XLA operations arranged for the CPU compiler.

That compiler gives each fused loop one result. Left alone it repeats a row's whole scalar
program for every inner product, coefficient and coordinate. A reduction is the one operation
with several results, so the tape is cut into stages that each end in one.
"""

import collections
import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from camml_kernels import tape
from camml_kernels.call import Call
from camml_kernels.program import Program, Shape

# Fresh pages cost more than the arithmetic, so large calls reuse one chunk's temporaries.
_CHUNK_ROWS = 2**15
_CHUNK_ELEMENTS = 2**19
_FEWEST_CHUNKS = 8
_STORED = {"reduce_sum", "div", "sqrt", "rsqrt", "exp", "log"}  # XLA never recomputes these


def run(call: Call, *args: Array) -> list[Array]:
    rows = min(_CHUNK_ROWS, max(_CHUNK_ELEMENTS // max(call.program.width, 1), 1))
    if call.rows < _FEWEST_CHUNKS * rows or not _has_temporaries(call):
        return call.finish(_in_stages(call.program, args))
    axis = int(np.argmax(call.batch))
    return _in_chunks(call, args, axis, max(call.batch[axis] * rows // call.rows, 1))


def _has_temporaries(call: Call) -> bool:
    """Whether temporaries would outweigh the extra pass that chunked results cost."""
    code = tape.record(call.program)
    uses = collections.Counter(s for step in code.steps.values() for s in set(step.sources))
    kept = [
        call.program.width if position in code.vectors else 1
        for position, step in code.steps.items()
        if uses[position] > 1
        and (len(step.sources) > 1 if position in code.vectors else step.name in _STORED)
    ]
    results = sum(np.prod(shape) for shape in call.shapes) / call.rows
    return sum(kept) > results / 2


def _in_chunks(call: Call, args: Sequence[Array], axis: int, size: int) -> list[Array]:
    def cut(shape: Shape) -> Shape:
        return (*shape[:axis], min(shape[axis], size), *shape[axis + 1 :])

    chunk = dataclasses.replace(call, batch=cut(call.batch), leading=tuple(map(cut, call.leading)))
    summed = [shape[axis] == 1 for shape in call.shapes]
    exact = tuple(
        call.program.dtype if is_sum else dtype
        for is_sum, dtype in zip(summed, call.dtypes, strict=True)
    )
    chunk = dataclasses.replace(chunk, dtypes=exact)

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
                _in_stages(call.program, parts), call.program.outputs, summed, strict=True
            )
        ]
        return [
            total + part if is_sum else lax.dynamic_update_slice_in_dim(total, part, start, axis)
            for total, part, is_sum in zip(totals, chunk.finish(rows), summed, strict=True)
        ]

    zeros = [jnp.zeros(shape, dtype) for shape, dtype in zip(call.shapes, exact, strict=True)]
    totals = lax.fori_loop(0, -(-call.batch[axis] // size), step, zeros)
    return [total.astype(dtype) for total, dtype in zip(totals, call.dtypes, strict=True)]


def _in_stages(program: Program, args: Sequence[Array]) -> list[Array]:
    """Alternates passes over the vectors (even stages) with passes over the scalars (odd)."""
    code = tape.record(program)
    sums = {position for position, step in code.steps.items() if step.name == "reduce_sum"}
    stage = dict.fromkeys(range(len(args)), 0)
    last_use = dict.fromkeys(code.outputs, np.inf)
    for position, step in code.steps.items():
        earliest = max(stage[source] + (source in sums) for source in step.sources)
        scalar = position not in code.vectors and position not in sums
        stage[position] = earliest + (earliest % 2 != scalar)
        for source in step.sources:
            last_use[source] = max(last_use.get(source, 0), stage[position])

    values = {position: arg.astype(program.dtype) for position, arg in enumerate(args)}
    for now in range(max(stage.values()) + 1):
        steps = {position: step for position, step in code.steps.items() if stage[position] == now}
        terms = {}
        for position, step in steps.items():
            if position in sums:
                terms[position] = values[step.sources[0]]
            else:
                values[position] = tape.apply(step, values)
        values |= _reduce_together(terms, lax.add, 0, -1)
        if now % 2:
            # The greater of two copies: the value itself, from a loop shared with the others.
            doubled = {
                position: jnp.broadcast_to(values[position], (2, *values[position].shape))
                for position in steps
                if last_use[position] > now and values[position].dtype == program.dtype
            }
            values |= _reduce_together(doubled, lax.max, -np.inf, 0)
    return [values[position] for position in code.outputs]


def _reduce_together(
    arrays: dict[int, Array], combine: Callable, identity: float, axis: int
) -> dict[int, Array]:
    by_shape: dict[Shape, dict[int, Array]] = collections.defaultdict(dict)
    for position, array in arrays.items():
        by_shape[array.shape][position] = array
    results: dict[int, Array] = {}
    for shape, group in by_shape.items():
        starts = [np.array(identity, array.dtype) for array in group.values()]
        reduced = lax.reduce(
            list(group.values()), starts, lambda a, b: list(map(combine, a, b)), [axis % len(shape)]
        )
        results |= dict(zip(group, reduced, strict=True))
    return results
