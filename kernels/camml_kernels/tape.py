"""Flattens a row program to straight-line code, which back ends replay on many rows at once."""

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from camml_kernels import language
from camml_kernels.program import Program

Operand = int | np.generic  # a position on the tape, or a constant
Rule = Callable[..., Array]


class Step(NamedTuple):
    name: str
    run: Rule
    operands: tuple[Operand, ...]
    params: Mapping | None = None  # those bound in `run`, which tell equal steps from others
    native: bool = True  # whether it computes in the program's dtype alone

    @property
    def sources(self) -> list[int]:
        return [operand for operand in self.operands if isinstance(operand, int)]


class Tape(NamedTuple):
    """The inputs hold the first positions. Steps are elementwise, `spread` or `reduce_sum`.

    A `spread` is only ever an output, or an operand beside a true vector. So a back end may leave
    it one element wide, to broadcast.
    """

    steps: dict[int, Step]
    vectors: set[int]
    outputs: list[int]


_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
# Autodiff emits these, and Mosaic GPU does not lower them.
_REWRITES: dict[str, Rule] = {
    "add_any": lax.add,
    "integer_pow": lambda x, y: x**y if y >= 0 else (1 / x) ** -y,
}


def _jaxpr(program: Program) -> Any:
    rows = (jax.ShapeDtypeStruct(shape, program.dtype) for shape in program.inputs)
    return jax.make_jaxpr(program.function)(*rows)


class Recorder:
    """Writes a tape for a program's inputs, and merges repeated steps."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.steps: dict[int, Step] = {}
        self.vectors = {position for position, shape in enumerate(program.inputs) if shape}
        self._first = len(program.inputs)
        self._positions: dict[tuple, int] = {}

    def emit(self, step: Step, vector: bool) -> int:
        if vector and all(map(self._is_spread, step.sources)) and step.name != "spread":
            scalar = step._replace(operands=tuple(map(self._unspread, step.operands)))
            return self._spread(self.emit(scalar, vector=False))
        operands = (o if isinstance(o, int) else (o.dtype, o.tobytes()) for o in step.operands)
        key = step.name, *operands, repr(step.params or None)
        if key not in self._positions:
            position = self._positions[key] = self._first + len(self.steps)
            self.steps[position] = step
            if vector:
                self.vectors.add(position)
        return self._positions[key]

    def _is_spread(self, position: int) -> bool:
        return position in self.steps and self.steps[position].name == "spread"

    def _unspread(self, operand: Operand) -> Operand:
        return self.steps[operand].sources[0] if isinstance(operand, int) else operand

    def _spread(self, scalar: int) -> int:
        return self.emit(Step("spread", lambda x: x[..., None], (scalar,)), vector=True)

    def spread(self, operand: Operand) -> Operand:
        if not isinstance(operand, int) or operand in self.vectors:
            return operand
        return self._spread(operand)

    def sum(self, vector: Operand, native: bool = True) -> int:
        if isinstance(vector, int) and self._is_spread(vector):
            width = self.program.width
            step = Step("times_width", lambda x: x * width, (self._unspread(vector),))
        else:
            step = Step("reduce_sum", lambda x: x.sum(-1, x.dtype), (vector,), native=native)
        return self.emit(step, vector=False)

    def inline(self, closed: Any, args: Sequence[Operand]) -> list[Operand]:
        jaxpr = closed.jaxpr
        constants = [language.constant(self.program, value) for value in closed.consts]
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))

        def read(var: Any) -> Operand:
            aval = var.aval
            return np.dtype(aval.dtype).type(var.val) if isinstance(var, core.Literal) else env[var]

        for eqn in jaxpr.eqns:
            operands = [read(var) for var in eqn.invars]
            if eqn.primitive.name in _CALLS:
                results = self.inline(eqn.params[_CALLS[eqn.primitive.name]], operands)
            elif eqn.primitive.name == "map_rows":
                results = self.inline(_jaxpr(language.nested(self.program, eqn)), operands)
            else:
                results = [self.operation(eqn, operands)]
            env.update(zip(eqn.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def operation(self, eqn: Any, operands: list[Operand]) -> Operand:
        language.check(self.program, eqn)
        name, result = eqn.primitive.name, eqn.outvars[0].aval
        if name == "broadcast_in_dim":
            return self.spread(operands[0]) if result.shape else operands[0]
        if language.is_identity(eqn):
            return operands[0]
        run = functools.partial(_REWRITES.get(name, eqn.primitive.bind), **eqn.params)
        if not any(isinstance(operand, int) for operand in operands):
            with jax.ensure_compile_time_eval():
                filled = (
                    np.full(v.aval.shape, c) for v, c in zip(eqn.invars, operands, strict=True)
                )
                return np.asarray(run(*filled)).flat[0]
        native = all(var.aval.dtype == self.program.dtype for var in (*eqn.invars, *eqn.outvars))
        if name == "reduce_sum":
            return self.sum(operands[0], native)
        if result.shape:
            operands = [self.spread(operand) for operand in operands]
        return self.emit(Step(name, run, tuple(operands), eqn.params, native), bool(result.shape))

    def position(self, operand: Operand, vector: bool) -> int:
        """Puts a constant result on the tape, so that back ends see only arrays."""
        if isinstance(operand, int):
            return operand
        alike = [i for i in range(self._first) if (i in self.vectors) == vector]
        source = alike[0] if alike else self._spread(0) if vector else self.sum(0)
        return self.emit(
            Step("fill", lambda x, c: jnp.where(x > 0, c, c), (source, operand)), vector
        )

    def finish(self, results: Sequence[Operand]) -> Tape:
        """Returns the steps that the program's results need."""
        rows = zip(results, self.program.outputs, strict=True)
        whole = Tape(self.steps, self.vectors, [self.position(r, bool(row)) for r, row in rows])
        live = ancestors(whole, whole.outputs, within=whole.steps)
        return whole._replace(steps={p: step for p, step in whole.steps.items() if p in live})


@functools.lru_cache(maxsize=256)
def record(program: Program) -> Tape:
    """Inlines calls, merges repeated steps and drops unused ones.

    A derivative recomputes its primal many times over, so this shrinks it severalfold before any
    compiler sees it.
    """
    recorder = Recorder(program)
    return recorder.finish(recorder.inline(_jaxpr(program), range(len(program.inputs))))


def ancestors(tape: Tape, wanted: Sequence[int], within: Container[int]) -> set[int]:
    """Returns the positions that `wanted` depend on, following only those `within` a set."""
    found = set(wanted)
    for position, step in reversed(tape.steps.items()):
        if position in found and position in within:
            found.update(step.sources)
    return found


def apply(step: Step, values: Mapping[int, Array], rule: Rule | None = None) -> Array:
    operands: list = [values[o] if isinstance(o, int) else o for o in step.operands]
    if step.name in ("select_n", "clamp"):  # other primitives broadcast by themselves
        operands = list(jnp.broadcast_arrays(*operands))
    return (rule or step.run)(*operands)


def replay(program: Program, args: Sequence[Array], **rules: Rule) -> list[Array]:
    """Runs the program on arrays of rows. `rules` replace operations by name."""
    tape, values = record(program), dict(enumerate(args))
    for position, step in tape.steps.items():
        values[position] = apply(step, values, rules.get(step.name))
    return [values[position] for position in tape.outputs]
