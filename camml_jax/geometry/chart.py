"""The stereographic chart's domain, and its relation to the hyperboloid and the sphere."""

import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from camml_jax.geometry.operation import Operation, Scalar, Vector, prepare, rowwise, widen
from camml_jax.geometry.scalars import EDGE_MARGIN, at_least, dot, eps, gap, keep_inside, positive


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
    """Pulls points that are too near the ball's edge, or beyond it, towards the origin.

    Args:
        x: Vectors `[..., dim]`.
        k: Curvature `[...]`.
        margin: The least value of `1 + k|x|²` to allow. By default it is the least that the dtype
            resolves.

    Returns:
        Points `[..., dim]`: `x`, shrunk where that is needed to make `1 + k|x|² ≥ margin`.
    """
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
    """Takes a cheap step that agrees with `expmap` to first order.

    Args:
        x: Points `[..., dim]`.
        v: Tangent vectors at `x`, `[..., dim]`.
        k: Curvature `[...]`.

    Returns:
        The points `project(x + v)`, as `[..., dim]`.
    """
    _, dtype = prepare({"x": x, "v": v}, {"k": k})
    return _retract(x, v, _margin(dtype), k)


@jax.jit
def is_on_manifold(x: ArrayLike, k: ArrayLike) -> Scalar:
    """Tests whether points lie on the manifold.

    Args:
        x: Vectors `[..., dim]`.
        k: Curvature `[...]`.

    Returns:
        Booleans `[...]`: whether `x` is finite and `1 + k|x|² > 0`.
    """
    args, _ = prepare({"x": x}, {"k": k})
    xx = dot(widen(args["x"]), widen(args["x"]))
    return jnp.isfinite(xx) & (1 + args["k"] * xx > 0)


def _inverse_radius(k: Array) -> Array:
    return jnp.sqrt(positive(jnp.abs(k)))


@jax.jit
def inv_sproj(x: ArrayLike, k: ArrayLike) -> Array:
    """Lifts points to the hyperboloid or sphere of radius `1 / √|k|`.

    The height comes last, as in geoopt. `hyperboloid.from_ball` puts it first.

    Args:
        x: Points `[..., dim]`.
        k: Curvature `[...]`.

    Returns:
        The points `(λx x, (λx - 1) / √|k|)`, as `[..., dim + 1]`.
    """
    args, dtype = prepare({"x": x}, {"k": k})
    factor = 2 / gap(dot(widen(args["x"]), widen(args["x"])), args["k"])[..., None]
    height = (factor - 1) / _inverse_radius(args["k"])[..., None]
    return jnp.concatenate([factor * args["x"], height], axis=-1).astype(dtype)


@rowwise
def to_chart(space: Vector, height: Scalar, length: Scalar, k: Scalar) -> Vector:
    """Projects the ray through `(space, height / √|k|)`, whose length is `length / √|k|`."""
    # Below a sphere's equator, `length + height` cancels.
    square, below = k * dot(space, space), (k > 0) & (height < 0)
    # The origin's antipode has no coordinates. Any point that is far enough stands for it.
    lost = below & (square < (eps(k) * length) ** 2)
    far = lax.stop_gradient(lax.rsqrt(positive(k))) / eps(k)
    divisor = jnp.where(
        below, jnp.where(lost, 1, square), at_least(length + height, eps(k) * length)
    )
    scale = jnp.where(below, length - height, 1) / divisor
    scale *= keep_inside(jnp.where(k < 0, 2 * length * scale, 1))
    return space * scale + jnp.where(lost, far, 0)


@returns_points
@jax.jit
def sproj(x: ArrayLike, k: ArrayLike) -> Array:
    """Projects points of the hyperboloid or sphere to the chart, undoing `inv_sproj`.

    Args:
        x: Points `(s, h)` of shape `[..., dim + 1]`, with the height `h` last.
        k: Curvature `[...]`.

    Returns:
        The points `s / (1 + √|k| h)`, as `[..., dim]`.
    """
    args, dtype = prepare({"x": x}, {"k": k})
    ambient, k = widen(args["x"]), args["k"]
    return to_chart(ambient[..., :-1], _inverse_radius(k) * ambient[..., -1], 1.0, k).astype(dtype)
