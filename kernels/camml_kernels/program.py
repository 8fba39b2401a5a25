"""Functions of one row, and the derivatives that turn one such function into another."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

T = TypeVar("T")
Shape = tuple[int, ...]
Mask = tuple[bool, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A pure function of one row's scalars and vectors, returning a sequence of the same.

    Programs compare by identity. Their derivatives are cached, so JAX lowers each one once.
    """

    name: str
    function: Callable[..., Sequence[Array]]
    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]
    dtype: np.dtype

    @property
    def width(self) -> int:
        return max(sum(shape) for shape in self.inputs + self.outputs)

    def __repr__(self) -> str:
        return self.name


@functools.lru_cache(maxsize=1024)
def trace(function: Callable, inputs: tuple[Shape, ...], dtype: np.dtype) -> Program:
    """Makes a program of a function whose arguments have the shapes `()` or `(width,)`.

    The function may use elementwise arithmetic and sums of whole vectors. Kernels pad vectors
    with zeros, so padding must not change any sum.
    """

    def flat(*args: Array) -> list[Array]:
        return jax.tree.leaves(function(*args))

    results = jax.eval_shape(flat, *(jax.ShapeDtypeStruct(shape, dtype) for shape in inputs))
    name = function.__name__.strip("_")
    return Program(name, flat, inputs, tuple(result.shape for result in results), dtype)


def select(items: Sequence[T], mask: Mask) -> tuple[T, ...]:
    return tuple(item for item, keep in zip(items, mask, strict=True) if keep)


def negate(mask: Mask) -> Mask:
    return tuple(not keep for keep in mask)


def merge(mask: Mask, chosen: Sequence, others: Sequence) -> list:
    """Undoes `select`: takes from `chosen` where the mask holds, else from `others`."""
    sources = iter(others), iter(chosen)
    return [next(sources[keep]) for keep in mask]


@functools.lru_cache(maxsize=1024)
def tangent(program: Program, moving: Mask) -> Program:
    """Maps the inputs, then tangents of the `moving` ones, to tangents of the outputs."""

    def function(*args: Array) -> Sequence[Array]:
        primals, tangents = args[: len(moving)], args[len(moving) :]
        partial = _partial(program, moving, select(primals, negate(moving)))
        return jax.jvp(partial, select(primals, moving), tangents)[1]

    inputs = program.inputs + select(program.inputs, moving)
    return Program(f"{program.name}_jvp", function, inputs, program.outputs, program.dtype)


@functools.lru_cache(maxsize=1024)
def transpose(program: Program, linear: Mask, used: Mask) -> Program:
    """Maps the other inputs, then cotangents of the `used` outputs, to the `linear` inputs'."""
    fixed, outputs = select(program.inputs, negate(linear)), select(program.inputs, linear)

    def function(*args: Array) -> Sequence[Array]:
        partial = _partial(program, linear, args[: len(fixed)])
        zeros = (jnp.zeros(shape, program.dtype) for shape in outputs)
        return jax.vjp(lambda *xs: select(partial(*xs), used), *zeros)[1](args[len(fixed) :])

    inputs = fixed + select(program.outputs, used)
    return Program(f"{program.name}_t", function, inputs, outputs, program.dtype)


def _partial(program: Program, free: Mask, fixed: Sequence[Array]) -> Callable:
    return lambda *args: tuple(program.function(*merge(free, args, fixed)))
