"""The Euclidean parts of the image backbones."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from camml_jax.nn.convolution import convolve


def _windows(images: Array) -> Array:
    count, height, width, channels = images.shape
    even = images[:, : height // 2 * 2, : width // 2 * 2]
    return even.reshape(count, height // 2, 2, width // 2, 2, channels)


def _corners(images: Array) -> list[Array]:
    return [_windows(images)[:, :, i, :, j] for i in range(2) for j in range(2)]


@jax.custom_jvp
def max_pool(images: Array) -> Array:
    """Takes the maximum of each 2x2 window. Ties go to the first."""
    a, b, c, d = _corners(images)
    return jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))


@max_pool.defjvp
def _max_pool_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    pooled, (a, b, c, _) = max_pool(primals[0]), _corners(primals[0])
    winner = jnp.where(a == pooled, 0, jnp.where(b == pooled, 1, jnp.where(c == pooled, 2, 3)))

    # Saves one byte a window, and transposes to a single pass.
    @jax.checkpoint
    def route(winner: Array, tangent: Array) -> Array:
        corner = jnp.arange(4, dtype=winner.dtype).reshape(2, 1, 2, 1)
        return jnp.where(winner[:, :, None, :, None] == corner, _windows(tangent), 0).sum((2, 4))

    return pooled, route(winner.astype(jnp.int8), tangents[0])


def global_max_pool(images: Array) -> Array:
    """Takes each channel's maximum, as `[n, 1, 1, channels]`. Ties go to the first.

    The derivative of `jnp.max` is NaN wherever XLA computes its operand twice and rounds it apart.
    """
    pixels = jax.lax.collapse(images, 1, 3)
    is_winner = jnp.arange(pixels.shape[1])[:, None] == pixels.argmax(1, keepdims=True)
    return jnp.where(is_winner, pixels, 0).sum(1)[:, None, None]


def moments(features: Array, weights: Array | None) -> tuple[Array, Array]:
    """Each channel's mean and variance over the first `len(weights)` images, or over all."""
    weights = jnp.ones(len(features)) if weights is None else weights
    counted = features[: len(weights)].astype(jnp.promote_types(features.dtype, "float32"))
    share = (weights / jnp.maximum(weights.sum(), 1e-12)).astype(counted.dtype)[:, None]
    mean = (share * counted.mean((1, 2))).sum(0)
    return mean, jnp.maximum((share * jnp.square(counted).mean((1, 2))).sum(0) - mean * mean, 0)


class ConvNorm(nn.Module):
    """A bias-free convolution, batch normalisation without running averages, and optional pooling.

    Statistics come from the first `len(weights)` images, so that queries placed after a support
    set do not affect each other.
    """

    features: int
    size: int = 3
    pool: bool = False
    dtype: Any = None

    @nn.compact
    def __call__(self, images: Array, weights: Array | None = None) -> Array:
        shape = self.size, self.size, images.shape[-1], self.features
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape)
        scale = self.param("scale", nn.initializers.ones, (self.features,))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        # With the scale's sign moved into the kernel, normalising preserves order. So it can
        # follow pooling, on a quarter of the data.
        sign = jnp.where(scale < 0, -1, 1) if self.pool else 1
        features = convolve(images, kernel * sign, self.dtype)
        mean, variance = moments(features, weights)
        gain = scale * sign * jax.lax.rsqrt(variance + 1e-5)
        return (max_pool(features) if self.pool else features) * gain + (bias - mean * gain)
