"""Per-row quantities that the formulas share, and every guard that keeps them finite.

Names such as `xx` and `xy` are Euclidean inner products.
"""

import jax.numpy as jnp
from jax import Array, lax

from camml_jax.geometry import trig

EDGE_MARGIN = 16  # results keep `1 + k|x|²` at this many epsilons or more


def dot(a: Array, b: Array) -> Array:
    return jnp.sum(a * b, axis=-1)


def eps(like: Array) -> float:
    return float(jnp.finfo(like.dtype).eps)


def at_least(value: Array, floor: Array | float) -> Array:
    """`maximum`, with a cheaper derivative. A NaN passes through."""
    return jnp.where(value < floor, floor, value)


def positive(value: Array) -> Array:
    """Guards a square that vanishes at an antipode or at the chart's point at infinity."""
    return at_least(value, eps(value) ** 2)


def root(square: Array) -> Array:
    """A square root whose derivatives at zero are zero."""
    zero = square <= 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, square)))


def gap(xx: Array, k: Array) -> Array:
    """`1 + k|x|²`, which is `2 / λ` and vanishes on the ball's edge."""
    return at_least(1 + k * xx, eps(xx))


def keep_inside(result_gap: Array) -> Array:
    """A factor just under 1 that stops a result from rounding onto the ball's edge."""
    shortfall = EDGE_MARGIN * eps(result_gap) - lax.stop_gradient(result_gap)
    return 1 - 0.5 * jnp.maximum(shortfall, 0)


def tan_ratio(vv: Array, k: Array) -> Array:
    """`tan_k(|v|) / |v|`."""
    cos, sinc = trig.cos_sinc(k * vv)
    secant = 1 / jnp.where(jnp.abs(cos) < eps(cos), eps(cos), cos)
    return sinc * secant * keep_inside(secant * secant)


def artan_ratio(xx: Array, k: Array) -> Array:
    """`artan_k(|x|) / |x|`."""
    cos = lax.rsqrt(gap(xx, k))
    return trig.angle_ratio(cos) * cos


def arsin_ratio(cos_squared: Array) -> Array:
    """`θ / sin θ` given `cos²θ`."""
    return trig.angle_ratio(jnp.sqrt(positive(cos_squared)))


def arc_ratio(half_cos_squared: Array, log_scale: Array | float = 0.0) -> Array:
    """`θ / sin θ` given `cos²(θ/2)`, which reaches the antipode."""
    square = positive(half_cos_squared)
    secant = lax.rsqrt(square)
    return trig.angle_ratio(square * secant, log_scale) * secant
