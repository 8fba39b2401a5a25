"""The two special functions behind every map, smooth through zero curvature.

Each is a ladder: it returns a function and its first few derivatives, and its derivative rule
climbs one rung. Autodiff therefore never sees a branch, a series or a square root of `k`. They
use only arithmetic, `sqrt`, `exp` and `log`, which vectorise on a CPU and lower to Mosaic GPU.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Ladder = tuple[Array, ...]

_SERIES_RANGE = (math.pi / 2) ** 2


def cos_sinc(t: Array) -> tuple[Array, Array]:
    """Returns `cos √t` and `sin √t / √t` (cosh and sinh for `t < 0`), up to a common factor.

    The factor is `±exp(-overshoot(t))` and counts as a constant under differentiation. It keeps
    long hyperbolic vectors from overflowing, and cancels from any ratio of equal degree.
    """
    cos, sinc = _bessel_ladder(t, 2)
    return cos, sinc


def overshoot(t: Array) -> Array:
    """Returns the logarithm of the growth that `cos_sinc` leaves out."""
    angle = jnp.sqrt(jnp.maximum(-lax.stop_gradient(t), 0))
    return jnp.maximum(angle - _largest_angle(t), 0)


def angle_ratio(cos: Array, log_scale: Array | float = 0.0) -> Array:
    """Returns `θ / sin θ` given `cos θ ≥ 0`, which is `θ / sinh θ` for `cos > 1`.

    If `cos` was shrunk by `exp(-log_scale)`, the result is enlarged by `exp(log_scale)`.
    """
    return _ratio_ladder(cos, jnp.asarray(log_scale, cos.dtype), 1)[0]


def _largest_angle(t: Array) -> float:
    # Past this angle, cosh and sinh agree to rounding.
    return 2 - math.log(jnp.finfo(t.dtype).eps) / 2


def _horner(coefficients: Sequence[float], x: Array) -> Array:
    total = coefficients[-1] * x + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        total = total * x + coefficient
    return total


def _economise(taylor: np.ndarray, radius: float, eps: float) -> list[float]:
    """Shortens a Taylor series to the fewest terms that are exact on `[-radius, radius]`."""
    powers = radius ** np.arange(len(taylor))
    chebyshev = np.polynomial.chebyshev.poly2cheb(taylor * powers)
    kept = np.polynomial.chebyshev.chebtrim(chebyshev, abs(taylor[0]) * eps / 8)
    return (np.polynomial.chebyshev.cheb2poly(kept) / powers[: len(kept)]).tolist()


@functools.cache
def _bessel_series(rung: int, eps: float) -> list[float]:
    ratios = [-1 / (2 * j * (2 * rung + 2 * j - 1)) for j in range(1, 16)]
    first = 1 / math.prod(range(2 * rung - 1, 0, -2))
    # A longer series costs little here, and keeps cos 0 and sinc 0 at exactly 1.
    return _economise(np.cumprod([first, *ratios]), _SERIES_RANGE, eps / 4)


@functools.cache
def _ratio_series(rung: int, eps: float) -> list[float]:
    taylor = np.cumprod([1.0] + [-j / (2 * j + 1) for j in range(1, 90)])
    return _economise(np.polynomial.polynomial.polyder(taylor, rung), 1.0, eps)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _bessel_ladder(t: Array, rungs: int) -> Ladder:
    """Rung `n` is `j[n-1](√t) / √t^(n-1)`, for the spherical Bessel functions `j`."""
    eps = float(jnp.finfo(t.dtype).eps)
    near, hyperbolic = jnp.abs(t) <= _SERIES_RANGE, t < -_SERIES_RANGE
    inverse = lax.rsqrt(jnp.maximum(jnp.abs(t), _SERIES_RANGE))
    angle = jnp.abs(t) * inverse

    # Whole half turns only flip the sign of every rung.
    turns = angle * (1 / math.pi)
    rest = (turns - jnp.round(turns)) * math.pi
    reduced = jnp.where(near, t, rest * rest)
    cos, sinc = (_horner(_bessel_series(rung, eps), reduced) for rung in range(2))

    grow = jnp.exp(jnp.minimum(angle, _largest_angle(t))) * 0.5
    decay = 0.25 / grow
    ladder = [
        jnp.where(hyperbolic, grow + decay, cos),
        jnp.where(near, sinc, jnp.where(hyperbolic, grow - decay, sinc * rest) * inverse),
    ]
    reciprocal = jnp.where(hyperbolic, -inverse, inverse) * inverse
    for rung in range(2, rungs):
        climbed = ((2 * rung - 3) * ladder[-1] - ladder[-2]) * reciprocal
        ladder.append(jnp.where(near, _horner(_bessel_series(rung, eps), reduced), climbed))
    return tuple(ladder)


@_bessel_ladder.defjvp
def _bessel_ladder_jvp(rungs: int, primals: Ladder, tangents: Ladder) -> tuple[Ladder, Ladder]:
    ladder, step = _bessel_ladder(primals[0], rungs + 1), tangents[0] * -0.5
    return ladder[:-1], tuple(rung * step for rung in ladder[1:])


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _ratio_ladder(cos: Array, log_scale: Array, rungs: int) -> Ladder:
    """Rung `n` is the `n`th derivative of `θ / sin θ` in `cos θ`."""
    eps = float(jnp.finfo(cos.dtype).eps)
    near, offset = cos <= 2, jnp.minimum(cos, 2) - 1
    sinh_squared = jnp.maximum(cos * cos - 1, 3)
    inverse = lax.rsqrt(sinh_squared)
    far = [(jnp.log(cos + sinh_squared * inverse) + log_scale) * inverse]
    for n in range(rungs - 1):
        below = n * n * far[n - 1] if n else -1
        far.append(((2 * n + 1) * cos * far[n] + below) * -(inverse * inverse))
    return tuple(
        jnp.where(near, _horner(_ratio_series(n, eps), offset), rung) for n, rung in enumerate(far)
    )


@_ratio_ladder.defjvp
def _ratio_ladder_jvp(rungs: int, primals: Ladder, tangents: Ladder) -> tuple[Ladder, Ladder]:
    ladder = _ratio_ladder(primals[0], primals[1], rungs + 1)
    return ladder[:-1], tuple(rung * tangents[0] for rung in ladder[1:])
