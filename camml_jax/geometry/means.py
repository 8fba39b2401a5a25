"""Averages of sets of points. A set runs along the first axis."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from camml_jax.geometry.chart import returns_points, to_chart
from camml_jax.geometry.maps import expmap, logmap
from camml_jax.geometry.metric import dist2, lambda_x, norm
from camml_jax.geometry.mobius import mobius_sum
from camml_jax.geometry.operation import Scalar, Vector, prepare, rowwise, widen
from camml_jax.geometry.scalars import arc_ratio, at_least, dot, eps, positive

_RESTARTS = 64  # for a Fréchet mean on a sphere that cannot be shown to be the best


def weighted_set(xs: ArrayLike, weights: ArrayLike | None, k: ArrayLike) -> tuple:
    """Returns points, weights that sum to 1 (or are all 0), curvature and the result's dtype."""
    xs, weights = jnp.asarray(xs), jnp.asarray(1.0 if weights is None else weights)
    if xs.ndim < 2:
        raise ValueError(f"`xs` must have shape [n, ..., dim], not {xs.shape}")
    for name, array, most in ("weights", weights, xs.ndim - 1), ("k", jnp.asarray(k), xs.ndim - 2):
        if array.ndim > most:
            raise ValueError(f"`{name}` has shape {array.shape}, too many axes for `xs` {xs.shape}")
    weights = jnp.expand_dims(weights, range(weights.ndim, xs.ndim - 1))
    args, dtype = prepare({"xs": xs}, {"weights": weights, "k": k})
    weights = jnp.broadcast_to(args["weights"], (len(xs), *weights.shape[1:]))
    total = weights.sum(0)
    return widen(args["xs"]), weights / jnp.where(total == 0, 1, total), args["k"], dtype


@rowwise
def _squared_offset(x: Vector, centre: Vector) -> Scalar:
    return dot(x - centre, x - centre)


@rowwise
def _mean_length(space: Vector, total: Scalar, spread: Scalar, k: Scalar) -> Scalar:
    # Going by the points' spread avoids a cancellation near the ball's edge. For points spread
    # round a sphere, it is the plain sum of squares that does not cancel.
    square = 1 - k * total * spread
    plain = (total - 1) * (total - 1) + k * dot(space, space)
    return jnp.sqrt(positive(jnp.where(square < 0.5, plain, square)))


def weighted_sum(weights: Array, xs: Array) -> Array:
    """Sums `weights[n, ...] · xs[n, ..., dim]` over the first axis."""
    if weights.shape == xs.shape[:-1]:
        return (weights[..., None] * xs).sum(0)
    # Where points share weights, or weights share points, a matrix product is far faster.
    return jnp.einsum("n...,n...d->...d", weights, xs, precision=lax.Precision.HIGHEST)


def _sum(terms: Array) -> Array:
    return terms.sum(0)


def _midpoint(
    xs: Array,
    weights: Array,
    k: Array,
    add_up: Callable[[Array], Array] = _sum,
    hand_out: Callable[[Array], Array] = lambda totals: totals,
) -> Array:
    # The mean on the hyperboloid or sphere is (space, total - 1), which is then renormalised.
    conformal = lambda_x(xs, k)
    pull = weights * conformal
    total = jnp.where(add_up(pull) == 0, 2, add_up(pull))
    space = weighted_sum(pull, xs) if add_up is _sum else add_up(pull[..., None] * xs)
    spread = add_up(pull * _squared_offset(xs, hand_out(space / total[..., None])))
    length = _mean_length(space, total, spread, k)
    tie = length < 16 * eps(length)

    def break_ties(_: Array, xs: Array, pull: Array, conformal: Array, k: Array) -> Array:
        # The origin, less its parts along the points, is half way between antipodes.
        space = add_up((pull * (1 - conformal))[..., None] * xs)
        height = k * add_up(pull * conformal * dot(xs, xs))
        length = jnp.sqrt(at_least(height * height + k * dot(space, space), eps(k) ** 3))
        return to_chart(space, height, length, k)

    midpoint = to_chart(space, total - 1, length, k)
    constants = lax.stop_gradient((midpoint, xs, pull, conformal, k))
    between = lax.cond(tie.any(), break_ties, lambda midpoint, *_: midpoint, *constants)
    return jnp.where(tie[..., None], between, midpoint)


