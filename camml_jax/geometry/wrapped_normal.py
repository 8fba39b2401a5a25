"""The wrapped normal: a Gaussian in the tangent space, pushed through the exponential map."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from camml_jax.geometry.chart import returns_points
from camml_jax.geometry.maps import expmap, logmap
from camml_jax.geometry.metric import lambda_x, spread_ratio
from camml_jax.geometry.operation import Scalar, prepare, widen
from camml_jax.geometry.scalars import dot, eps

_WINDINGS = 4  # each way round a sphere


def _parameters(scale: ArrayLike, k: ArrayLike, **points: ArrayLike) -> tuple:
    scale, dim = jnp.atleast_1d(jnp.asarray(scale)), jnp.shape(points["mean"])[-1:]
    args, dtype = prepare(points, {"k": k})
    scale = jnp.broadcast_to(scale, scale.shape[:-1] + dim) if scale.shape[-1] == 1 else scale
    prepare(points | {"scale": scale}, {"k": k})
    return scale.astype(args["k"].dtype), args["k"], dtype, *(widen(args[name]) for name in points)


@returns_points
@functools.partial(jax.jit, static_argnames="shape")
def wrapped_normal_sample(
    key: Array, mean: ArrayLike, scale: ArrayLike, k: ArrayLike, *, shape: tuple[int, ...] = ()
) -> Array:
    """Draws points from a wrapped normal. They can be differentiated in its parameters.

    Args:
        key: A random key for the standard normal noise.
        mean: The distribution's centre, `[..., dim]`.
        scale: Standard deviations in units of distance: a scalar, `[..., 1]` or `[..., dim]`.
        k: Curvature `[...]`.
        shape: The leading axes of independent draws.

    Returns:
        The points `expmap(mean, scale · noise / λmean)`, as `[*shape, ..., dim]`.
    """
    scale, k, dtype, mean = _parameters(scale, k, mean=mean)
    step = scale / lambda_x(mean, k)[..., None]
    return expmap(mean, step * jax.random.normal(key, shape + step.shape, step.dtype), k).astype(
        dtype
    )


@jax.jit
def wrapped_normal_log_prob(
    x: ArrayLike, mean: ArrayLike, scale: ArrayLike, k: ArrayLike
) -> Scalar:
    """Returns a wrapped normal's log-density, with respect to the Riemannian volume.

    On a sphere it sums over the tangent vectors that reach `x` within four windings each way.

    Args:
        x: Points `[..., dim]`.
        mean: The distribution's centre, `[..., dim]`.
        scale: Standard deviations in units of distance: a scalar, `[..., 1]` or `[..., dim]`.
        k: Curvature `[...]`.

    Returns:
        `log N(λmean logmap(mean, x); 0, scale²) + (dim - 1) log(r / sin_k(r))` with `r = dist(mean,
        x)`, as `[...]`.
    """
    scale, k, dtype, x, mean = _parameters(scale, k, x=x, mean=mean)
    dim, u = jnp.shape(x)[-1], lambda_x(mean, k)[..., None] * logmap(mean, x, k)
    energy, angle_squared = 0.5 * dot(u / scale, u / scale), k * dot(u, u)

    # Windings focus on the mean, but their derivatives in a tiny curvature would overflow.
    wraps = (angle_squared > jnp.where(jnp.greater(k, eps(u)), eps(u) ** 2, eps(u)))[..., None]
    turns = jnp.arange(-_WINDINGS, _WINDINGS + 1, dtype=u.dtype)
    stretch = 1 + 2 * math.pi * turns / jnp.sqrt(jnp.where(wraps, angle_squared[..., None], 1))
    stretch_squared = jnp.maximum(stretch * stretch, eps(u))
    windings = (dim - 1) / 2 * jnp.log(stretch_squared) - energy[..., None] * stretch_squared
    total = jax.nn.logsumexp(windings, axis=-1, where=wraps | (turns == 0))

    normaliser = jnp.log(scale).sum(-1) + dim / 2 * math.log(2 * math.pi)
    return (total + (dim - 1) * jnp.log(spread_ratio(mean, x, k)) - normaliser).astype(dtype)
