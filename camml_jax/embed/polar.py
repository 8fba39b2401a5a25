"""Points in polar coordinates, the distances between them, and Adam in those coordinates.

A branch at distance `r` from the origin of a hyperbolic space must turn by about `exp(-r/2)` to
pass a neighbour, which is a walk of `exp(r/2)`. Steps of a fixed length are slow to do that. So
the radius and the direction are trained apart, each with steps of its own size.

Nodes run along the last axis, where a CPU vectorises, and every factor is padded with zeros to
the width of the widest.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from camml_jax.geometry import trig

# In units of 1/√-k. Further out, a point would round onto the ball's edge in float32.
FURTHEST = 14.0
_LARGEST_BEND = 10.0  # |k| up to 11,000, at a mean distance of 1
_LEAST_BEND = 1e-4
_B1 = 0.9
_DAMPING = 0.4


class Polar(NamedTuple):
    """What is trained."""

    direction: Array  # [factors, width, nodes], of unit length
    radius: Array  # [factors, nodes]
    bend: Array  # [factors]: asinh k, so that steps in k are relative once it is large


class Points(NamedTuple):
    """Stereographic coordinates, with the factor that they cannot resolve near the edge."""

    x: Array  # [factors, width, ...]
    stretch: Array  # [factors, ...]: 1 / (1 + k|x|²)
    k: Array  # [factors]

    def take(self, nodes: Array) -> "Points":
        return Points(self.x[:, :, nodes], self.stretch[:, nodes], self.k)


class Rates(NamedTuple):
    """Adam's largest steps, and its memory."""

    radius: float
    turn: float
    bend: float
    b2: float

    def times(self, factor: float) -> "Rates":
        return Rates(factor * self.radius, factor * self.turn, factor * self.bend, self.b2)


class Descent(NamedTuple):
    """Parameters, with Adam's moments and the limits of their curvature."""

    params: Polar
    mean: Polar
    squares: Polar  # a direction has one for all of its coordinates
    bounds: Array  # [2, factors], of the bend


def padded(points: np.ndarray, dims: Sequence[int]) -> np.ndarray:
    """Turns `[nodes, dim]` into `[factors, width, nodes]`."""
    result = np.zeros((len(dims), max(dims), len(points)), points.dtype)
    result[np.arange(max(dims)) < np.array(dims)[:, None]] = points.T
    return result


def from_tangent(vectors: np.ndarray, dims: Sequence[int], k: ArrayLike) -> Polar:
    """Places each node as far from the origin, in each factor, as its vector is long."""
    vectors = padded(vectors.astype(np.float32), dims)
    radius = np.linalg.norm(vectors, axis=1)
    bend = np.arcsinh(k).astype(np.float32)
    return Polar(*map(jnp.asarray, (vectors / radius[:, None], radius, bend)))


def curvatures(params: Polar) -> np.ndarray:
    return np.sinh(np.asarray(params.bend, np.float64)) + 0.0  # never -0.0


