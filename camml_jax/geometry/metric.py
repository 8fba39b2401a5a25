"""The Riemannian metric, and the distances that it defines."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from camml_jax.geometry.mobius import measured_cos_squared, mobius_sum
from camml_jax.geometry.operation import Operation, Scalar, Vector, prepare, rowwise, with_kernel
from camml_jax.geometry.scalars import arc_ratio, arsin_ratio, artan_ratio, dot, gap, root

_PAIRWISE_BLOCK = 2**20  # elements of differences in flight


@rowwise
def lambda_x(x: Vector, k: Scalar) -> Scalar:
    """Returns the conformal factor, by which lengths at `x` exceed Euclidean ones.

    Args:
        x: Points `[..., dim]`.
        k: Curvature `[...]`.

    Returns:
        `λx = 2 / (1 + k|x|²)`, as `[...]`.
    """
    return 2 / gap(dot(x, x), k)


@rowwise
def inner(x: Vector, u: Vector, v: Vector, k: Scalar) -> Scalar:
    """Returns the inner product of two tangent vectors.

    Args:
        x: Points `[..., dim]`.
        u: Tangent vectors at `x`, `[..., dim]`.
        v: Tangent vectors at `x`, `[..., dim]`.
        k: Curvature `[...]`.

    Returns:
        `λx² ⟨u, v⟩`, as `[...]`.
    """
    return jnp.square(lambda_x(x, k)) * dot(u, v)


@rowwise
def norm(x: Vector, u: Vector, k: Scalar) -> Scalar:
    """Returns the length of a tangent vector. Its gradient is zero at the zero vector.

    Args:
        x: Points `[..., dim]`.
        u: Tangent vectors at `x`, `[..., dim]`.
        k: Curvature `[...]`.

    Returns:
        `λx |u|`, as `[...]`.
    """
    return lambda_x(x, k) * root(dot(u, u))


@rowwise
def egrad2rgrad(x: Vector, grad: Vector, k: Scalar) -> Vector:
    """Turns a Euclidean gradient into the Riemannian one.

    Args:
        x: Points `[..., dim]`.
        grad: A function's gradient at `x`, `[..., dim]`.
        k: Curvature `[...]`.

    Returns:
        The tangent vectors `grad / λx²`, as `[..., dim]`.
    """
    return grad * jnp.square(0.5 * gap(dot(x, x), k))


def _chord_and_ratio(x: Vector, y: Vector, k: Scalar) -> tuple[Scalar, Scalar]:
    """Returns the squared chord between two points, and the ratio of the arc to the chord."""
    parts = mobius_sum(-x, y, k)
    return 4 * parts.sum_squared / (parts.gap_x * parts.gap_y), arsin_ratio(parts.cos_squared)


@with_kernel
def dist(x: Vector, y: Vector, k: Scalar) -> Scalar:
    """Returns the geodesic distance, which is `2|x - y|` at zero curvature.

    Its gradient is zero where the points coincide.

    Args:
        x: Points `[..., dim]`.
        y: Points `[..., dim]`.
        k: Curvature `[...]`.
        implementation: `"auto"` picks the faster of `"xla"` and the `"pallas"` kernel.

    Returns:
        `2 artan_k(|-x ⊕ y|)`, as `[...]`.
    """
    chord_squared, ratio = _chord_and_ratio(x, y, k)
    return root(chord_squared) * ratio


@rowwise
def dist2(x: Vector, y: Vector, k: Scalar) -> Scalar:
    """Returns the squared distance, which unlike `dist` is smooth where the points coincide.

    Args:
        x: Points `[..., dim]`.
        y: Points `[..., dim]`.
        k: Curvature `[...]`.

    Returns:
        `dist(x, y, k)²`, as `[...]`.
    """
    chord_squared, ratio = _chord_and_ratio(x, y, k)
    return chord_squared * ratio * ratio


@rowwise
def dist0(x: Vector, k: Scalar) -> Scalar:
    """Returns the distance from the origin.

    Args:
        x: Points `[..., dim]`.
        k: Curvature `[...]`.

    Returns:
        `2 artan_k(|x|)`, as `[...]`.
    """
    xx = dot(x, x)
    return 2 * root(xx) * artan_ratio(xx, k)


@rowwise
def dist2_0(x: Vector, k: Scalar) -> Scalar:
    """Returns the squared distance from the origin, which unlike `dist0` is smooth there.

    Args:
        x: Points `[..., dim]`.
        k: Curvature `[...]`.

    Returns:
        `dist0(x, k)²`, as `[...]`.
    """
    xx = dot(x, x)
    return 4 * xx * jnp.square(artan_ratio(xx, k))


@rowwise
def spread_ratio(x: Vector, y: Vector, k: Scalar) -> Scalar:
    """Returns `θ / sin θ`: how much closer geodesics from `x` run at `y` than in flat space."""
    return arc_ratio(measured_cos_squared(mobius_sum(-x, y, k)))


def pairwise_dist(x: ArrayLike, y: ArrayLike, k: ArrayLike) -> Scalar:
    """Returns the distance between every point of one set and every point of another.

    It takes differences a block at a time. So near neighbours keep their digits, and no `[n, m,
    dim]` array is stored, in the backward pass either.

    Args:
        x: Points `[n, ..., dim]`.
        y: Points `[m, ..., dim]`.
        k: Curvature `[...]`.

    Returns:
        Distances `[n, m, ...]`, whose entry `[i, j]` is `dist(x[i], y[j], k)`.
    """
    return pairwise(dist, x, y, k)


def pairwise_dist2(x: ArrayLike, y: ArrayLike, k: ArrayLike) -> Scalar:
    """Returns the squares of `pairwise_dist`, which are smooth where points coincide.

    Args:
        x: Points `[n, ..., dim]`.
        y: Points `[m, ..., dim]`.
        k: Curvature `[...]`.

    Returns:
        Squared distances `[n, m, ...]`, whose entry `[i, j]` is `dist2(x[i], y[j], k)`.
    """
    return pairwise(dist2, x, y, k)


def two_sets(x: ArrayLike, y: ArrayLike, k: ArrayLike) -> tuple[Array, Array, Array]:
    """Checks that `x` and `y` are sets of points of the same space, and returns arrays."""
    x, y, k = jnp.asarray(x), jnp.asarray(y), jnp.asarray(k)
    if x.ndim < 2 or x.ndim != y.ndim:
        raise ValueError(
            f"the sets must be [n, ..., dim] and [m, ..., dim], not {x.shape} and {y.shape}"
        )
    if k.ndim > x.ndim - 2:
        raise ValueError(
            f"`k` has shape {k.shape}, but the points' factor axes are {x.shape[1:-1]}"
        )
    prepare({"x": x[:, None], "y": y}, {"k": k})
    return x, y, k


@functools.partial(jax.jit, static_argnums=0)
def pairwise(distance: Operation, x: ArrayLike, y: ArrayLike, k: ArrayLike) -> Array:
    """Applies a distance to all pairs, a block at a time."""
    x, y, k = two_sets(x, y, k)
    block = max(_PAIRWISE_BLOCK // max(math.prod(y.shape), 1), 1)
    if len(x) <= block:
        return distance(x[:, None], y, k)
    return lax.map(lambda point: distance(point, y, k), x, batch_size=block)
