"""The stereographic chart's domain, and its relation to the hyperboloid and the sphere."""

import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from camml_jax.geometry.operation import Operation, Scalar, Vector, prepare, rowwise, widen
from camml_jax.geometry.scalars import EDGE_MARGIN, at_least, dot, eps, gap, positive


def _margin(dtype: jnp.dtype) -> float:
    # Half precision is rounded once, from float32, so it needs fewer of its own epsilons.
    return (EDGE_MARGIN if dtype.itemsize > 2 else 2) * float(jnp.finfo(dtype).eps)


@rowwise
def _project(x: Vector, margin: Scalar, k: Scalar) -> Vector:
    return x * lax.rsqrt(at_least(dot(x, x) * (-k / (1 - margin)), 1))


@rowwise
def _retract(x: Vector, v: Vector, margin: Scalar, k: Scalar) -> Vector:
    return _project(x + v, margin, k)


@jax.jit
def project(x: ArrayLike, k: ArrayLike, *, margin: ArrayLike | None = None) -> Array:
    """Pulls points in until `1 + k|x|² ≥ margin`, by default the least that the dtype resolves."""
    _, dtype = prepare({"x": x}, {"k": k})
    return _project(x, _margin(dtype) if margin is None else margin, k)


def returns_points(operation: Operation) -> Operation:
    """Keeps an operation's results on the manifold when they are rounded to half precision.

    The operation's last positional parameter is the results' curvature.
    """
    signature = inspect.signature(operation)

    @functools.wraps(operation)
    def rounded(*args: Any, **kwargs: Any) -> Array:
        points = operation(*args, **kwargs)
        if points.dtype.itemsize > 2:
            return points
        # On a sphere, all points too large for float16 are the same point to within its rounding.
        largest = jnp.finfo(points.dtype).max
        return project(points.clip(-largest, largest), signature.bind(*args, **kwargs).args[-1])

    return rounded


@jax.jit
def retr(x: ArrayLike, v: ArrayLike, k: ArrayLike) -> Array:
    """Returns `project(x + v)`, which agrees with `expmap` to first order."""
    _, dtype = prepare({"x": x, "v": v}, {"k": k})
    return _retract(x, v, _margin(dtype), k)


@jax.jit
def is_on_manifold(x: ArrayLike, k: ArrayLike) -> Scalar:
    """Returns whether each point is finite and, for `k < 0`, strictly inside the ball."""
    args, _ = prepare({"x": x}, {"k": k})
    xx = dot(widen(args["x"]), widen(args["x"]))
    return jnp.isfinite(xx) & (1 + args["k"] * xx > 0)


def _inverse_radius(k: Array) -> Array:
    return jnp.sqrt(positive(jnp.abs(k)))


@jax.jit
def inv_sproj(x: ArrayLike, k: ArrayLike) -> Array:
    """Lifts points to the hyperboloid or sphere of radius `1/√|k|`, with the height last."""
    args, dtype = prepare({"x": x}, {"k": k})
    factor = 2 / gap(dot(widen(args["x"]), widen(args["x"])), args["k"])[..., None]
    height = (factor - 1) / _inverse_radius(args["k"])[..., None]
    return jnp.concatenate([factor * args["x"], height], axis=-1).astype(dtype)


@jax.jit
def sproj(x: ArrayLike, k: ArrayLike) -> Array:
    """Projects points of the hyperboloid or sphere to the chart, undoing `inv_sproj`."""
    args, dtype = prepare({"x": x}, {"k": k})
    ambient = widen(args["x"])
    factor = 1 + _inverse_radius(args["k"]) * ambient[..., -1]
    return (ambient[..., :-1] * (1 / at_least(factor, eps(factor)))[..., None]).astype(dtype)
