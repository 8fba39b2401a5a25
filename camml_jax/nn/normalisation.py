"""Normalisation of points `[..., factors, dim]`, for curvatures of either sign."""

import math

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from camml_jax import geometry
from camml_jax.nn.curved import join
from camml_jax.nn.layers import as_factors


class ManifoldLayerNorm(nn.Module):
    """Layer normalisation of each point, in the tangent space at the origin.

    It computes `expmap0(LayerNorm(logmap0(x)) · spread / (2√dim))`, normalising over the
    coordinates of all factors together.

    Attributes:
        spread: The factors' root-mean-square distance from the origin, before training.
        epsilon: Added to the coordinates' variance.
    """

    spread: float = 0.5
    epsilon: float = 1e-6

    @nn.compact
    def __call__(self, points: Array, k: ArrayLike) -> Array:
        """Normalises each point by itself.

        Args:
            points: Points `[..., factors, dim]`.
            k: Curvature, a scalar or `[factors]`.

        Returns:
            Points `[..., factors, dim]`.
        """
        points = as_factors(points, k)
        norm = nn.LayerNorm(self.epsilon, use_fast_variance=False, name="norm")
        tangents = norm(join(geometry.logmap0(points, k))).reshape(points.shape)
        return geometry.expmap0(tangents * (self.spread / (2 * math.sqrt(points.shape[-1]))), k)


class ManifoldBatchNorm(nn.Module):
    """Batch normalisation, which moves each factor's midpoint and rescales distances from it.

    With the batch's midpoint `m` and its mean squared distance `σ²` from `m`, it computes
    `b ⊕ (s / σ) ⊗ (-m ⊕ x)` for a learned point `b` and spread `s`. As in `flax.linen.BatchNorm`,
    running averages are kept in the collection `batch_stats`, which training must make mutable.

    Attributes:
        use_running_average: Whether to use the stored statistics, as one does when testing. Give it
            either here or in the call.
        spread: The value of `s` before training.
        momentum: The share of the running averages that each batch leaves in place.
        epsilon: Added to `σ²`.
    """

    use_running_average: bool | None = None
    spread: float = 0.5
    momentum: float = 0.99
    epsilon: float = 1e-5

    @nn.compact
    def __call__(
        self,
        points: Array,
        k: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: Array | None = None,
    ) -> Array:
        """Normalises over all leading axes.

        Args:
            points: Points `[..., factors, dim]`.
            k: Curvature, a scalar or `[factors]`.
            use_running_average: See the attribute.
            mask: Booleans `[...]`, false for padding that the statistics should leave out.

        Returns:
            Points `[..., factors, dim]`.
        """
        points = as_factors(points, k)
        shape = factors, _ = points.shape[-2:]
        # Points are stored as tangent vectors at the origin, which suit any curvature.
        centre = self.variable("batch_stats", "mean", jnp.zeros, shape)
        square = self.variable("batch_stats", "var", jnp.ones, factors)
        mean, variance = geometry.expmap0(centre.value, k), square.value
        if not nn.merge_param("use_running_average", self.use_running_average, use_running_average):
            running, (mean, variance) = mean, _statistics(points, mask, k)
            if not self.is_initializing():
                rate = 1 - self.momentum
                centre.value = geometry.logmap0(geometry.geodesic(rate, running, mean, k), k)
                square.value += rate * (variance - square.value)

        scale = self.param("scale", nn.initializers.ones, (factors,))
        bias = self.param("bias", nn.initializers.zeros, shape)
        gain = self.spread * scale * lax.rsqrt(variance + self.epsilon)
        centred = geometry.parallel_transport0back(mean, geometry.logmap(mean, points, k), k)
        scaled = geometry.expmap0(centred * gain[:, None], k)
        return geometry.mobius_add(geometry.expmap0(bias, k), scaled, k)


def _statistics(points: Array, mask: Array | None, k: ArrayLike) -> tuple[Array, Array]:
    """Returns each factor's midpoint, and the mean squared distance from it."""
    counted = jnp.broadcast_to(True if mask is None else mask, points.shape[:-2]).ravel() != 0
    rows = jnp.where(counted[:, None, None], points.reshape(-1, *points.shape[-2:]), 0)
    mean = geometry.weighted_midpoint(rows, counted, k)
    squares = jnp.where(counted[:, None], geometry.dist2(mean, rows, k), 0)
    return mean, squares.sum(0) / jnp.maximum(counted.sum(), 1)
