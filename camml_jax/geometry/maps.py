"""Exponential and logarithmic maps, geodesics and parallel transport."""

import jax.numpy as jnp

from camml_jax.geometry import trig
from camml_jax.geometry.mobius import gyration, mobius_sum
from camml_jax.geometry.operation import Scalar, Vector, rowwise, with_kernel
from camml_jax.geometry.scalars import (
    arc_ratio,
    artan_ratio,
    dot,
    gap,
    keep_inside,
    positive,
    root,
    tan_ratio,
)


@with_kernel
def expmap0(v: Vector, k: Scalar) -> Vector:
    """Follows the geodesic from the origin with velocity `v` for unit time."""
    return v * tan_ratio(dot(v, v), k)


@with_kernel
def logmap0(y: Vector, k: Scalar) -> Vector:
    """Returns the velocity at the origin that reaches `y` in unit time."""
    return y * artan_ratio(dot(y, y), k)


@with_kernel
def expmap(x: Vector, v: Vector, k: Scalar) -> Vector:
    """Follows the geodesic from `x` with velocity `v` for unit time."""
    # This is x ⊕ (sin / cos) v, multiplied through by cos², which may vanish.
    xx, vv = dot(x, x), dot(v, v)
    gap_x = gap(xx, k)
    half_lambda = 1 / gap_x
    t = k * half_lambda * half_lambda * vv
    cos, sinc = trig.cos_sinc(t)
    sin = sinc * half_lambda
    w, gap_w = cos * x + sin * v, gap_x * jnp.exp(-2 * trig.overshoot(t))
    # Each sign has a form of the denominator that does not cancel.
    hyperbolic = gap_w - k * dot(w, w)
    spherical = cos * cos + k * sin * (k * sin * xx * vv - 2 * cos * dot(x, v))
    inverse = 1 / positive(jnp.where(k < 0, hyperbolic, spherical))
    shrink = keep_inside(jnp.where(k < 0, gap_w * inverse, 1))
    step = shrink * sinc * inverse
    return x * (shrink - step * k * sin * vv) + v * (step * cos)


@with_kernel
def logmap(x: Vector, y: Vector, k: Scalar) -> Vector:
    """Returns the velocity at `x` that reaches `y` in unit time, by the shortest way."""
    parts = mobius_sum(-x, y, k)
    return parts.numerator * (arc_ratio(parts.cos_squared) / parts.gap_y)


@with_kernel
def rebase(x: Vector, y: Vector, v: Vector, k: Scalar) -> Vector:
    """Returns `logmap(y, expmap(x, v, k), k)` in one pass.

    The point in between is never formed, so long hyperbolic vectors do not saturate.
    """
    # On the sphere or hyperboloid that point is cos θ · x + sin θ · v/|v|, and both its chord to
    # y and its direction from y are linear in it. docs/geometry.md has the derivation.
    d = x - y
    half_lambda, gap_y = 1 / gap(dot(x, x), k), gap(dot(y, y), k)
    t = k * half_lambda * half_lambda * dot(v, v)  # the square of θ / 2
    cos, sinc = trig.cos_sinc(t)
    along_v = sinc * cos
    along_d = cos * cos - t * sinc * sinc - 2 * k * half_lambda * along_v * dot(x, v)
    along_y = k / gap_y * (along_d * dot(d, d) + 2 * along_v * dot(d, v))
    scale = arc_ratio(cos * cos - half_lambda * along_y, trig.overshoot(t)) * (half_lambda * gap_y)
    return (scale * along_v) * v + (scale * along_d) * d + (scale * along_y) * y


@rowwise
def geodesic(t: Scalar, x: Vector, y: Vector, k: Scalar) -> Vector:
    """Returns the point a fraction `t` of the way from `x` to `y`."""
    return expmap(x, t * logmap(x, y, k), k)


@rowwise
def geodesic_unit(t: Scalar, x: Vector, u: Vector, k: Scalar) -> Vector:
    """Returns the point at distance `t` from `x` in the direction `u`, or `x` if `u` is zero."""
    length = root(dot(u, u))
    return expmap(x, u * (t * gap(dot(x, x), k) / jnp.where(length > 0, 2 * length, 1)), k)


@rowwise
def change_curvature(x: Vector, k_from: Scalar, k_to: Scalar) -> Vector:
    """Moves a point to another curvature, keeping its direction and distance from the origin."""
    return expmap0(logmap0(x, k_from), k_to)


@rowwise
def parallel_transport(x: Vector, y: Vector, v: Vector, k: Scalar) -> Vector:
    """Carries `v` from `x` to `y` along the shortest geodesic."""
    return gyration(y, -x, v, k) * (gap(dot(y, y), k) / gap(dot(x, x), k))


@rowwise
def parallel_transport0(y: Vector, v: Vector, k: Scalar) -> Vector:
    """Carries `v` from the origin to `y`."""
    return v * gap(dot(y, y), k)


@rowwise
def parallel_transport0back(x: Vector, v: Vector, k: Scalar) -> Vector:
    """Carries `v` from `x` to the origin."""
    return v * (1 / gap(dot(x, x), k))
