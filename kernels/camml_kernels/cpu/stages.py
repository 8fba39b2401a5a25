"""Runs a program on rows as XLA operations that are arranged for the CPU compiler.

That compiler gives each fused loop one result. Left alone it repeats a row's whole scalar
program for every inner product, coefficient and coordinate. A reduction is the one operation
with several results, so the tape is cut into stages that each end in one.
"""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from camml_kernels import tape
from camml_kernels.call import Call
from camml_kernels.cpu import like_terms
from camml_kernels.program import Program

LANES = 8  # of a vector register
CACHED_ELEMENTS = 2**19
_WIDE = 128  # elements in a row
_STORED = {"reduce_sum", "div", "sqrt", "rsqrt", "exp", "log"}  # XLA never recomputes these


def temporaries(program: Program) -> int:
    """Counts the scalars that are stored for a row, which also measures its scalar work."""
    return sum(step.name in _STORED for step in like_terms.collected(program).steps.values())


def run(call: Call, args: Sequence[Array]) -> list[Array]:
    """Alternates passes over the vectors (even stages) with passes over the scalars (odd)."""
    program, code = call.program, like_terms.collected(call.program)
    sums = {position for position, step in code.steps.items() if step.name == "reduce_sum"}
    stage = dict.fromkeys(range(len(args)), 0)
    last_use = dict.fromkeys(code.outputs, np.inf)
    for position, step in code.steps.items():
        earliest = max(stage[source] + (source in sums) for source in step.sources)
        scalar = position not in code.vectors and position not in sums
        stage[position] = earliest + (earliest % 2 != scalar)
        for source in step.sources:
            last_use[source] = max(last_use.get(source, 0), stage[position])

    large = max(arg.size for arg in args) > CACHED_ELEMENTS
    scalars = {i: arg.astype(program.dtype) for i, arg in enumerate(args) if i not in code.vectors}
    inputs = {i: arg for i, arg in enumerate(args) if i in code.vectors}

    def vectors(wanted: Sequence[int]) -> list[Array]:
        """Computes vectors afresh from the inputs, which is cheaper than storing them."""
        needed = tape.ancestors(code, wanted, within=code.vectors)
        # The barrier stops XLA from noticing that another pass computes the same vectors.
        mixes = any(code.steps[p].name == "add" for p in needed & code.vectors - {*inputs})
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

    def result(position: int, leading: tuple[int, ...]) -> Array:
        if position not in code.vectors:
            return scalars[position]
        (vector,), info = vectors([position]), jnp.finfo(program.dtype)
        # This changes no value. It keeps the arithmetic out of the library routine that sums over
        # rows, which would broadcast each coefficient in memory.
        summed = leading != call.batch
        return lax.reduce_precision(vector, info.nexp, info.nmant) if summed else vector

    return list(map(result, code.outputs, call.leading))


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
    if 1 < len(terms) <= 4 and width in range(4 * LANES, _WIDE, LANES):
        # The compiler would unroll so short a loop before it tried to vectorise it.
        lanes = [term.reshape(*rows, width // LANES, LANES) for term in terms]
        terms = _reduce(lanes, lax.add, 0, len(rows))
    return _reduce(terms, lax.add, 0, len(rows))


def _compute_together(values: list[Array]) -> list[Array]:
    """Returns the values, each as the greater of two copies, so that one loop yields them all."""
    if len(values) == 1:
        return values
    return _reduce([jnp.broadcast_to(x, (2, *x.shape)) for x in values], lax.max, -np.inf, 0)
