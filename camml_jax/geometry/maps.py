"""Exponential and logarithmic maps, geodesics and parallel transport."""

import jax.numpy as jnp
from jax import lax

from camml_jax.geometry import trig
from camml_jax.geometry.chart import returns_points
from camml_jax.geometry.mobius import gyration, measured_cos_squared, mobius_sum
from camml_jax.geometry.operation import Scalar, Vector, rowwise, with_kernel
from camml_jax.geometry.scalars import (
    arc_ratio,
    artan_ratio,
    at_least,
    dot,
    eps,
    gap,
    keep_inside,
    positive,
    root,
    tan_ratio,
)


@returns_points
@with_kernel
def expmap0(v: Vector, k: Scalar) -> Vector:
    """Follows the geodesic from the origin with velocity `v` for unit time.

    Args:
        v: Tangent vectors at the origin, `[..., dim]`.
        k: Curvature `[...]`.
        implementation: `"auto"` picks the faster of `"xla"` and the `"pallas"` kernel.

    Returns:
        The points `tan_k(|v|) v / |v|`, as `[..., dim]`.
    """
    return v * tan_ratio(dot(v, v), k)


@with_kernel
def logmap0(y: Vector, k: Scalar) -> Vector:
    """Returns the velocity at the origin that reaches `y` in unit time.

    Args:
        y: Points `[..., dim]`.
        k: Curvature `[...]`.
        implementation: `"auto"` picks the faster of `"xla"` and the `"pallas"` kernel.

    Returns:
        The tangent vectors `artan_k(|y|) y / |y|`, as `[..., dim]`.
    """
    return y * artan_ratio(dot(y, y), k)


@returns_points
@with_kernel
def expmap(x: Vector, v: Vector, k: Scalar) -> Vector:
    """Follows the geodesic from `x` with velocity `v` for unit time.

    Args:
        x: Points `[..., dim]`.
        v: Tangent vectors at `x`, `[..., dim]`.
        k: Curvature `[...]`.
        implementation: `"auto"` picks the faster of `"xla"` and the `"pallas"` kernel.

    Returns:
        The points `x ⊕ expmap0(λx v / 2)`, as `[..., dim]`.
    """
    # This is x ⊕ (sin / cos) v, multiplied through by cos², which may vanish.
    xx, vv = dot(x, x), dot(v, v)
    gap_x = gap(xx, k)
    half_lambda = 1 / gap_x
    t = k * half_lambda * half_lambda * vv
    cos, sinc = trig.cos_sinc(t)
    sin = sinc * half_lambda
    # Each sign has a vector that is short where the denominator would cancel.
    w = cos * x + (sin * jnp.where(k < 0, 1, -k * xx)) * v
    ww, gap_w = dot(w, w), gap_x * jnp.exp(-2 * trig.overshoot(t))
    cross, outer = cos * cos - 2 * k * sin * cos * dot(x, v), k * sin * sin * vv
    expanded = cross + k * xx * outer
    polar = (k > 0) & (expanded < cos * cos / 4)
    spherical = jnp.where(polar, ww, expanded) / jnp.where(polar, xx, 1)
    inverse = 1 / positive(jnp.where(k < 0, gap_w - k * ww, spherical))
    shrink = keep_inside(jnp.where(k < 0, gap_w * inverse, 1))
    step = shrink * sinc * inverse
    of_x = jnp.where(k * xx > 1, (cross - outer) * inverse, shrink - step * k * sin * vv)
    # The origin's antipode has no coordinates. Any point that is far enough stands for it.
    lost = (k > 0) & (spherical < (4 * eps(x)) ** 2)
    return x * jnp.where(lost, cos / eps(x), of_x) + v * jnp.where(lost, sin / eps(x), step * cos)


@with_kernel
def logmap(x: Vector, y: Vector, k: Scalar) -> Vector:
    """Returns the velocity at `x` that reaches `y` in unit time, by the shortest way.

    If `y` is the antipode of `x`, all ways are equally short, and one of them is returned.

    Args:
        x: Points `[..., dim]`.
        y: Points `[..., dim]`.
        k: Curvature `[...]`.
        implementation: `"auto"` picks the faster of `"xla"` and the `"pallas"` kernel.

    Returns:
        The tangent vectors `(2 / λx) logmap0(-x ⊕ y)`, as `[..., dim]`.
    """
    parts = mobius_sum(-x, y, k)
    cos_squared = measured_cos_squared(parts)
    scale = arc_ratio(cos_squared) / parts.gap_y
    # At the antipode every direction is as short as another, so take that of y - x.
    tie = cos_squared < eps(x) ** 2
    half_turn = lax.stop_gradient(scale * eps(x) * jnp.sqrt(parts.gap_x * parts.gap_y))
    return parts.numerator * jnp.where(tie, 0, scale) + (-x + y) * jnp.where(tie, half_turn, 0)


