"""Attention between sequences of points, for curvatures of either sign."""

import math

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from camml_jax import geometry
from camml_jax.nn.curved import join
from camml_jax.nn.layers import as_factors


class ManifoldAttention(nn.Module):
    """Attention that scores by geodesic distance and averages by midpoints, with a head a factor.

    Queries, keys and values are `expmap0(W logmap0(x) + b)`, where each `W` mixes all factors. In
    each factor, query `i` gets the `weighted_midpoint` of the values under the weights
    `softmax(-β dist²(queryᵢ, keys))`. The sharpness `β` is learned, and starts at `√dim`.

    Attributes:
        use_bias: Whether to add `b`.
    """

    use_bias: bool = True

    @nn.compact
    def __call__(
        self,
        points: Array,
        k: ArrayLike,
        context: Array | None = None,
        *,
        mask: Array | None = None,
    ) -> Array:
        """Lets each point attend to a sequence.

        Args:
            points: The points that ask, `[..., n, factors, dim]`.
            k: Curvature, a scalar or `[factors]`.
            context: The points that answer, `[..., m, factors, dim]`. By default they are `points`.
            mask: Booleans that broadcast to `[..., n, m]`, true where attention is allowed. A
                point that may attend to nothing gives the origin.

        Returns:
            Points `[..., n, factors, dim]`.

        Raises:
            ValueError: If `points` and `context` are not sequences with the same number of axes.
        """
        points, context = (
            as_factors(points, k),
            as_factors(points if context is None else context, k),
        )
        if points.ndim < 3 or points.ndim != context.ndim:
            raise ValueError(
                "`points` and `context` must be [..., n, factors, dim] and [..., m, factors, dim], "
                f"not {points.shape} and {context.shape}"
            )
        factors, dim = points.shape[-2:]

        def mapped(source: Array, name: str) -> Array:
            dense = nn.Dense(factors * dim, self.use_bias, name=name)
            tangents = dense(join(geometry.logmap0(source, k)))
            return geometry.expmap0(tangents.reshape(*source.shape[:-2], factors, dim), k)

        # A set runs along the first axis, so keys and values are [m, ..., 1, factors, dim].
        keys, values = (
            jnp.moveaxis(mapped(context, name), -3, 0)[..., None, :, :] for name in ("key", "value")
        )
        sharpness = jnp.exp(self.param("log_sharpness", nn.initializers.zeros, (factors,)))
        scores = geometry.dist2(mapped(points, "query"), keys, k) * (-math.sqrt(dim) * sharpness)
        if mask is not None:
            pairs = jnp.broadcast_to(mask, (*scores.shape[1:-1], len(scores))) != 0
            mask = jnp.moveaxis(pairs, -1, 0)[..., None]
        return geometry.weighted_midpoint(values, nn.softmax(scores, axis=0, where=mask), k)
