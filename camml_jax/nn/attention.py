"""Attention between sequences of points, for curvatures of either sign."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from camml_jax import geometry
from camml_jax.nn.curved import join
from camml_jax.nn.layers import as_factors

_BLOCK = 2**23  # elements of differences in flight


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

        sharpness = jnp.exp(self.param("log_sharpness", nn.initializers.zeros, (factors,)))
        queries = mapped(points, "query")
        keys, values = mapped(context, "key"), mapped(context, "value")
        batch = jnp.broadcast_shapes(points.shape[:-3], context.shape[:-3])
        pairs = *batch, points.shape[-3], context.shape[-3]
        allowed = jnp.broadcast_to(True if mask is None else mask, pairs) != 0
        return _attend(queries, keys, values, allowed, math.sqrt(dim) * sharpness, k)


def _attend(
    queries: Array, keys: Array, values: Array, allowed: Array, sharpness: Array, k: ArrayLike
) -> Array:
    """Takes the queries in blocks, because a gradient stores a difference for each pair."""
    # A set runs along the first axis, so keys and values become [m, 1, ..., factors, dim].
    keys, values = (jnp.moveaxis(x, -3, 0)[:, None] for x in (keys, values))
    queries, allowed = jnp.moveaxis(queries, -3, 0), jnp.moveaxis(allowed, -2, 0)

    def attend(block: tuple[Array, Array]) -> Array:
        scores = -sharpness * geometry.dist2(block[0], keys, k)
        weights = nn.softmax(scores, axis=0, where=jnp.moveaxis(block[1], -1, 0)[..., None])
        return geometry.weighted_midpoint(values, weights, k)

    count = len(queries)
    blocks = min(math.ceil(allowed.size * math.prod(keys.shape[-2:]) / _BLOCK), count)
    if blocks <= 1:
        return jnp.moveaxis(attend((queries, allowed)), 0, -3)
    size = math.ceil(count / blocks)
    rows = np.minimum(np.arange(math.ceil(count / size) * size), count - 1).reshape(-1, size)
    results = lax.map(jax.checkpoint(attend), (queries[rows], allowed[rows]))
    return jnp.moveaxis(lax.collapse(results, 0, 2)[:count], 0, -3)