@with_kernel
def rebase(x: Vector, y: Vector, v: Vector, k: Scalar) -> Vector:
    """Returns `logmap(y, expmap(x, v, k), k)` in one pass.

    The point in between is never formed, so `v` may be of any length. The pass is meant for base
    points within a few units of each other, as in a network's layers. Its error can reach `eps ·
    exp(2√-k dist(x, y))` in a ball and `eps · k|y|²` on a sphere, so call the two maps for base
    points that lie further apart.

    Args:
        x: The points `[..., dim]` at which the vectors start.
        y: The points `[..., dim]` at which they are wanted.
        v: Tangent vectors at `x`, `[..., dim]`.
        k: Curvature `[...]`.
        implementation: `"auto"` picks the faster of `"xla"` and the `"pallas"` kernel.

    Returns:
        Tangent vectors at `y`, `[..., dim]`.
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
    # Near y's antipode this cancels, and its rounding must not lengthen the result.
    noise = lax.stop_gradient(4 * eps(t) * cos * cos)
    half_cos_squared = at_least(cos * cos - half_lambda * along_y, noise)
    scale = arc_ratio(half_cos_squared, trig.overshoot(t)) * (half_lambda * gap_y)
    return (scale * along_v) * v + (scale * along_d) * d + (scale * along_y) * y


@returns_points
@rowwise
def geodesic(t: Scalar, x: Vector, y: Vector, k: Scalar) -> Vector:
    """Returns the point a fraction `t` of the way from `x` to `y`.

    Args:
        t: Fractions `[...]`, which may lie outside 0 to 1.
        x: Points `[..., dim]`.
        y: Points `[..., dim]`.
        k: Curvature `[...]`.

    Returns:
        The points `expmap(x, t logmap(x, y))`, as `[..., dim]`.
    """
    # Errors grow along a hyperbolic geodesic, so start from the nearer end.
    back = t > 0.5
    start, end = jnp.where(back, y, x), jnp.where(back, x, y)
    return expmap(start, jnp.where(back, 1 - t, t) * logmap(start, end, k), k)


@returns_points
@rowwise
def geodesic_unit(t: Scalar, x: Vector, u: Vector, k: Scalar) -> Vector:
    """Returns the point at distance `t` from `x` in the direction `u`.

    Args:
        t: Distances `[...]`. A negative one goes the other way.
        x: Points `[..., dim]`.
        u: Directions `[..., dim]`, of any length. Zero gives `x`.
        k: Curvature `[...]`.

    Returns:
        The points `expmap(x, t u / norm(x, u))`, as `[..., dim]`.
    """
    length = root(dot(u, u))
    return expmap(x, u * (t * gap(dot(x, x), k) / jnp.where(length > 0, 2 * length, 1)), k)


@returns_points
@rowwise
def change_curvature(x: Vector, k_from: Scalar, k_to: Scalar) -> Vector:
    """Moves points to another curvature, keeping their direction and distance from the origin.

    Args:
        x: Points `[..., dim]`.
        k_from: Their curvature `[...]`.
        k_to: The new curvature `[...]`.

    Returns:
        The points `expmap0(logmap0(x, k_from), k_to)`, as `[..., dim]`.
    """
    return expmap0(logmap0(x, k_from), k_to)


@rowwise
def parallel_transport(x: Vector, y: Vector, v: Vector, k: Scalar) -> Vector:
    """Carries a tangent vector from `x` to `y` along the shortest geodesic.

    Args:
        x: Points `[..., dim]`.
        y: Points `[..., dim]`.
        v: Tangent vectors at `x`, `[..., dim]`.
        k: Curvature `[...]`.

    Returns:
        The tangent vectors `(λx / λy) gyration(y, -x, v)`, as `[..., dim]`.
    """
    return gyration(y, -x, v, k) * (gap(dot(y, y), k) / gap(dot(x, x), k))


@rowwise
def parallel_transport0(y: Vector, v: Vector, k: Scalar) -> Vector:
    """Carries a tangent vector from the origin to `y`.

    Args:
        y: Points `[..., dim]`.
        v: Tangent vectors at the origin, `[..., dim]`.
        k: Curvature `[...]`.

    Returns:
        The tangent vectors `2v / λy`, as `[..., dim]`.
    """
    return v * gap(dot(y, y), k)


@rowwise
def parallel_transport0back(x: Vector, v: Vector, k: Scalar) -> Vector:
    """Carries a tangent vector from `x` to the origin.

    Args:
        x: Points `[..., dim]`.
        v: Tangent vectors at `x`, `[..., dim]`.
        k: Curvature `[...]`.

    Returns:
        The tangent vectors `λx v / 2`, as `[..., dim]`.
    """
    return v * (1 / gap(dot(x, x), k))