def coordinates(params: Polar, dims: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Returns stereographic points `[nodes, dim]` and their curvatures, in float64."""
    direction, radius = np.array(params.direction, np.float64), np.array(params.radius, np.float64)
    k = curvatures(params)
    for factor, (half, root) in enumerate(zip(radius / 2, np.sqrt(np.abs(k)), strict=True)):
        if root:
            half = (np.tanh if k[factor] < 0 else np.tan)(half * root) / root
        direction[factor] *= half / np.linalg.norm(direction[factor], axis=0)
    return direction[np.arange(max(dims)) < np.array(dims)[:, None]].T.copy(), k


def rounded(params: Polar, dims: Sequence[int]) -> Points:
    """Returns the points as `coordinates` gives them, so that scores are those of the result."""
    points, k = coordinates(params, dims)
    x = padded(points, dims)
    stretch = 1 / (1 + k[:, None] * np.einsum("fwn,fwn->fn", x, x))
    return Points(*(jnp.asarray(array, jnp.float32) for array in (x, stretch, k)))


def _total(terms: Array) -> Array:
    """Sums over each factor's coordinates, in a form that XLA fuses with what surrounds it."""
    return functools.reduce(jnp.add, jnp.unstack(terms, axis=1))


def _radial(radius: Array, bend: Array) -> tuple[Array, Array, Array]:
    """Returns each point's stereographic length and stretch, and the curvatures."""
    k, half = jnp.sinh(bend), radius / 2
    cos, sinc = trig.cos_sinc(k[:, None] * half * half)
    cos = jnp.where(jnp.abs(cos) < 1e-4, 1e-4, cos)  # a sphere's far pole is at infinity
    return half * sinc / cos, cos * cos, k


def place(params: Polar) -> Points:
    length, stretch, k = _radial(params.radius, params.bend)
    return Points(params.direction * length[:, None], stretch, k)


def _pull_back(params: Polar, grads: Points) -> Polar:
    """Takes gradients back through `place`, to directions that stay of unit length."""
    (length, _, _), pull_back = jax.vjp(_radial, params.radius, params.bend)
    along = _total(grads.x * params.direction) / _total(params.direction**2)
    across = (grads.x - along[:, None] * params.direction) * length[:, None]
    return Polar(across, *pull_back((along, grads.stretch, grads.k)))


@jax.custom_vjp
def _squared_gaps(x: Array, y: Array) -> Array:
    """Returns `|x - y|²` as `[factors, rows, columns]`. Only `y` has a gradient.

    Near the ball's edge the value needs differences, but its gradient can be a matrix product.
    """
    pairs = zip(jnp.unstack(x, axis=1), jnp.unstack(y, axis=1), strict=True)
    return functools.reduce(jnp.add, (jnp.square(a[:, :, None] - b[:, None]) for a, b in pairs))


def _squared_gaps_backward(saved: tuple[Array, Array], weights: Array) -> tuple[None, Array]:
    x, y = saved
    with_ones = jnp.concatenate([x, jnp.ones_like(x[:, :1])], axis=1)
    sums = jnp.matmul(with_ones, weights, precision="highest")
    return None, 2 * (y * sums[:, -1:] - sums[:, :-1])


_squared_gaps.defvjp(lambda x, y: (_squared_gaps(x, y), (x, y)), _squared_gaps_backward)


def half_chords(rows: Points, columns: Points) -> Array:
    """Returns each factor's squared half chord, `[factors, rows, columns]`. `rows` is constant."""
    rows = lax.stop_gradient(rows)
    return _squared_gaps(rows.x, columns.x) * (rows.stretch[:, :, None] * columns.stretch[:, None])


def _arc(sin_squared: Array) -> tuple[Array, Array]:
    """Returns `θ / sin θ` and `cos θ`, short of the antipode, where the slope is infinite."""
    cos = jnp.sqrt(jnp.maximum(1 - sin_squared, 1e-6))
    return trig.angle_ratio(cos), cos


@jax.custom_jvp
def _squared_arcs(chords: Array, k: Array) -> Array:
    return 4 * chords * jnp.square(_arc(k * chords)[0])


@_squared_arcs.defjvp
def _squared_arcs_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    # Both slopes follow from the value, which halves the special functions to evaluate.
    chords, k = primals
    sin_squared = k * chords
    (ratio, cos), flat = _arc(sin_squared), jnp.abs(sin_squared) < 1e-3
    slope = 4 * ratio / cos
    bending = jnp.where(flat, 4 / 3, (slope - 4 * ratio * ratio) / jnp.where(flat, 1, sin_squared))
    return 4 * chords * ratio * ratio, slope * tangents[0] + bending * chords * chords * tangents[1]


def distance(chords: Array, k: Array) -> Array:
    """Returns the product distance, given squared half chords `[factors, ...]`."""
    squares = _squared_arcs(chords, k.reshape(-1, *[1] * (chords.ndim - 1)))
    return jnp.sqrt(squares.sum(0) + 1e-20)


def order(chords: Array, k: Array) -> Array:
    """Returns positive numbers in the order of the distances, at the least cost."""
    return chords[0] if len(chords) == 1 else distance(chords, k)


def remoteness(rows: Points, columns: Points) -> Array:
    """Returns `order` for all pairs, `[rows, columns]`."""
    return order(half_chords(rows, columns), columns.k)


def begin(params: Polar, signs: Sequence[float] | None) -> Descent:
    """Starts a descent, in which each curvature keeps its sign if `signs` are given."""
    if signs is None:
        bounds = np.outer([-_LARGEST_BEND, _LARGEST_BEND], np.ones(len(params.bend)))
    else:
        bounds = np.sort(np.outer([_LEAST_BEND, _LARGEST_BEND], signs), axis=0)
    squares = params._replace(direction=params.radius[:, None])
    mean, squares = jax.tree.map(jnp.zeros_like, (params, squares))
    return Descent(params, mean, squares, jnp.asarray(bounds, jnp.float32))


def _root(bend: Array) -> Array:
    """Returns `√-k` as a column, which is nearly zero unless the factor is hyperbolic."""
    return jnp.sqrt(jnp.maximum(-jnp.sinh(bend), 1e-12))[:, None]


def progress(now: Array, steps: Array) -> Array:
    return ((now + 0.5) / steps).astype(jnp.float32)


def _gradients(descent: Descent, pulls: Points) -> Polar:
    params, grads = descent.params, _pull_back(descent.params, pulls)
    # A point that presses on the limit must come in as k falls. Blind to that, k would run away.
    outward = descent.mean.radius * params.radius < 0
    pressing = outward & (jnp.abs(params.radius) * _root(params.bend) > FURTHEST - 0.3)
    pressure = jnp.sum(jnp.where(pressing, grads.radius * params.radius, 0), axis=1)
    return grads._replace(
        bend=grads.bend - pressure / (2 * jnp.tanh(jnp.minimum(params.bend, -1e-6)))
    )


def descend(descent: Descent, pulls: Points, now: Array, steps: Array, rates: Rates) -> Descent:
    """Takes one step of Adam, at a rate that warms up and then falls to zero at `steps`.

    `pulls` is the gradient with respect to `place(descent.params)`.
    """
    params, grads = descent.params, _gradients(descent, pulls)
    squared = Polar(_total(grads.direction**2)[:, None], grads.radius**2, grads.bend**2)
    mean = jax.tree.map(lambda m, g: _B1 * m + (1 - _B1) * g, descent.mean, grads)
    squares = jax.tree.map(lambda v, g: rates.b2 * v + (1 - rates.b2) * g, descent.squares, squared)
    done, seen = progress(now, steps), 1 - rates.b2 ** (now + 1).astype(jnp.float32)
    rate = jnp.minimum(20 * done, 1) * (1 - done) * jnp.sqrt(seen)
    size = jax.tree.map(lambda v: rate / (jnp.sqrt(v) + 1e-12), squares)

    # Curvature waits for the points to spread, or it would only ever fall, to spread them.
    bend = params.bend - jnp.where(done > 0.1, rates.bend * size.bend * mean.bend, 0)
    bend = jnp.clip(bend, *descent.bounds)
    root = _root(bend)
    radius = params.radius - rates.radius / jnp.maximum(root / 10, 1) * size.radius * mean.radius
    radius = jnp.clip(radius, -FURTHEST / root, FURTHEST / root)
    turn = rates.turn * jnp.exp(-_DAMPING * root * jnp.abs(radius)) / (jnp.abs(radius) + 0.1)
    direction = params.direction - mean.direction * (turn[:, None] * size.direction)
    direction *= 1 / jnp.sqrt(_total(direction**2))[:, None]
    return Descent(Polar(direction, radius, bend), mean, squares, descent.bounds)
