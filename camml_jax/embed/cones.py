"""A hierarchy's starting layout, in which every branch is a cone within its parent's.

In hyperbolic space, a node at distance `r` from the origin is nearer than the origin is to all that
lies within about `2 exp(-r/2)` radians of it. So larger branches start further in.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from camml_jax.embed import graphs, polar

_ROOM = 1.5  # added to every radius but a root's, which narrows the cones


def nested(above: sparse.csr_array, dims: Sequence[int], seed: int) -> np.ndarray:
    """Returns tangent vectors `[nodes, dim]`, given the links from each node to all above it."""
    rng, factors = np.random.default_rng(seed), []
    for dim in dims:
        direction, width = (dim == 2 and _sectors(above, rng)) or _scattered(above, dim, rng)
        radius = _ROOM * (np.diff(above.indptr) > 0) - 2 * np.log(width)
        radius = np.clip(radius, 0.01, polar.FURTHEST - 1)
        factors.append(direction * (radius / np.linalg.norm(direction, axis=1))[:, None])
    return np.concatenate(factors, axis=1)


def _scattered(
    above: sparse.csr_array, dim: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Turns each branch from its ancestors at random, which seldom collides in many dimensions."""
    size = above.sum(0) + 1
    width = np.sqrt(size / size.max()).astype(np.float32)
    # A lone root sits at the origin, and has no direction to hand down.
    turns = np.where(width < 1, width, 1e-6)[:, None] * rng.standard_normal((len(size), dim), "f")
    return above @ turns + turns, width


def _sectors(
    above: sparse.csr_array, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray] | None:
    """Shares out the circle, since in a plane branches cannot pass each other."""
    parents = graphs.lowest_ancestors(above)
    (children,) = np.nonzero(parents >= 0)
    forest = sparse.csr_array(
        (np.ones(len(children), bool), (children, parents[children])), above.shape
    )
    if (tree := graphs.closure(forest)) is None:
        return None
    size, order = tree.sum(0) + 1, np.lexsort((rng.random(len(parents)), parents))
    before = np.cumsum(size[order]) - size[order]
    offset = np.empty(len(parents))
    offset[order] = 0.5 + before - before[np.searchsorted(parents[order], parents[order])]
    angle = 2 * np.pi * (tree @ offset + offset + size / 2) / len(size)
    return np.c_[np.cos(angle), np.sin(angle)], np.sin(np.pi / 2 * size / len(size))
