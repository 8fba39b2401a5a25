"""Turns a formula for one point into a checked, broadcasting, fused operation."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

import camml_kernels

Vector = Annotated[Array, "[..., dim]"]
Scalar = Annotated[Array, "[...]"]
Operation = Callable[..., Array]


def prepare(
    vectors: Mapping[str, ArrayLike], scalars: Mapping[str, ArrayLike]
) -> tuple[dict[str, Array], np.dtype]:
    """Checks shapes. Returns the arguments as arrays, and the dtype of the result.

    That dtype is the vectors'. Scalars are cast to the dtype that the formula computes in.
    """
    arrays = {name: jnp.asarray(value) for name, value in {**vectors, **scalars}.items()}
    first, batch = next(iter(vectors)), np.broadcast_shapes()
    for name, array in arrays.items():
        if jnp.iscomplexobj(array):
            raise ValueError(f"`{name}` must be real, not {array.dtype}")
        if name in vectors and array.ndim == 0:
            raise ValueError(f"`{name}` must have shape [..., dim], but is a scalar")
        if name in vectors and array.shape[-1] != arrays[first].shape[-1]:
            raise ValueError(
                f"`{name}` has shape {array.shape}, but `{first}` has {arrays[first].shape}: "
                "their last axes must agree"
            )
        try:
            batch = np.broadcast_shapes(batch, array.shape[: -1 if name in vectors else None])
        except ValueError:
            raise ValueError(
                f"`{name}` has shape {array.shape}, which does not broadcast against the other "
                f"arguments' leading axes {batch}"
            ) from None
    dtype = jnp.result_type(*(arrays[name] for name in vectors), float)
    return {
        name: array.astype(dtype if name in vectors else working_dtype(dtype))
        for name, array in arrays.items()
    }, dtype


def working_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def widen(array: Array) -> Array:
    return array.astype(working_dtype(array.dtype))


def rowwise(formula: Operation, *, has_kernel: bool = False) -> Operation:
    """Lifts a formula whose parameters are annotated `Vector` or `Scalar` to whole arrays.

    Formulas may call each other's lifted forms, and still compile to a single pass.
    """
    signature = inspect.signature(formula)
    is_vector = {name: p.annotation == Vector for name, p in signature.parameters.items()}
    if has_kernel:
        option = inspect.Parameter("implementation", inspect.Parameter.KEYWORD_ONLY, default="auto")
        signature = signature.replace(parameters=[*signature.parameters.values(), option])

    @functools.wraps(formula)
    def operation(*args: ArrayLike, **kwargs: Any) -> Array:
        given = signature.bind(*args, **kwargs).arguments
        implementation = given.pop("implementation", "auto")
        named, dtype = prepare(
            {name: value for name, value in given.items() if is_vector[name]},
            {name: value for name, value in given.items() if not is_vector[name]},
        )
        arrays = [named[name] for name in is_vector]
        rows = tuple(named[name].shape[-1:] if vector else () for name, vector in is_vector.items())
        if implementation in ("auto", "xla") and any(map(_has_sharded_type, arrays)):
            return _vectorized(formula, arrays, rows).astype(dtype)
        program = camml_kernels.trace(formula, rows, working_dtype(dtype))
        (result,) = camml_kernels.map_rows(
            program, *arrays, dtype=dtype, implementation=implementation
        )
        return result

    operation.__signature__ = signature  # type: ignore[attr-defined]
    return jax.jit(operation, static_argnames="implementation" if has_kernel else ())


def with_kernel(formula: Operation) -> Operation:
    """Like `rowwise`, with the keyword `implementation` to choose between XLA and Pallas."""
    return rowwise(formula, has_kernel=True)


def _has_sharded_type(array: Array) -> bool:
    aval = jax.typeof(array)
    return bool(aval.sharding.mesh.explicit_axes or aval.manual_axis_type.varying)


def _vectorized(formula: Operation, arrays: list[Array], rows: tuple) -> Array:
    """Plain JAX operations, which know how to carry shardings in their types."""
    columns = [a if row else a[..., None] for a, row in zip(arrays, rows, strict=True)]
    zeros = sum(jnp.zeros_like(widen(column[..., :1])) for column in columns)
    columns = [widen(column) + zeros for column in columns]
    arrays = [c if row else c[..., 0] for c, row in zip(columns, rows, strict=True)]
    for _ in range(columns[0].ndim - 1):
        formula = jax.vmap(formula)
    return formula(*arrays)
