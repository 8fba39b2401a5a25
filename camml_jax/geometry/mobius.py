"""Möbius addition and the operations of the gyrogroup."""

from typing import NamedTuple

import jax.numpy as jnp

from camml_jax.geometry.operation import Scalar, Vector, rowwise
from camml_jax.geometry.scalars import artan_ratio, dot, gap, keep_inside, positive, tan_ratio


class MobiusSum(NamedTuple):
    """The parts of `x ⊕ y = numerator / denominator`."""

    numerator: Vector
    denominator: Scalar
    gap_x: Scalar
    gap_y: Scalar
    sum_squared: Scalar  # |x + y|²
    cos_squared: Scalar  # of half the angle between -x and y


def mobius_sum(x: Vector, y: Vector, k: Scalar) -> MobiusSum:
    """Works in `x + y`, which is exact when it is small, unless that is long on a sphere."""
    w = x + y
    xx, yy, xy, ww = dot(x, x), dot(y, y), dot(x, y), dot(w, w)
    gap_x, gap_y, long = gap(xx, k), gap(yy, k), k * ww > 1
    numerator = (
        jnp.where(long, 0, gap_x) * w
        + jnp.where(long, 1 - k * (2 * xy + yy), -k * ww) * x
        + jnp.where(long, gap_x, 0) * y
    )
    gaps, expanded = gap_x * gap_y, 1 + k * (k * xx * yy - 2 * xy)
    denominator = positive(jnp.where(long, expanded, gaps - k * ww))
    # This is denominator / gaps, whose derivative in k would cancel for near points.
    cos_squared = jnp.where(long, 0.0, 1.0) + jnp.where(long, expanded, -k * ww) / gaps
    return MobiusSum(numerator, denominator, gap_x, gap_y, ww, cos_squared)


@rowwise
def mobius_add(x: Vector, y: Vector, k: Scalar) -> Vector:
    """Returns `x ⊕ y`, which is `x + y` at zero curvature."""
    parts = mobius_sum(x, y, k)
    inverse = 1 / parts.denominator
    return parts.numerator * (inverse * keep_inside(parts.gap_x * parts.gap_y * inverse))


@rowwise
def mobius_sub(x: Vector, y: Vector, k: Scalar) -> Vector:
    """Returns `x ⊕ (-y)`."""
    return mobius_add(x, -y, k)


@rowwise
def mobius_scalar_mul(r: Scalar, x: Vector, k: Scalar) -> Vector:
    """Returns `r ⊗ x`, the point `r` times as far from the origin as `x`."""
    xx = dot(x, x)
    stretch = r * artan_ratio(xx, k)
    return x * (stretch * tan_ratio(stretch * stretch * xx, k))


@rowwise
def gyration(a: Vector, b: Vector, u: Vector, k: Scalar) -> Vector:
    """Returns `gyr[a, b] u`, the rotation for which `a ⊕ (b ⊕ u) = (a ⊕ b) ⊕ gyr[a, b] u`."""
    parts, w = mobius_sum(a, b, k), a + b
    wu, bu, scale = dot(w, u), dot(b, u), 2 * k / parts.denominator
    along_w = scale * (wu - parts.gap_x * bu)
    along_a = scale * (k * parts.sum_squared * bu - parts.gap_y * wu)
    return u + along_w * w + along_a * a


@rowwise
def antipode(x: Vector, k: Scalar) -> Vector:
    """Returns the opposite point of a sphere, and `-x` for `k ≤ 0`."""
    return x * (-1 / jnp.where(k > 0, positive(k * dot(x, x)), 1))
