"""Runs a program on rows as XLA operations that are arranged for the CPU compiler.

That compiler gives each fused loop one result. Left alone it repeats a row's whole scalar
program for every inner product, coefficient and coordinate. A reduction is the one operation
with several results, so the tape is cut into stages that each end in one.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from camml_kernels import tape
from camml_kernels.call import Call
from camml_kernels.cpu import like_terms
from camml_kernels.program import Program

T = TypeVar("T")

LANES = 8  # of a vector register
_ACCUMULATORS = 8  # sums that one loop keeps in lanes; with more, it is no faster than a plain loop
_WIDE = 128  # elements in a row
_STORED = {"reduce_sum", "div", "sqrt", "rsqrt", "exp", "log"}  # XLA never recomputes these


def temporaries(program: Program) -> int:
    """Counts the scalars that are stored for a row, which also measures its scalar work."""
    return sum(step.name in _STORED for step in like_terms.collected(program).steps.values())


def apart(function: Callable[[], T]) -> T:
    """Runs a function as a call that XLA fuses with nothing outside it.

    An optimisation barrier is no help: the compiler drops those before it fuses.
    """
    return set_xla_metadata(jax.jit(function)(), inlineable="false")


def run(call: Call, args: Sequence[Array]) -> list[Array]:
    """Alternates passes over the vectors (even stages) with passes over the scalars (odd)."""
    dtype, code = call.program.dtype, like_terms.collected(call.program)
    stage, last_use = _schedule(code, len(args))
    stored = dict(enumerate(args))

    def compute(wanted: Sequence[int]) -> dict[int, Array]:
        """Vectors come afresh from the inputs each time, which is cheaper than storing them."""
        needed = tape.ancestors(code, wanted, within=code.steps.keys() - stored.keys())
        values = {p: stored[p] for p in needed & stored.keys()}
        values |= {p: value.astype(dtype) for p, value in values.items() if p < len(args)}
        for position in sorted(needed - stored.keys()):
            values[position] = tape.apply(code.steps[position], values)
        return {position: values[position] for position in wanted}

    def sums(due: Sequence[int]) -> dict[int, Array]:
        terms = compute([code.steps[p].sources[0] for p in due])
        return _by_shape(_sum_together, {p: terms[code.steps[p].sources[0]] for p in due})

    def scalars(due: Sequence[int]) -> dict[int, Array]:
        values = compute(due)
        numbers = {p: value for p, value in values.items() if value.dtype == dtype}
        return values | _by_shape(_compute_together, numbers)

    for now in range(max(stage.values()) + 1):
        due = [p for p in code.steps if stage[p] == now < last_use[p] and p not in code.vectors]
        if due:
            # Fused, a sum's strided reads would stop the scalar loop from vectorising.
            stored |= apart(functools.partial(scalars if now % 2 else sums, due))

    def result(position: int, leading: tuple[int, ...]) -> Array:
        value, info = compute([position])[position], jnp.finfo(dtype)
        # This changes no value. It keeps the arithmetic out of the library routine that sums over
        # rows, which would broadcast each coefficient in memory.
        summed = position in code.vectors and leading != call.batch
        return lax.reduce_precision(value, info.nexp, info.nmant) if summed else value

    return list(map(result, code.outputs, call.leading))


def _schedule(code: tape.Tape, inputs: int) -> tuple[dict[int, int], dict[int, float]]:
    """Returns the earliest stage that can compute each position, and the last that reads it."""
    sums = {position for position, step in code.steps.items() if step.name == "reduce_sum"}
    stage = dict.fromkeys(range(inputs), 0)
    for position, step in code.steps.items():
        earliest = max(stage[source] + (source in sums) for source in step.sources)
        scalar = position not in code.vectors and position not in sums
        stage[position] = earliest + (earliest % 2 != scalar)
    last_use = dict.fromkeys(code.outputs, np.inf)
    for position, step in code.steps.items():
        for source in step.sources:
            last_use[source] = max(last_use.get(source, 0), stage[position])
    return stage, last_use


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
    *rows, width = terms[0].shape
    if len(terms) == 1 and 0 < width <= LANES:
        # A lone reduction goes to a library routine that is slow on short rows.
        return [functools.reduce(jnp.add, jnp.unstack(terms[0], axis=-1))]
    if len(terms) <= 2 and width >= _WIDE:
        return [term.sum(-1) for term in terms]  # on long rows that routine uses every core
    # On long rows a plain loop catches up once it has several sums to work on.
    if len(terms) > 1 and width >= 3 * LANES and (width <= _WIDE or len(terms) <= 4):
        passes = math.ceil(len(terms) / _ACCUMULATORS)
        size = math.ceil(len(terms) / passes)
        return [s for i in range(0, len(terms), size) for s in _sum_in_lanes(terms[i : i + size])]
    return _reduce(terms, lax.add, 0, len(rows))


def _sum_in_lanes(terms: list[Array]) -> list[Array]:
    """Adds whole vectors first, which the compiler does not always do for a plain loop."""
    *rows, width = terms[0].shape
    total = functools.partial(_reduce, combine=lax.add, identity=0, axis=len(rows))
    vectors, rest = divmod(width, LANES)
    sums = total(total([t[..., : width - rest].reshape(*rows, vectors, LANES) for t in terms]))
    return list(map(lax.add, sums, total([t[..., -rest:] for t in terms]))) if rest else sums


def _compute_together(values: list[Array]) -> list[Array]:
    """Returns the values, each as the greater of two copies, so that one loop yields them all."""
    if len(values) == 1:
        return values
    return _reduce([jnp.broadcast_to(x, (2, *x.shape)) for x in values], lax.max, -np.inf, 0)
