"""Functions of one row, and the derivatives that turn one such function into another."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jax.typing import DTypeLike

T = TypeVar("T")
Shape = tuple[int, ...]
Mask = tuple[bool, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A pure function of one row's scalars and vectors, which `trace` makes and `map_rows` runs.

    Programs compare by identity. Their derivatives are cached, so JAX lowers each one once.

    Attributes:
        name: The function's name, with a suffix for each derivative taken.
        function: Maps one row's arguments to a flat sequence of results.
        inputs: The shape of each argument in one row, `()` or `(width,)`.
        outputs: The shape of each result in one row, likewise.
        dtype: The dtype that the function computes in.
        operation: The function's package and name, as in `camml_jax.rebase`. Its derivatives
            share it, and the table of measurements lists it.
    """

    name: str
    function: Callable[..., Sequence[Array]]
    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]
    dtype: np.dtype
    operation: str

    @property
    def width(self) -> int:
        """The length of the program's vectors, or 0 if it has only scalars."""
        return max(sum(shape) for shape in self.inputs + self.outputs)

    def __repr__(self) -> str:
        return self.name


def trace(function: Callable, inputs: Sequence[Shape], dtype: DTypeLike) -> Program:
    """Makes a program of a formula for one row.

    The formula may use elementwise arithmetic, `jnp.where`, sums of whole vectors, and other
    programs on the same row. `map_rows` refuses anything else, such as indexing or `jnp.max`.

    Args:
        function: A pure function of scalars and vectors, which returns a pytree of the same.
        inputs: The shape of each argument, `()` or `(width,)`, with one width throughout.
        dtype: The floating dtype to compute in. Kernels need float32.

    Returns:
        The program. Tracing the same function, shapes and dtype again returns the same one.

    Raises:
        ValueError: If an argument or result has another shape, or is not of a floating dtype.
    """
    context = jax.enable_x64.value, jax.sharding.get_abstract_mesh()  # a trace depends on both
    return _trace(
        function, tuple(map(tuple, inputs)), jax.dtypes.canonicalize_dtype(dtype), context
    )


@functools.lru_cache(maxsize=1024)
def _trace(function: Callable, inputs: tuple[Shape, ...], dtype: np.dtype, _: tuple) -> Program:
    name = re.sub(r"\W", "", getattr(function, "__name__", "formula"), flags=re.ASCII).strip("_")

    def flat(*args: Array) -> list[Array]:
        results = jax.tree.leaves(function(*args))
        for given in dtype, *map(jnp.result_type, results):
            require_floating(name, given)
        return [jnp.asarray(result, dtype) for result in results]

    # Derivatives come much later, when the variables that the function reads may have changed.
    frozen = jax.make_jaxpr(flat)(*(jax.ShapeDtypeStruct(shape, dtype) for shape in inputs))
    outputs = tuple(result.shape for result in frozen.out_avals)
    vectors = {*inputs, *outputs} - {()}
    if not inputs or not outputs or len(vectors) > 1 or any(len(shape) > 1 for shape in vectors):
        raise ValueError(
            f"`{name}` maps the shapes {inputs} to {outputs}, but a formula must take and return "
            "scalars, or vectors of one width"
        )
    package = str(getattr(function, "__module__", None)).partition(".")[0]
    return Program(name, core.jaxpr_as_fun(frozen), inputs, outputs, dtype, f"{package}.{name}")


def require_floating(name: str, dtype: DTypeLike) -> None:
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"`{name}` must compute and return floats, not {np.dtype(dtype)}")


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
    return dataclasses.replace(
        program, name=f"{program.name}_jvp", function=function, inputs=inputs
    )


@functools.lru_cache(maxsize=1024)
def transpose(program: Program, linear: Mask, used: Mask) -> Program:
    """Maps the other inputs, then cotangents of the `used` outputs, to the `linear` inputs'."""
    fixed, outputs = select(program.inputs, negate(linear)), select(program.inputs, linear)

    def function(*args: Array) -> Sequence[Array]:
        partial = _partial(program, linear, args[: len(fixed)])
        zeros = (jnp.zeros(shape, program.dtype) for shape in outputs)
        return jax.vjp(lambda *xs: select(partial(*xs), used), *zeros)[1](args[len(fixed) :])

    inputs = fixed + select(program.outputs, used)
    return dataclasses.replace(
        program, name=f"{program.name}_t", function=function, inputs=inputs, outputs=outputs
    )


def _partial(program: Program, free: Mask, fixed: Sequence[Array]) -> Callable:
    return lambda *args: tuple(program.function(*merge(free, args, fixed)))
