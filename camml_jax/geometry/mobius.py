"""Möbius addition and the operations of the gyrogroup."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from camml_jax.geometry.chart import returns_points
from camml_jax.geometry.operation import Scalar, Vector, rowwise
from camml_jax.geometry.scalars import artan_ratio, dot, eps, gap, keep_inside, positive, tan_ratio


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
    # This is denominator / gaps, whose derivatives would cancel for near points.
    apart = 2 * k * ww > gaps
    cos_squared = jnp.where(apart, 0.0, 1.0) + jnp.where(apart, expanded, -k * ww) / gaps
    return MobiusSum(numerator, denominator, gap_x, gap_y, ww, cos_squared)


def measured_cos_squared(parts: MobiusSum) -> Scalar:
    """`cos_squared` from the numerator's length, which costs a pass but is exact at an antipode."""
    opposite = parts.cos_squared < 0.1
    square = jnp.where(opposite, dot(parts.numerator, parts.numerator), 0)
    denominator = square / jnp.where(opposite, parts.sum_squared, 1)
    return jnp.where(opposite, denominator / (parts.gap_x * parts.gap_y), parts.cos_squared)


@returns_points
@rowwise
def mobius_add(x: Vector, y: Vector, k: Scalar) -> Vector:
    """Returns the Möbius sum `x ⊕ y`, which is `x + y` at zero curvature.

    It moves `y` by the translation that takes the origin to `x`.

    Args:
        x: Points `[..., dim]`.
        y: Points `[..., dim]`.
        k: Curvature `[...]`.

    Returns:
        Points `[..., dim]`, equal to `((1 - 2k⟨x, y⟩ - k|y|²) x + (1 + k|x|²) y) / (1 - 2k⟨x, y⟩ +
        k²|x|²|y|²)`.
    """
    parts = mobius_sum(x, y, k)
    inverse = 1 / parts.denominator
    scale = inverse * keep_inside(parts.gap_x * parts.gap_y * inverse)
    # The origin's antipode has no coordinates. Any point that is far enough stands for it.
    lost = (k > 0) & (parts.denominator < 2 * eps(x))
    return parts.numerator * jnp.where(lost, 0, scale) + (x + y) * jnp.where(lost, 1 / eps(x), 0)


@returns_points
@rowwise
def mobius_sub(x: Vector, y: Vector, k: Scalar) -> Vector:
    """Returns the Möbius difference, which is `x - y` at zero curvature.

    Args:
        x: Points `[..., dim]`.
        y: Points `[..., dim]`.
        k: Curvature `[...]`.

    Returns:
        The points `x ⊕ (-y)`, as `[..., dim]`.
    """
    return mobius_add(x, -y, k)


@returns_points
@rowwise
def mobius_scalar_mul(r: Scalar, x: Vector, k: Scalar) -> Vector:
    """Returns `r ⊗ x`, the point `r` times as far from the origin as `x`.

    Args:
        r: Multiples `[...]`.
        x: Points `[..., dim]`.
        k: Curvature `[...]`.

    Returns:
        The points `expmap0(r logmap0(x))`, as `[..., dim]`.
    """
    xx = dot(x, x)
    stretch = r * artan_ratio(xx, k)
    return x * (stretch * tan_ratio(stretch * stretch * xx, k))


@rowwise
def gyration(a: Vector, b: Vector, u: Vector, k: Scalar) -> Vector:
    """Applies the rotation `gyr[a, b]` by which Möbius addition fails to be associative.

    Args:
        a: Points `[..., dim]`.
        b: Points `[..., dim]`.
        u: The vectors to rotate, `[..., dim]`.
        k: Curvature `[...]`.

    Returns:
        The vectors `-(a ⊕ b) ⊕ (a ⊕ (b ⊕ u))`, as `[..., dim]`.
    """
    # The rotation is in the plane of a and b, by twice the angle whose tangent is k|a ∧ b| / cos.
    # Any p = b + (multiple of a) has the same wedge with a, and a short one does not cancel.
    w, aa, ab = a + b, dot(a, a), dot(a, b)
    long, opposite = k * dot(w, w) > 1, k * ab > 0.5
    shadow = lax.stop_gradient(jnp.where(opposite, ab, 0) / jnp.where(opposite, aa, 1))
    p = jnp.where(long, b - shadow * a, w)
    ap, pp, au, pu = dot(a, p), dot(p, p), dot(a, u), dot(p, u)
    cos = jnp.where(long, 1 - k * ab, gap(aa, k) - k * ap)
    scale = 2 * k / positive(cos * cos + k * k * (aa * pp - ap * ap))
    along_a = scale * (k * (ap * pu - pp * au) - cos * pu)
    along_p = scale * (k * (ap * au - aa * pu) + cos * au)
    return u + along_a * a + along_p * p


@returns_points
@rowwise
def antipode(x: Vector, k: Scalar) -> Vector:
    """Returns the opposite point of a sphere.

    The origin's antipode has no coordinates, so a point within rounding of it is returned.

    Args:
        x: Points `[..., dim]`.
        k: Curvature `[...]`.

    Returns:
        Points `[..., dim]`: `-x / (k|x|²)` for `k > 0`, and `-x` otherwise.
    """
    square = k * dot(x, x)
    at_origin = (k > 0) & (square < eps(x) ** 2)
    far = lax.stop_gradient(lax.rsqrt(positive(k))) / eps(x)
    return jnp.where(at_origin, far, x * (-1 / jnp.where(k > 0, positive(square), 1)))