@returns_points
@jax.jit
def weighted_midpoint(xs: ArrayLike, weights: ArrayLike | None, k: ArrayLike) -> Array:
    """Returns the gyromidpoint, an average of a set of points that has a closed form.

    It is the mean of the points on the sphere or hyperboloid, scaled back onto it, and so minimises
    their squared chords. If points on a sphere balance exactly, every point does that, and one is
    chosen that is half way between antipodes.

    Args:
        xs: Points `[n, ..., dim]`.
        weights: `None` for equal weights, or `[n]` or `[n, ...]`, and not negative. If all are
            zero, the result is the origin.
        k: Curvature `[...]`.

    Returns:
        Points `[..., dim]`: `s / (h + √(h² + k|s|²))`, with `s = Σ w λx x` and `h = Σ w (λx - 1)`.
    """
    points, shares, curvature, dtype = weighted_set(xs, weights, k)
    return _midpoint(points, shares, curvature).astype(dtype)


@returns_points
@functools.partial(jax.jit, static_argnames="segments")
def segment_midpoint(
    xs: ArrayLike, weights: ArrayLike | None, k: ArrayLike, *, ids: Array, segments: int
) -> Array:
    """Returns the `weighted_midpoint` of each segment of a set, such as each node's neighbours.

    Args:
        xs: Points `[n, ..., dim]`.
        weights: `None` for equal weights, or `[n]` or `[n, ...]`, and not negative. If all are
            zero, the result is the origin.
        k: Curvature `[...]`.
        ids: Each point's segment, as integers `[n]`. A point whose id is out of range is left out.
        segments: The number of segments, which must be known when compiling.

    Returns:
        Points `[segments, ..., dim]`. An empty segment gives the origin.
    """
    points, shares, curvature, dtype = weighted_set(xs, weights, k)
    add_up = functools.partial(jax.ops.segment_sum, segment_ids=ids, num_segments=segments)
    totals = add_up(shares)[ids]
    shares /= jnp.where(totals == 0, 1, totals)
    return _midpoint(points, shares, curvature, add_up, lambda centres: centres[ids]).astype(dtype)


@returns_points
@functools.partial(jax.jit, static_argnames="max_steps")
def frechet_mean(
    xs: ArrayLike, weights: ArrayLike | None, k: ArrayLike, *, max_steps: int = 1000
) -> Array:
    """Returns the point that minimises the weighted squared distances to a set of points.

    It iterates to rounding error, and is differentiated implicitly, in either mode. Points spread
    round a sphere can have several local minima. Unless the first one found is provably the best,
    the result is the best from 64 further starts.

    Args:
        xs: Points `[n, ..., dim]`.
        weights: `None` for equal weights, or `[n]` or `[n, ...]`, and not negative. If all are
            zero, the result is the origin.
        k: Curvature `[...]`.
        max_steps: The most steps to take from one start.

    Returns:
        The points `argmin Σ w dist²`, as `[..., dim]`.
    """
    xs, weights, k, dtype = weighted_set(xs, weights, k)
    solve = functools.partial(_frechet_mean, max_steps=max_steps)
    sets = jnp.moveaxis(xs, 0, -2), jnp.moveaxis(weights, 0, -1)
    return jnp.vectorize(solve, signature="(n,d),(n),()->(d)")(*sets, k).astype(dtype)


@rowwise
def _stiffness(x: Vector, y: Vector, k: Scalar) -> Scalar:
    """`θ cot θ`, the second derivative of half the squared distance across the geodesic."""
    half_cos_squared = mobius_sum(-x, y, k).cos_squared
    return arc_ratio(half_cos_squared) * (2 * half_cos_squared - 1)


