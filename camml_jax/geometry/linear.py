"""The counterparts of linear maps and linear classifiers."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from camml_jax.geometry.chart import returns_points
from camml_jax.geometry.maps import expmap0, logmap0
from camml_jax.geometry.operation import Scalar, Vector, prepare, rowwise, widen
from camml_jax.geometry.scalars import arsin_ratio, artan_ratio, dot, gap, root

_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)
_SAFE_GAP = 0.25  # of `1 + k|p|²`, by which a matrix product's rounding is divided


@returns_points
def mobius_fn_apply(fn: Callable[[Array], Array], x: ArrayLike, k: ArrayLike) -> Array:
    """Applies a function, such as an activation, in the tangent space at the origin.

    Args:
        fn: A function from vectors `[..., dim]` to vectors `[..., out]`.
        x: Points `[..., dim]`.
        k: Curvature `[...]`.

    Returns:
        The points `expmap0(fn(logmap0(x)))`, as `[..., out]`.
    """
    args, dtype = prepare({"x": x}, {"k": k})
    return expmap0(fn(logmap0(widen(args["x"]), k)), k).astype(dtype)


@rowwise
def _log_stretch(x: Vector, k: Scalar) -> Scalar:
    return artan_ratio(dot(x, x), k)


@rowwise
def _stretched_exp(stretch: Scalar, v: Vector, k: Scalar) -> Vector:
    return expmap0(stretch * v, k)


@returns_points
@jax.jit
def mobius_matvec(m: ArrayLike, x: ArrayLike, k: ArrayLike) -> Array:
    """Applies a matrix in the tangent space at the origin.

    Args:
        m: Matrices `[..., out, dim]`.
        x: Points `[..., dim]`.
        k: Curvature `[...]`.

    Returns:
        The points `expmap0(m @ logmap0(x))`, as `[..., out]`.
    """
    m = jnp.asarray(m)
    if m.ndim < 2:
        raise ValueError(f"`m` must have shape [..., out, dim], not {m.shape}")
    args, dtype = prepare({"x": x, "m": m[..., 0, :]}, {"k": k})
    x = widen(args["x"])
    product = _einsum("...oi,...i->...o", m.astype(x.dtype), x)
    return _stretched_exp(_log_stretch(x, k), product, k).astype(dtype)


def _side(xa: Array, xp: Array, xx: Array, p: Array, a: Array, k: Array) -> Array:
    """`⟨x - p, a⟩ + k|x - p|² ⟨p, a⟩ / (1 + k|p|²)`, which vanishes on the plane, expanded."""
    return xa - (1 + k * (2 * xp - xx)) * (dot(p, a) / gap(dot(p, p), k))


@rowwise
def _side_by_differences(x: Vector, p: Vector, a: Vector, k: Scalar) -> Scalar:
    d = x - p
    square = k * dot(d, d)
    near = dot(d, a) + square * (dot(p, a) / gap(dot(p, p), k))
    return jnp.where(square > 1, _side(dot(x, a), dot(x, p), dot(x, x), p, a, k), near)


def _side_by_products(x: Array, p: Array, a: Array, k: Array) -> Array:
    xa, xp = (_einsum("...i,...ci->...c", x[..., 0, :], other) for other in (a, p))
    return _side(xa, xp, dot(x, x), p, a, k)


def _plane_distance(side: Array, xx: Array, aa: Array, k: Array) -> Array:
    sin = side * (2 / gap(xx, k)) * lax.rsqrt(jnp.where(aa > 0, aa, 1))
    return sin * arsin_ratio(1 - k * sin * sin)


@rowwise
def _signed_dist2plane(x: Vector, p: Vector, a: Vector, k: Scalar) -> Scalar:
    return _plane_distance(_side_by_differences(x, p, a, k), dot(x, x), dot(a, a), k)


@functools.partial(jax.jit, static_argnames="signed")
def dist2plane(
    x: ArrayLike, p: ArrayLike, a: ArrayLike, k: ArrayLike, *, signed: bool = False
) -> Scalar:
    """Returns the distance from `x` to the hyperplane through `p` with normal `a`.

    Args:
        x: Points `[..., dim]`.
        p: A point of each plane, `[..., dim]`.
        a: Normals at `p`, `[..., dim]`, of any length. Zero gives the distance zero.
        k: Curvature `[...]`.
        signed: Whether the distance is negative on the side that `a` points away from.

    Returns:
        `arsin_k(λz ⟨z, a⟩ / |a|)` with `z = -p ⊕ x`, or its absolute value, as `[...]`.
    """
    distance = _signed_dist2plane(x, p, a, k)
    return distance if signed else jnp.abs(distance)


@jax.jit
def hyperplane_logits(x: ArrayLike, p: ArrayLike, a: ArrayLike, k: ArrayLike) -> Array:
    """Returns a linear classifier's logits, with one hyperplane for each class.

    It is fastest while every `p` is within `2.6 / √-k` of the origin, where matrix products are
    accurate enough.

    Args:
        x: Points `[..., dim]`.
        p: A point of each plane, `[..., classes, dim]`.
        a: Normals at `p`, `[..., classes, dim]`.
        k: Curvature `[...]`.

    Returns:
        Logits `[..., classes]`: the signed `dist2plane` times `λp |a|`, which is `4⟨x - p, a⟩` at
        zero curvature.
    """
    if jnp.ndim(p) < 2:
        raise ValueError(f"`p` must have shape [..., classes, dim], not {jnp.shape(p)}")
    rows = {"x": jnp.atleast_1d(jnp.asarray(x))[..., None, :], "p": p, "a": a}
    args, dtype = prepare(rows, {"k": jnp.asarray(k)[..., None]})
    x, k = widen(args["x"]), args["k"]
    p, a = jnp.broadcast_arrays(widen(args["p"]), widen(args["a"]))
    gaps, aa = gap(dot(p, p), k), dot(a, a)
    # Matrix products are far faster than differences, but they cancel near the ball's edge.
    side = lax.cond((gaps < _SAFE_GAP).any(), _side_by_differences, _side_by_products, x, p, a, k)
    return (2 / gaps * root(aa) * _plane_distance(side, dot(x, x), aa, k)).astype(dtype)
