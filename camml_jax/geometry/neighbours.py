"""Exact nearest neighbours, found a block of pairs at a time."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from camml_jax.geometry.metric import dist2, two_sets
from camml_jax.geometry.operation import widen
from camml_jax.geometry.scalars import root

_QUERIES, _ROWS = 32, 4096  # in a block


class Neighbours(NamedTuple):
    """The rows that are nearest to each query, nearest first.

    Attributes:
        distances: Geodesic distances `[queries, count]`.
        indices: The rows' positions `[queries, count]`.
    """

    distances: Array
    indices: Array


@functools.partial(jax.jit, static_argnames="count")
def nearest_neighbours(
    queries: ArrayLike, rows: ArrayLike, k: ArrayLike, *, count: int = 1
) -> Neighbours:
    """Finds the rows that are nearest to each query, by comparing every pair.

    Memory does not grow with the number of pairs. Of equally near rows the first wins, and rows
    that hold NaN come last. The distances can be differentiated.

    Args:
        queries: Points `[n, dim]`, or `[n, factors, dim]` on a product of equal factors.
        rows: The points to search, `[m, dim]` or `[m, factors, dim]`.
        k: Curvature, a scalar or `[factors]`.
        count: How many neighbours to return. A query that is among the rows finds itself first.

    Returns:
        Distances and indices, each `[n, count]`. On a product the distance is `√Σ dist²`.

    Raises:
        ValueError: If `count` is not between 1 and `m`.
    """
    queries, rows, k = two_sets(queries, rows, k)
    factor_axes = tuple(range(2 - rows.ndim, 0))
    return search(lambda x, y: dist2(x, y, k).sum(factor_axes), queries, rows, count)


def search(
    squared_distance: Callable[[Array, Array], Array], queries: Array, rows: Array, count: int
) -> Neighbours:
    """Finds nearest neighbours under a squared distance that broadcasts over leading axes."""
    if not 1 <= count <= len(rows):
        raise ValueError(f"`count` must be from 1 to the {len(rows)} rows, not {count}")
    dtype = jnp.result_type(queries, rows, float)
    size = min(max(_ROWS, count), len(rows))

    def squares(query: Array, candidates: Array) -> Array:
        return squared_distance(widen(query.astype(dtype)), widen(candidates.astype(dtype)))

    def nearest(query: Array) -> Neighbours:
        def merge(block: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            # The last block overlaps the one before it, and skips the rows seen already.
            start = jnp.minimum(block * size, len(rows) - size)
            candidates = lax.dynamic_slice_in_dim(rows, start, size)
            found = squares(*lax.stop_gradient((query, candidates)))
            found = jnp.where(found < jnp.inf, found, jnp.finfo(found.dtype).max)
            found = jnp.where(start + jnp.arange(size) < block * size, jnp.inf, found)
            scores, places = lax.top_k(jnp.concatenate([best[0], -found]), count)
            kept = best[1][jnp.minimum(places, count - 1)]
            return scores, jnp.where(places < count, kept, start + places - count).astype(int)

        nothing = widen(jnp.full(count, -jnp.inf, dtype)), jnp.zeros(count, int)
        _, indices = lax.fori_loop(0, math.ceil(len(rows) / size), merge, nothing)
        return Neighbours(root(squares(query, rows[indices])).astype(dtype), indices)

    return lax.map(nearest, queries, batch_size=_QUERIES)
