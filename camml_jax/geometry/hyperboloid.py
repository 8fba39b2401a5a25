"""Hyperbolic space in the hyperboloid (Lorentz) model.

A point is `[..., 1 + dim]`: its time coordinate `x₀ > 0`, then its space coordinates `xₛ`. With
the Lorentz product `⟨x, y⟩ₗ = ⟨xₛ, yₛ⟩ - x₀y₀`, points satisfy `⟨x, x⟩ₗ = 1 / k`, and tangent
vectors at `x` satisfy `⟨x, v⟩ₗ = 0`. Below, `θ` is `√-k` times a distance.

The functions read only the space coordinates of points and tangent vectors, and derive the time
coordinate from them. So rounding, or a change of `k`, never takes a point off the hyperboloid.

Names and arguments are those of `camml_jax.geometry`. The curvature `k` must be negative: any other
raises a `ValueError`, or gives NaN if it is traced and so cannot be inspected.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from camml_jax.geometry import lorentz, trig
from camml_jax.geometry.chart import returns_points
from camml_jax.geometry.lorentz import Ambient, on_space_coordinates
from camml_jax.geometry.means import weighted_set, weighted_sum
from camml_jax.geometry.metric import lambda_x, pairwise
from camml_jax.geometry.operation import Scalar, Vector, prepare, rowwise, widen
from camml_jax.geometry.scalars import arc_ratio, arsin_ratio, dot, eps, keep_inside, root

__all__ = [
    "change_curvature",
    "dist",
    "dist0",
    "dist2",
    "egrad2rgrad",
    "expmap",
    "expmap0",
    "from_ball",
    "geodesic",
    "inner",
    "is_on_manifold",
    "lift",
    "logmap",
    "logmap0",
    "norm",
    "pairwise_dist",
    "parallel_transport",
    "parallel_transport0",
    "parallel_transport0back",
    "project",
    "project_tangent",
    "retr",
    "to_ball",
    "weighted_midpoint",
]


@on_space_coordinates
def project(x: Vector, k: Scalar) -> Ambient:
    """Puts points on the hyperboloid by replacing their time coordinate.

    Args:
        x: Vectors `[..., 1 + dim]`.
        k: Negative curvature `[...]`.

    Returns:
        The points `(√(|xₛ|² - 1 / k), xₛ)`, as `[..., 1 + dim]`.
    """
    return lorentz.point(x, k)


@on_space_coordinates
def project_tangent(x: Vector, v: Vector, k: Scalar) -> Ambient:
    """Makes vectors tangent at `x` by replacing their time coordinate.

    Args:
        x: Points `[..., 1 + dim]`.
        v: Vectors `[..., 1 + dim]`.
        k: Negative curvature `[...]`.

    Returns:
        The tangent vectors `(⟨xₛ, vₛ⟩ / x₀, vₛ)`, as `[..., 1 + dim]`.
    """
    return lorentz.tangent(x, v, k)


def lift(space: ArrayLike, k: ArrayLike) -> Array:
    """Returns the points that have the given space coordinates.

    Args:
        space: Any vectors `[..., dim]`. Zero gives the origin.
        k: Negative curvature `[...]`.

    Returns:
        The points `(√(|space|² - 1 / k), space)`, as `[..., 1 + dim]`.
    """
    space = prepare({"space": space}, {"k": k})[0]["space"]
    return project(jnp.concatenate([jnp.zeros_like(space[..., :1]), space], axis=-1), k)


def is_on_manifold(x: ArrayLike, k: ArrayLike) -> Scalar:
    """Tests whether points lie on the hyperboloid.

    Args:
        x: Vectors `[..., 1 + dim]`.
        k: Negative curvature `[...]`.

    Returns:
        Booleans `[...]`: whether `x` is finite and `x₀` is `√(|xₛ|² - 1 / k)` to half its digits.
    """
    x = prepare({"x": x}, {"k": k})[0]["x"]
    time = project(widen(x), k)[..., 0]
    return jnp.isfinite(time) & (jnp.abs(x[..., 0] - time) <= eps(x) ** 0.5 * time)


@jax.jit
def _from_ball(x: ArrayLike, k: ArrayLike) -> Array:
    args, dtype = prepare({"x": x}, {"k": k})
    x, k = widen(args["x"]), lorentz.negative(args["k"])
    factor = lambda_x(x, k)[..., None]
    time = (factor - 1) * lax.rsqrt(-k)[..., None]
    return jnp.concatenate([time, factor * x], axis=-1).astype(dtype)


def from_ball(x: ArrayLike, k: ArrayLike) -> Array:
    """Carries points of the Poincaré ball to the hyperboloid, keeping their distances.

    Args:
        x: Points `[..., dim]`, as in `camml_jax.geometry`.
        k: Negative curvature `[...]`.

    Returns:
        The points `((λ - 1) / √-k, λx)` with `λ = 2 / (1 + k|x|²)`, as `[..., 1 + dim]`.
    """
    lorentz.check_curvature(k)
    return _from_ball(x, k)


@rowwise
def _space_to_ball(space: Vector, k: Scalar) -> Vector:
    scale = 1 / (1 + lorentz.height(space, lorentz.negative(k)))
    return space * (scale * keep_inside(2 * scale))


@jax.jit
def _to_ball(x: ArrayLike, k: ArrayLike) -> Array:
    return _space_to_ball(prepare({"x": x}, {"k": k})[0]["x"][..., 1:], k)


@returns_points
def to_ball(x: ArrayLike, k: ArrayLike) -> Array:
    """Carries points of the hyperboloid to the Poincaré ball, undoing `from_ball`.

    Args:
        x: Points `[..., 1 + dim]`. Those too far out for the ball end just inside its edge.
        k: Negative curvature `[...]`.

    Returns:
        The points `xₛ / (1 + √-k x₀)`, as `[..., dim]`.
    """
    lorentz.check_curvature(k)
    return _to_ball(x, k)


@on_space_coordinates
def inner(x: Vector, u: Vector, v: Vector, k: Scalar) -> Scalar:
    """Returns the inner product of two tangent vectors.

    Args:
        x: Points `[..., 1 + dim]`.
        u: Tangent vectors at `x`, `[..., 1 + dim]`.
        v: Tangent vectors at `x`, `[..., 1 + dim]`.
        k: Negative curvature `[...]`.

    Returns:
        `⟨u, v⟩ₗ`, as `[...]`.
    """
    return lorentz.metric(x, u, v, k)


@on_space_coordinates
def norm(x: Vector, u: Vector, k: Scalar) -> Scalar:
    """Returns the length of a tangent vector.

    Args:
        x: Points `[..., 1 + dim]`.
        u: Tangent vectors at `x`, `[..., 1 + dim]`.
        k: Negative curvature `[...]`.

    Returns:
        `√⟨u, u⟩ₗ`, as `[...]`.
    """
    return root(lorentz.metric(x, u, u, k))


@on_space_coordinates
def _egrad2rgrad(x: Vector, grad: Vector, by_time: Scalar, k: Scalar) -> Ambient:
    radial = dot(x, grad) + lorentz.point(x, k).time * by_time
    return lorentz.tangent(x, grad - (k * radial) * x, k)


def egrad2rgrad(x: ArrayLike, grad: ArrayLike, k: ArrayLike) -> Vector:
    """Turns a Euclidean gradient into the Riemannian one.

    Args:
        x: Points `[..., 1 + dim]`.
        grad: A function's gradient at `x`, `[..., 1 + dim]`. Its time coordinate counts.
        k: Negative curvature `[...]`.

    Returns:
        The tangent vectors `h - k⟨x, h⟩ₗ x` with `h = (-grad₀, gradₛ)`, as `[..., 1 + dim]`.
    """
    grad = prepare({"x": x, "grad": grad}, {"k": k})[0]["grad"]
    return _egrad2rgrad(x, grad, grad[..., 0], k)


@on_space_coordinates
def dist(x: Vector, y: Vector, k: Scalar) -> Scalar:
    """Returns the geodesic distance. Its gradient is zero where the points coincide.

    Args:
        x: Points `[..., 1 + dim]`.
        y: Points `[..., 1 + dim]`.
        k: Negative curvature `[...]`.

    Returns:
        `arcosh(k⟨x, y⟩ₗ) / √-k`, as `[...]`.
    """
    half = lorentz.half_chord(x, y, k)
    return root(2 * half) * arsin_ratio(1 - 0.5 * k * half)


@on_space_coordinates
def dist2(x: Vector, y: Vector, k: Scalar) -> Scalar:
    """Returns the squared distance, which unlike `dist` is smooth where the points coincide.

    Args:
        x: Points `[..., 1 + dim]`.
        y: Points `[..., 1 + dim]`.
        k: Negative curvature `[...]`.

    Returns:
        `dist(x, y, k)²`, as `[...]`.
    """
    return _squared_arc(lorentz.half_chord(x, y, k), k)


def _squared_arc(half_chord: Scalar, k: Scalar) -> Scalar:
    return 2 * half_chord * jnp.square(arsin_ratio(1 - 0.5 * k * half_chord))


@on_space_coordinates
def dist0(x: Vector, k: Scalar) -> Scalar:
    """Returns the distance from the origin, which is the point `(1 / √-k, 0, ..., 0)`.

    Args:
        x: Points `[..., 1 + dim]`.
        k: Negative curvature `[...]`.

    Returns:
        `arsinh(√-k |xₛ|) / √-k`, as `[...]`.
    """
    return root(dot(x, x)) * trig.angle_ratio(lorentz.height(x, k))


def pairwise_dist(x: ArrayLike, y: ArrayLike, k: ArrayLike) -> Scalar:
    """Returns the distance between every point of one set and every point of another.

    Args:
        x: Points `[n, ..., 1 + dim]`.
        y: Points `[m, ..., 1 + dim]`.
        k: Negative curvature `[...]`.

    Returns:
        Distances `[n, m, ...]`.
    """
    lorentz.check_curvature(k)
    return pairwise(dist, x, y, k)


@on_space_coordinates
def expmap(x: Vector, v: Vector, k: Scalar) -> Ambient:
    """Follows the geodesic from `x` with velocity `v` for unit time.

    Args:
        x: Points `[..., 1 + dim]`.
        v: Tangent vectors at `x`, `[..., 1 + dim]`.
        k: Negative curvature `[...]`.

    Returns:
        The points `cosh θ · x + (sinh θ / θ) v` with `θ = √-k norm(x, v)`, as `[..., 1 + dim]`.
    """
    t = k * lorentz.metric(x, v, v, k)
    cos, sinc = trig.cos_sinc(t)
    return lorentz.stretched_point(x + (sinc / cos) * v, cos, trig.overshoot(t), k)


@on_space_coordinates
def expmap0(v: Vector, k: Scalar) -> Ambient:
    """Follows the geodesic from the origin with velocity `v` for unit time.

    Args:
        v: Tangent vectors at the origin, `[..., 1 + dim]`, whose time coordinate is zero.
        k: Negative curvature `[...]`.

    Returns:
        The points `(cosh θ / √-k, (sinh θ / θ) vₛ)` with `θ = √-k |vₛ|`, as `[..., 1 + dim]`.
    """
    t = k * dot(v, v)
    return lorentz.stretched_point(v, trig.cos_sinc(t)[1], trig.overshoot(t), k)


@on_space_coordinates
def logmap(x: Vector, y: Vector, k: Scalar) -> Ambient:
    """Returns the velocity at `x` that reaches `y` in unit time.

    Args:
        x: Points `[..., 1 + dim]`.
        y: Points `[..., 1 + dim]`.
        k: Negative curvature `[...]`.

    Returns:
        The tangent vectors `(θ / sinh θ) (y - cosh θ · x)`, as `[..., 1 + dim]`.
    """
    rise = -k * lorentz.half_chord(x, y, k)
    ratio = arc_ratio(1 + 0.5 * rise)
    return lorentz.tangent(x, ratio * (y - x) - (ratio * rise) * x, k)


@on_space_coordinates
def logmap0(y: Vector, k: Scalar) -> Ambient:
    """Returns the velocity at the origin that reaches `y` in unit time.

    Args:
        y: Points `[..., 1 + dim]`.
        k: Negative curvature `[...]`.

    Returns:
        The tangent vectors `(0, dist0(y) yₛ / |yₛ|)`, as `[..., 1 + dim]`.
    """
    return Ambient(0 * k, y * trig.angle_ratio(lorentz.height(y, k)))


@on_space_coordinates
def retr(x: Vector, v: Vector, k: Scalar) -> Ambient:
    """Takes a cheap step that agrees with `expmap` to first order.

    Args:
        x: Points `[..., 1 + dim]`.
        v: Tangent vectors at `x`, `[..., 1 + dim]`.
        k: Negative curvature `[...]`.

    Returns:
        The points `project(x + v)`, as `[..., 1 + dim]`.
    """
    return lorentz.point(x + v, k)


@on_space_coordinates
def geodesic(t: Scalar, x: Vector, y: Vector, k: Scalar) -> Ambient:
    """Returns the point a fraction `t` of the way from `x` to `y`.

    Args:
        t: Fractions `[...]`, which may lie outside 0 to 1.
        x: Points `[..., 1 + dim]`.
        y: Points `[..., 1 + dim]`.
        k: Negative curvature `[...]`.

    Returns:
        The points `(sinh((1 - t)θ) x + sinh(tθ) y) / sinh θ`, as `[..., 1 + dim]`.
    """
    half = lorentz.half_chord(x, y, k)
    square, ratio = k * _squared_arc(half, k), arc_ratio(1 - 0.5 * k * half)
    of_x, of_y = (s * ratio * lorentz.sinh_ratio(s * s * square) for s in (1 - t, t))
    return lorentz.point(of_x * x + of_y * y, k)


@on_space_coordinates
def change_curvature(x: Vector, k_from: Scalar, k_to: Scalar) -> Ambient:
    """Moves points to another curvature, keeping their direction and distance from the origin.

    Args:
        x: Points `[..., 1 + dim]`.
        k_from: Their negative curvature `[...]`.
        k_to: The new negative curvature `[...]`.

    Returns:
        The points `expmap0(logmap0(x, k_from), k_to)`, as `[..., 1 + dim]`.
    """
    ratio = trig.angle_ratio(lorentz.height(x, k_from))
    t = k_to * ratio * dot(x, x) * ratio
    return lorentz.stretched_point(x, ratio * trig.cos_sinc(t)[1], trig.overshoot(t), k_to)


@on_space_coordinates
def parallel_transport(x: Vector, y: Vector, v: Vector, k: Scalar) -> Ambient:
    """Carries a tangent vector from `x` to `y` along the geodesic.

    Args:
        x: Points `[..., 1 + dim]`.
        y: Points `[..., 1 + dim]`.
        v: Tangent vectors at `x`, `[..., 1 + dim]`.
        k: Negative curvature `[...]`.

    Returns:
        The tangent vectors `v - k⟨y, v⟩ₗ (x + y) / (1 + cosh θ)`, as `[..., 1 + dim]`.
    """
    # ⟨y, v⟩ₗ is the inner product at x of v with y - cosh θ · x.
    rise, xv = -k * lorentz.half_chord(x, y, k), dot(x, v)
    scale, share = 1 / (1 - k * dot(x, x)), 1 / (2 + rise)
    p, q = lorentz.sideways(x, y, k), lorentz.across(x, v, k)
    along = scale * (share * dot(y - x, v) - (share * rise) * xv)
    along += share * lorentz.wedges(x, p, q, -k * scale)
    return lorentz.tangent(y, v - (k * along) * (x + y), k)


@on_space_coordinates
def parallel_transport0(y: Vector, v: Vector, k: Scalar) -> Ambient:
    """Carries a tangent vector from the origin to `y`.

    Args:
        y: Points `[..., 1 + dim]`.
        v: Tangent vectors at the origin, `[..., 1 + dim]`.
        k: Negative curvature `[...]`.

    Returns:
        Tangent vectors `[..., 1 + dim]` with the space part `vₛ - k⟨yₛ, vₛ⟩ yₛ / (1 + √-k y₀)`.
    """
    yv = dot(y, v)
    return Ambient(jnp.sqrt(-k) * yv, v - (k * yv / (1 + lorentz.height(y, k))) * y)


@on_space_coordinates
def parallel_transport0back(x: Vector, v: Vector, k: Scalar) -> Ambient:
    """Carries a tangent vector from `x` to the origin.

    Args:
        x: Points `[..., 1 + dim]`.
        v: Tangent vectors at `x`, `[..., 1 + dim]`.
        k: Negative curvature `[...]`.

    Returns:
        The tangent vectors `(0, vₛ - √-k v₀ xₛ / (1 + √-k x₀))`, as `[..., 1 + dim]`.
    """
    height = lorentz.height(x, k)
    return Ambient(0 * k, v + (k * dot(x, v) / (height * (1 + height))) * x)


@on_space_coordinates
def _rise(x: Vector, y: Vector, k: Scalar) -> Scalar:
    return -k * lorentz.half_chord(x, y, k)


@on_space_coordinates
def _normalise(mean: Vector, rise: Scalar, k: Scalar) -> Ambient:
    # This is k⟨Σ w x, Σ w x⟩ₗ, from the mean of cosh θ - 1 about the point above the mean.
    length_squared = 1 + 2 * rise + jnp.square(rise / lorentz.height(mean, k))
    return lorentz.point(mean * lax.rsqrt(length_squared), k)


@jax.jit
def _weighted_midpoint(xs: ArrayLike, weights: ArrayLike | None, k: ArrayLike) -> Array:
    points, shares, k, dtype = weighted_set(xs, weights, k)
    mean = weighted_sum(shares, points)
    rise = weighted_sum(shares, _rise(mean, points, k)[..., None])[..., 0]
    return _normalise(mean, rise, k).astype(dtype)


def weighted_midpoint(xs: ArrayLike, weights: ArrayLike | None, k: ArrayLike) -> Array:
    """Returns the Lorentzian centroid, which is the same point as the ball's midpoint.

    Args:
        xs: Points `[n, ..., 1 + dim]`.
        weights: `None` for equal weights, or `[n]` or `[n, ...]`, and not negative. If all are
            zero, the result is the origin.
        k: Negative curvature `[...]`.

    Returns:
        The points `m / √(k⟨m, m⟩ₗ)` with `m = Σ w x`, as `[..., 1 + dim]`.
    """
    lorentz.check_curvature(k)
    return _weighted_midpoint(xs, weights, k)
