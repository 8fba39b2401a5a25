"""The wrapped normal: a Gaussian in the tangent space, pushed through the exponential map."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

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


@functools.partial(jax.jit, static_argnames="shape")
def wrapped_normal_sample(
    key: Array, mean: ArrayLike, scale: ArrayLike, k: ArrayLike, *, shape: tuple[int, ...] = ()
) -> Array:
    """Draws reparameterised points `[*shape, ..., dim]`.

    `scale` is the standard deviation in units of distance, and broadcasts against `mean`.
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
    """Returns the log-density with respect to the Riemannian volume.

    On a sphere it sums over the tangent vectors that wind round and reach the same point.
    """
    scale, k, dtype, x, mean = _parameters(scale, k, x=x, mean=mean)
    dim, u = jnp.shape(x)[-1], lambda_x(mean, k)[..., None] * logmap(mean, x, k)
    energy, angle_squared = 0.5 * dot(u / scale, u / scale), k * dot(u, u)

    wraps = (angle_squared > eps(u))[..., None]
    turns = jnp.arange(-_WINDINGS, _WINDINGS + 1, dtype=u.dtype)
    stretch = 1 + 2 * math.pi * turns / jnp.sqrt(jnp.where(wraps, angle_squared[..., None], 1))
    stretch_squared = jnp.maximum(stretch * stretch, eps(u))
    windings = (dim - 1) / 2 * jnp.log(stretch_squared) - energy[..., None] * stretch_squared
    total = jax.nn.logsumexp(windings, axis=-1, where=wraps | (turns == 0))

    normaliser = jnp.log(scale).sum(-1) + dim / 2 * math.log(2 * math.pi)
    return (total + (dim - 1) * jnp.log(spread_ratio(mean, x, k)) - normaliser).astype(dtype)
