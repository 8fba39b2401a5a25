"""Collects the like terms on a tape, so that a derivative makes few passes over its vectors.

Autodiff scales and adds whole vectors hundreds of times. Here each vector is a combination of a
few others, so that work falls on the coefficients, and inner products come from the inputs.
"""

import functools
import operator
from collections.abc import Iterable

from jax import lax

from camml_kernels import tape
from camml_kernels.program import Program
from camml_kernels.tape import Operand, Step, Tape

Terms = dict[Operand, Operand]  # the coefficient of each vector, both on the new tape

_SIGNS = {"add": (1, 1), "add_any": (1, 1), "sub": (1, -1), "neg": (-1,)}


class _Collector:
    """Rewrites a tape. A `position` is on the old one, and an `Operand` result on the new."""

    def __init__(self, program: Program) -> None:
        self.old, self.new = tape.record(program), tape.Recorder(program)
        self.one = program.dtype.type(1)
        self.terms = functools.cache(self._terms)
        self._translated: dict[int, Operand] = {i: i for i in range(len(program.inputs))}

    def translate(self, operand: Operand) -> Operand:
        if not isinstance(operand, int):
            return operand
        if operand not in self._translated:
            step = self.old.steps[operand]
            if step.name == "reduce_sum":
                self._translated[operand] = (
                    self._total(step.sources[0])
                    if step.native
                    else self.new.sum(self.translate(step.sources[0]), native=False)
                )
            elif operand in self.old.vectors:
                self._translated[operand] = self._combine(self.terms(operand).items())
            else:
                self._translated[operand] = self._unchanged(operand)
        return self._translated[operand]

    def _unchanged(self, position: int) -> int:
        step = self.old.steps[position]
        step = step._replace(operands=tuple(map(self.translate, step.operands)))
        return self.new.emit(step, vector=position in self.old.vectors)

    def _linear_parts(self, position: int) -> list[tuple[int, Operand]]:
        """The old vectors that a linear step adds up, with their new factors."""
        step = self.old.steps.get(position)
        if step is None or not step.native:
            return []
        if step.name in _SIGNS and len(step.sources) == len(step.operands):
            return [(v, self.one * s) for v, s in zip(step.sources, _SIGNS[step.name], strict=True)]
        if step.name == "mul":
            if len(step.sources) == 1:
                return [(step.sources[0], c) for c in step.operands if not isinstance(c, int)]
            for vector, other in step.sources, step.sources[::-1]:
                if (factor := self.old.steps.get(other)) and factor.name == "spread":
                    return [(vector, self.translate(factor.operands[0]))]
        return []

    def _terms(self, position: int) -> Terms:
        if position not in self.old.steps:
            return {position: self.one}
        terms: Terms = {}
        for part, factor in self._linear_parts(position):
            for vector, coefficient in self.terms(part).items():
                term = self._apply("mul", factor, coefficient)
                terms[vector] = self._apply("add", terms[vector], term) if vector in terms else term
        # A difference such as x - y is exact where it is small, and its expansion would not be.
        if len(terms) > 1 and not any(isinstance(c, int) for c in terms.values()):
            return {self._combine(terms.items()): self.one}
        return terms or {self._unchanged(position): self.one}

    def _total(self, position: int) -> Operand:
        """The sum of a vector's elements."""
        parts = self._linear_parts(position)
        # A difference of inputs is exact where it is small, and that of their sums would not be.
        if len(parts) == 1 or (parts and not any(self._is_given(part) for part, _ in parts)):
            return self._combine((self._total(part), factor) for part, factor in parts)
        if (step := self.old.steps.get(position)) and step.name == "mul" and step.native:
            few, many = sorted(map(self.terms, step.sources), key=len)
            if len(few) == 1:  # expanding both sides would square any cancellation
                ((vector, factor),) = few.items()
                inner = ((self.new.sum(self._apply("mul", vector, v)), c) for v, c in many.items())
                return self._apply("mul", factor, self._combine(inner))
        return self.new.sum(self.translate(position))

    def _is_given(self, position: int) -> bool:
        return position not in self.old.steps or self.old.steps[position].name == "spread"

    def _combine(self, pairs: Iterable[tuple[Operand, Operand]]) -> Operand:
        """Sums the products of pairs on the new tape."""
        products = (self._apply("mul", *pair) for pair in pairs)
        return functools.reduce(functools.partial(self._apply, "add"), products)

    def _apply(self, name: str, *operands: Operand) -> Operand:
        """Adds or multiplies on the new tape, in a fixed order so that repeats are recognised."""
        a, b = sorted(operands, key=lambda operand: operand if isinstance(operand, int) else -1)
        if not isinstance(b, int):
            return getattr(operator, name)(a, b)
        if name == "mul" and not isinstance(a, int) and a == 1:
            return b
        if vector := any(isinstance(o, int) and o in self.new.vectors for o in (a, b)):
            a, b = self.new.spread(a), self.new.spread(b)
        return self.new.emit(Step(name, getattr(lax, name), (a, b)), vector)


@functools.lru_cache(maxsize=256)
def collected(program: Program) -> Tape:
    collector = _Collector(program)
    for position in collector.old.steps:  # in order, which keeps the recursion shallow
        collector.translate(position)
    return collector.new.finish([collector.translate(p) for p in collector.old.outputs])
