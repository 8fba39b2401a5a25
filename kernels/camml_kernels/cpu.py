"""Runs a call on a CPU: lines its rows up with the vector lanes, and takes them in chunks."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from camml_kernels import folding, like_terms, stages
from camml_kernels.call import Call, sum_to
from camml_kernels.program import Shape
from camml_kernels.stages import LANES

# Fresh pages cost more than the arithmetic, so large calls reuse one chunk's temporaries.
_CHUNK_ROWS = 2**15
_CHUNK_ELEMENTS = 2**19
_FEWEST_CHUNKS = 8
_STORED = {"reduce_sum", "div", "sqrt", "rsqrt", "exp", "log"}  # XLA never recomputes these
_FEW_ROWS = 1024


def run(call: Call, *args: Array) -> list[Array]:
    if call.rows < _FEW_ROWS:
        return _run(call, args)
    return apart(functools.partial(_in_lanes, call), *args)


def apart(function: Callable, *args: Array) -> Any:
    """Calls a function whose loops XLA must not fuse with the caller's.

    Fusion would repeat a shared operand's arithmetic for every row, and a result's for every
    consumer. An optimisation barrier is no help: the CPU compiler drops those before it fuses.
    """
    with set_xla_metadata(inlineable="false"):
        return jax.jit(function)(*args)


def _in_lanes(call: Call, *args: Array) -> list[Array]:
    """Loops vectorise along their last axis, so the factors are repeated there to fill lanes."""
    shapes = [arg.shape for arg in args] + call.shapes
    plan = folding.plan(call.batch, shapes, block=1)
    whole = all(plan.shares(s) or s[: len(call.batch)] == call.batch for s in shapes)
    if not whole or _stored(call) < call.program.width / 4:
        return _run(call, args)
    periods = (plan.factors * n for n in range(1, LANES + 1) if plan.periods % n == 0)
    plan = plan._replace(period=min(periods, key=lambda n: sum(divmod(n, LANES)) / n))
    if plan.period == call.batch[-1]:
        return _run(call, args)

    batch, shared = (plan.groups, plan.periods, plan.period), list(map(plan.shares, call.shapes))
    leading = tuple((plan.groups, 1, plan.period) if once else batch for once in shared)
    folded = Call(call.program, batch, leading, _exact_sums(call, shared))
    args = tuple(
        a.reshape(plan.groups, -1, plan.period, *a.shape[2:]) for a in map(plan.fold, args)
    )
    results = (lax.collapse(result, 1, 3) for result in _run(folded, args))
    return [
        sum_to(plan.unfold(result, once), shape).astype(dtype)
        for result, once, shape, dtype in zip(
            results, shared, call.shapes, call.dtypes, strict=True
        )
    ]


def _exact_sums(call: Call, summed: Sequence[bool]) -> tuple[np.dtype, ...]:
    """The dtypes of results, when some are partial sums that must not be rounded yet."""
    pairs = zip(summed, call.dtypes, strict=True)
    return tuple(call.program.dtype if is_sum else dtype for is_sum, dtype in pairs)


def _run(call: Call, args: Sequence[Array]) -> list[Array]:
    rows = min(_CHUNK_ROWS, max(_CHUNK_ELEMENTS // max(call.program.width, 1), 1))
    if call.rows < _FEWEST_CHUNKS * rows or not _has_temporaries(call):
        return _finish(call, stages.run(call.program, args))
    axis = int(np.argmax(call.batch))
    return _in_chunks(call, args, axis, max(call.batch[axis] * rows // call.rows, 1))


def _finish(call: Call, results: Sequence[Array]) -> list[Array]:
    # This changes no value. It keeps a vector's arithmetic out of the library routine that sums
    # it over the rows, which would broadcast each coefficient in memory.
    info = jnp.finfo(call.program.dtype)
    return call.finish(
        [
            lax.reduce_precision(result, info.nexp, info.nmant)
            if row and lead != call.batch
            else result
            for result, lead, row in zip(results, call.leading, call.program.outputs, strict=True)
        ]
    )


def _stored(call: Call) -> int:
    """Counts the temporaries of a row, which is also a measure of its scalar work."""
    return sum(step.name in _STORED for step in like_terms.collected(call.program).steps.values())


def _has_temporaries(call: Call) -> bool:
    """Whether temporaries would outweigh the extra pass that chunked results cost."""
    return _stored(call) > max(sum(map(math.prod, call.shapes)) / call.rows, call.program.width / 2)


def _in_chunks(call: Call, args: Sequence[Array], axis: int, size: int) -> list[Array]:
    def cut(shape: Shape) -> Shape:
        return (*shape[:axis], min(shape[axis], size), *shape[axis + 1 :])

    summed = [shape[axis] == 1 for shape in call.shapes]
    exact = _exact_sums(call, summed)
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
                stages.run(call.program, parts), call.program.outputs, summed, strict=True
            )
        ]
        return [
            total + part if is_sum else lax.dynamic_update_slice_in_dim(total, part, start, axis)
            for total, part, is_sum in zip(totals, _finish(chunk, rows), summed, strict=True)
        ]

    zeros = [jnp.zeros(shape, dtype) for shape, dtype in zip(call.shapes, exact, strict=True)]
    totals = lax.fori_loop(0, -(-call.batch[axis] // size), step, zeros)
    return [total.astype(dtype) for total, dtype in zip(totals, call.dtypes, strict=True)]
