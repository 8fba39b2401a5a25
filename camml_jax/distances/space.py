"""A product of constant-curvature spaces, with points in normal coordinates.

A point `[factors, dim]` is its direction from the origin times its distance. So it stays where it
is when curvature changes, and has no edge to round onto: the ball's is `14.6 / √-k` away.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from camml_jax.geometry import trig

_TINY = 1e-8  # a squared length, at a mean distance of 1


def curvature(raw: Array, low: float, high: float) -> Array:
    """Returns the curvature, between `low < 0 < high`, that a stored variable stands for.

    It is `sinh(B tanh(raw / B))`, for `B = asinh` of the bound on that side. So a step of `raw`
    adds to a small curvature and multiplies a large one, with two continuous derivatives.
    """
    bound = jnp.where(raw < 0, math.asinh(-low), math.asinh(high))
    return jnp.sinh(bound * jnp.tanh(raw / bound))


def polar(points: Array) -> tuple[Array, Array]:
    """Returns distances from the origin `[..., 1]`, and directions `[..., dim]`."""
    squared = jnp.sum(points * points, axis=-1, keepdims=True) + _TINY**2
    return jnp.sqrt(squared), points * lax.rsqrt(squared)


def spread(radii: Array, k: Array) -> Array:
    """Returns `(sin_k(r) / r)²`, the metric across the radius. Along the radius it is 1."""
    return jnp.square(trig.cos_sinc(k[:, None] * radii * radii)[1])


def distances(points: Array, pairs: Array, k: Array) -> Array:
    """Returns the distances `[m]` of `pairs[2, m]` among `points[n, factors, dim]`.

    In each factor, by the law of haversines,
    `sin_k²(d / 2) = sin_k²((r - r') / 2) + sin_k(r) sin_k(r') |u - u'|² / 4`.
    """
    radii, directions = polar(points)
    t = k[:, None] * radii * radii / 4
    cos, sinc = trig.cos_sinc(t)
    rows = jnp.concatenate([cos, sinc * radii / 2, trig.overshoot(t), directions], axis=-1)
    ends = [jnp.moveaxis(rows.at[end].get(mode="clip"), -1, 0) for end in pairs]
    (cos_x, sin_x, log_x), (cos_y, sin_y, log_y) = (end[:3] for end in ends)
    apart = jnp.square(ends[0][3:] - ends[1][3:]).sum(0)
    haversine = jnp.square(sin_x * cos_y - cos_x * sin_y) + sin_x * cos_x * sin_y * cos_y * apart
    half_cos = jnp.sqrt(jnp.maximum(1 - k * haversine, 1e-4))  # finite slopes at an antipode
    squares = 4 * jnp.maximum(haversine, 0) * jnp.square(trig.angle_ratio(half_cos, log_x + log_y))
    return jnp.sqrt(squares.sum(-1) + _TINY)
