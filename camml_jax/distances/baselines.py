"""Ways to complete a task's distances that learn nothing from other tasks."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from camml_jax.distances.learner import error
from camml_jax.distances.support import Support
from camml_jax.meta import Task

# Chosen on validation graphs, with 32 nodes.
_RANK = 0.8  # times the known pairs for each node
_MOST_RANK = 24
_RIDGE = 0.3
_DIAGONAL = 0.3  # the weight of each node's zero distance from itself


def _matrix(known: Support, values: Array | float, elsewhere: float) -> Array:
    size, (first, second) = len(known.radii), known.pairs
    blank = jnp.full((size, size), elsewhere)
    return blank.at[first, second].set(values).at[second, first].set(values)


def paths(task: Task) -> Array:
    """The error of the shortest paths through the known pairs."""

    def through(node: Array, lengths: Array) -> Array:
        return jnp.minimum(lengths, lengths[node, :, None] + lengths[node])

    direct = _matrix(task.support, task.support.distances, jnp.inf)
    return error(lax.fori_loop(0, len(direct), through, direct)[*task.query.pairs], task.query)


def low_rank(task: Task) -> Array:
    """The error of a low-rank fit to the squared distances, by alternating ridge regression."""
    known = task.support
    squares, size = known.distances**2, len(known.radii)
    rank = min(round(_RANK * len(squares) / size), _MOST_RANK)
    weights = _matrix(known, 1.0, 0.0) + _DIAGONAL * jnp.eye(size)
    targets = (_matrix(known, squares, 0.0) - squares.mean()) * weights

    def fit(factors: tuple[Array, Array], _: None) -> tuple:
        other = factors[1]
        grams = jnp.einsum("ij,ja,jb->iab", weights, other, other) + _RIDGE * jnp.eye(rank)
        return (other, jnp.linalg.solve(grams, (targets @ other)[..., None])[..., 0]), None

    start = jax.random.normal(jax.random.key(0), (size, rank))
    (left, right), _ = lax.scan(fit, (start, start), length=30)
    fitted = jnp.sqrt(jnp.maximum(squares.mean() + (left @ right.T + right @ left.T) / 2, 0))
    return error(fitted[*task.query.pairs], task.query)


def bounds(task: Task) -> Array:
    """The error of the first estimates, which weigh each pair's bounds from its triangles."""
    return error(task.query.estimates, task.query)
