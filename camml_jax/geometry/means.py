"""Averages of sets of points. A set runs along the first axis."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from camml_jax.geometry.maps import logmap
from camml_jax.geometry.metric import dist, lambda_x, spread_ratio
from camml_jax.geometry.operation import prepare, widen
from camml_jax.geometry.scalars import at_least, dot, eps, keep_inside, positive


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


def _midpoint(
    xs: Array,
    weights: Array,
    k: Array,
    add_up: Callable[[Array], Array] = lambda terms: terms.sum(0),
    hand_out: Callable[[Array], Array] = lambda totals: totals,
) -> Array:
    # The mean on the hyperboloid or sphere, renormalised. Writing its squared length through
    # the points' spread avoids a cancellation near the ball's edge.
    pull = weights * lambda_x(xs, k)
    total = jnp.where(add_up(pull) == 0, 2, add_up(pull))
    centre = add_up(pull[..., None] * xs) / total[..., None]
    offsets = xs - hand_out(centre)
    length = jnp.sqrt(positive(1 - k * total * add_up(pull * dot(offsets, offsets))))
    inverse = 1 / at_least(total - 1 + length, eps(total))
    shrink = keep_inside(jnp.where(k < 0, 2 * length * inverse, 1))
    return centre * (total * inverse * shrink)[..., None]


@jax.jit
def weighted_midpoint(xs: ArrayLike, weights: ArrayLike | None, k: ArrayLike) -> Array:
    """Returns the gyromidpoint of `xs[n, ..., dim]`, in closed form.

    `weights` are `None`, `[n]` or `[n, ...]`, and not negative. All zero gives the origin.
    """
    points, shares, curvature, dtype = weighted_set(xs, weights, k)
    return _midpoint(points, shares, curvature).astype(dtype)


@functools.partial(jax.jit, static_argnames="segments")
def segment_midpoint(
    xs: ArrayLike, weights: ArrayLike | None, k: ArrayLike, *, ids: Array, segments: int
) -> Array:
    """Returns the `weighted_midpoint` of each segment of points, as `[segments, ..., dim]`."""
    points, shares, curvature, dtype = weighted_set(xs, weights, k)
    add_up = functools.partial(jax.ops.segment_sum, segment_ids=ids, num_segments=segments)
    totals = add_up(shares)[ids]
    shares /= jnp.where(totals == 0, 1, totals)
    return _midpoint(points, shares, curvature, add_up, lambda centres: centres[ids]).astype(dtype)


@functools.partial(jax.jit, static_argnames="max_steps")
def frechet_mean(
    xs: ArrayLike, weights: ArrayLike | None, k: ArrayLike, *, max_steps: int = 1000
) -> Array:
    """Returns the point that minimises the weighted squared distances to `xs[n, ..., dim]`.

    It iterates to rounding error, and is differentiated implicitly, in either mode. On a sphere
    the minimum is unique only if the points lie within a hemisphere.
    """
    xs, weights, k, dtype = weighted_set(xs, weights, k)
    solve = functools.partial(_frechet_mean, max_steps=max_steps)
    sets = jnp.moveaxis(xs, 0, -2), jnp.moveaxis(weights, 0, -1)
    return jnp.vectorize(solve, signature="(n,d),(n),()->(d)")(*sets, k).astype(dtype)


def _frechet_mean(xs: Array, weights: Array, k: Array, max_steps: int) -> Array:
    def residual(mean: Array) -> Array:
        return (weights[:, None] * logmap(mean, xs, k)).sum(0)

    def improve(state: tuple) -> tuple:
        # The mean is the midpoint under weights scaled by θ / sin θ.
        mean, moved, _, count = state
        better = weighted_midpoint(xs, weights * spread_ratio(mean, xs, k), k)
        return better, dist(mean, better, k), moved, count + 1

    def unsettled(state: tuple) -> Array:
        mean, moved, before, count = state
        # Steps shrink until rounding takes over.
        rounding = jnp.sqrt(eps(mean)) * lambda_x(mean, k)
        return (count < max_steps) & (moved > 0) & ((moved <= before * 0.999) | (moved > rounding))

    def iterate(_: object, start: Array) -> Array:
        far = jnp.array(jnp.inf, start.dtype)
        return lax.while_loop(unsettled, improve, (start, far, far, 0))[0]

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
        residual, lax.stop_gradient(_midpoint(xs, weights, k)), iterate, solve_linear
    )