def _slope(mean: Array, xs: Array, weights: Array, k: Array) -> Array:
    return (weights[:, None] * logmap(mean, xs, k)).sum(0)


class _Descent(NamedTuple):
    mean: Array
    velocity: Array  # in units of distance
    stiffness: Array
    slope: Array  # the length of the last plain step
    shrinking: Array
    steps: int


def _descend(start: Array, xs: Array, weights: Array, k: Array, max_steps: int) -> _Descent:
    """Finds a local minimum."""

    def improve(state: _Descent) -> _Descent:
        # The Hessian lies between 1 and the stiffness, so the plain step cannot overshoot.
        mean, conformal = state.mean, lambda_x(state.mean, k)
        stiffness = (weights * _stiffness(mean, xs, k)).sum()
        step = _slope(mean, xs, weights, k) * (conformal / jnp.maximum(stiffness, 1))
        slope = jnp.sqrt(dot(step, step))
        # Points near each other's antipodes make a shallow valley, which needs momentum.
        crawling = (k > 0) & (slope > 0.9 * state.slope) & (dot(step, state.velocity) > 0)
        velocity = step + jnp.where(crawling, 0.95, 0) * state.velocity
        mean = expmap(mean, velocity / conformal, k)
        return _Descent(mean, velocity, stiffness, slope, slope < state.slope, state.steps + 1)

    def unsettled(state: _Descent) -> Array:
        # Steps shrink until rounding takes over.
        rounding = 8 * eps(k) * (1 + norm(state.mean, state.mean, k))
        moving = (state.slope > 0) & (state.shrinking | (state.slope > rounding))
        return moving & (state.steps < max_steps)

    far = jnp.array(jnp.inf, start.dtype)
    return lax.while_loop(unsettled, improve, _Descent(start, 0 * start, far, far, far > 0, 0))


def _search(start: Array, xs: Array, weights: Array, k: Array, max_steps: int) -> Array:
    """Descends from `start`, and then from all over a sphere unless the best is already found."""
    rays = np.random.default_rng(0).normal(size=(_RESTARTS, len(start) + 1))
    on_unit_sphere = rays[:, 1:] / (np.linalg.norm(rays, axis=1) + rays[:, 0])[:, None]
    starts = jnp.vstack([start, on_unit_sphere.astype(start.dtype) * lax.rsqrt(positive(k))])

    def attempt(state: tuple) -> tuple:
        best, least, _, count = state
        mean, _, stiffness, *_ = _descend(starts[count], xs, weights, k, max_steps)
        cost = (weights * dist2(mean, xs, k)).sum()
        # θ² is convex in cos θ, so a minimum with no negative stiffness is the global one.
        doubtful = stiffness < -16 * eps(cost)
        better = (count == 0) | (cost < least)
        return jnp.where(better, mean, best), jnp.minimum(cost, least), doubtful, count + 1

    state = start, jnp.array(jnp.inf, start.dtype), True, 0
    return lax.while_loop(lambda state: state[2] & (state[3] < len(starts)), attempt, state)[0]


def _frechet_mean(xs: Array, weights: Array, k: Array, max_steps: int) -> Array:
    def solve_linear(linear: Callable, value: Array) -> Array:
        # `linear` is minus the Hessian. The damping matters only where the mean is not unique.
        from jax.scipy.sparse.linalg import cg  # SciPy would slow down the import

        # Alone, `cg` cannot be transposed here: its starting guess depends on `value`.
        return -lax.custom_linear_solve(
            lambda v: eps(v) * v - linear(v),
            value,
            lambda hessian, b: cg(hessian, b, tol=eps(b))[0],
            symmetric=True,
        )

    return lax.custom_root(
        lambda mean: _slope(mean, xs, weights, k),
        lax.stop_gradient(_midpoint(xs, weights, k)),
        lambda _, start: _search(start, xs, weights, k, max_steps),
        solve_linear,
    )
