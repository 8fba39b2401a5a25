"""Runs a call as XLA operations arranged for the CPU compiler.

That compiler gives each fused loop one result. Left alone it repeats a row's whole scalar
program for every inner product, coefficient and coordinate. A reduction is the one operation
with several results, so the tape is cut into stages that each end in one.
"""

import dataclasses
import functools
import math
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
_NARROW, _WIDE = 8, 128
_LONG = 20
_MIXING = {"add", "sub"}
_STORED = {"reduce_sum", "div", "sqrt", "rsqrt", "exp", "log"}  # XLA never recomputes these


def run(call: Call, *args: Array) -> list[Array]:
    rows = min(_CHUNK_ROWS, max(_CHUNK_ELEMENTS // max(call.program.width, 1), 1))
    if call.rows < _FEWEST_CHUNKS * rows or not _has_temporaries(call):
        return call.finish(_in_stages(call.program, args))
    axis = int(np.argmax(call.batch))
    return _in_chunks(call, args, axis, max(call.batch[axis] * rows // call.rows, 1))


def _has_temporaries(call: Call) -> bool:
    """Whether temporaries would outweigh the extra pass that chunked results cost."""
    stored = sum(step.name in _STORED for step in tape.record(call.program).steps.values())
    return stored > max(sum(map(math.prod, call.shapes)) / call.rows, call.program.width / 2)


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

    large = max(arg.size for arg in args) > _CHUNK_ELEMENTS
    scalars = {i: arg.astype(program.dtype) for i, arg in enumerate(args) if i not in code.vectors}
    inputs = {i: arg for i, arg in enumerate(args) if i in code.vectors}

    def vectors(wanted: Sequence[int]) -> list[Array]:
        """Computes vectors afresh from the inputs, which is cheaper than storing them."""
        needed = tape.ancestors(code, wanted, within=code.vectors)
        # The barrier stops XLA from noticing that another pass computes the same vectors.
        mixes = any(
            p in code.vectors and code.steps[p].name in _MIXING
            for p in needed - {*inputs} - {*scalars}
        )
        fresh = lax.optimization_barrier(inputs) if large and mixes else inputs
        values = scalars | {i: arg.astype(program.dtype) for i, arg in fresh.items()}
        for position in sorted(needed - values.keys()):
            values[position] = tape.apply(code.steps[position], values)
        return [values[position] for position in wanted]

    for now in range(max(stage.values()) + 1):
        due = [p for p in code.steps if stage[p] == now and p not in code.vectors]
        if now % 2 == 0:
            terms = vectors([code.steps[position].sources[0] for position in due])
            scalars |= _by_shape(_sum_together, dict(zip(due, terms, strict=True)))
            continue
        for position in due:
            scalars[position] = tape.apply(code.steps[position], scalars)
        later = [p for p in due if last_use[p] > now and scalars[p].dtype == program.dtype]
        scalars |= _by_shape(_compute_together, {p: scalars[p] for p in later})

    def result(position: int) -> Array:
        if position not in code.vectors:
            return scalars[position]
        # XLA would repeat a long combination inside each of its consumers.
        long = len(tape.ancestors(code, [position], within=code.vectors)) > _LONG
        return lax.optimization_barrier(*vectors([position])) if long else vectors([position])[0]

    return [result(position) for position in code.outputs]


def _by_shape(function: Callable, arrays: dict[int, Array]) -> dict[int, Array]:
    results: dict[int, Array] = {}
    for shape in dict.fromkeys(array.shape for array in arrays.values()):
        group = {position: array for position, array in arrays.items() if array.shape == shape}
        results.update(zip(group, function(list(group.values())), strict=True))
    return results


def _reduce(arrays: list[Array], combine: Callable, identity: float, axis: int) -> list[Array]:
    starts = [np.array(identity, array.dtype) for array in arrays]
    return lax.reduce(arrays, starts, lambda a, b: list(map(combine, a, b)), [axis])


def _sum_together(terms: list[Array]) -> list[Array]:
    if len(terms) == 1 and 0 < terms[0].shape[-1] <= _NARROW:
        # A lone reduction goes to a library routine that is slow on short rows.
        return lax.optimization_barrier([functools.reduce(jnp.add, jnp.unstack(terms[0], axis=-1))])
    if len(terms) <= 2 and terms[0].shape[-1] >= _WIDE:
        return [term.sum(-1) for term in terms]  # on long rows that routine uses every core
    return _reduce(terms, lax.add, 0, terms[0].ndim - 1)


def _compute_together(values: list[Array]) -> list[Array]:
    """Returns the values, each as the greater of two copies, so that one loop yields them all."""
    if len(values) == 1:
        return lax.optimization_barrier(values)
    return _reduce([jnp.broadcast_to(x, (2, *x.shape)) for x in values], lax.max, -np.inf, 0)
