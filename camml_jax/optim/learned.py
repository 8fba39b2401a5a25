"""Keeps points in step with a curvature that is itself being learned.

An optimiser is not told what the rest of its chain freezes. A leaf frozen earlier shows as a
gradient of exactly zero. A curvature frozen or clipped later shows at the next update, as a step
that was not taken.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from camml_jax.optim.rules import Moments
from camml_jax.optim.spaces import Space, spaces_of


class Placement(NamedTuple):
    """How the last update left one leaf of points."""

    seen: Array  # the curvature that it was given
    placed: Array  # the curvature for which it placed the points
    stepped: Array  # whether it asked for the curvature to change

    def is_held(self, k: Array) -> Array:
        return self.stepped & (k == self.seen)

    def actual(self, k: Array) -> Array:
        """Returns the curvature for which the points stand, given that it is now `k`."""
        waited = self.stepped & (self.placed == self.seen)
        return jnp.where(self.is_held(k) | waited, self.placed, k)


def move(space: Space, k: Array, x: Array, moments: Moments) -> tuple[Array, Moments]:
    """Takes points and their momentum to the curvature `k`."""
    changed = jnp.any(k != space.k)
    mean = jnp.where(changed, space.carry(x, moments.mean, k), moments.mean)
    return jnp.where(changed, space.follow(x, k), x), moments._replace(mean=mean)


def start(space: Space) -> Placement:
    # Copies, since a caller may donate both the parameters and the state.
    return Placement(space.k.copy(), space.k.copy(), jnp.zeros(space.k.shape, bool))


def catch_up(space: Space, last: Placement, x: Array, moments: Moments) -> tuple[Array, Moments]:
    """Puts right any points that were placed for a curvature that did not come about."""
    return move(space.at(last.actual(space.k)), space.k, x, moments)


def plan(space: Space, last: Placement, k: Array, is_trained: Array) -> tuple[Placement, Array]:
    """Decides where a leaf goes when its curvature is stepped to `k`.

    Returns its placement, and the curvature to expect. A frozen leaf keeps its coordinates.
    """
    expected = jnp.where(last.is_held(space.k), space.k, k)
    placed = jnp.where(is_trained, expected, space.k)
    return Placement(space.k.copy(), placed, is_trained & (k != space.k)), expected


def total_gradients(
    curvature: Any, params: Any, points: dict[int, Array], grads: list[Array]
) -> list[Array]:
    """Adds to the curvature's gradient the effect of the points that will move with it."""
    before = spaces_of(curvature, params)

    def moved(params: Any) -> dict[int, Array]:
        after = spaces_of(curvature, params)
        return {i: before[i].follow(x, after[i].k) for i, x in points.items()}

    (pulls,) = jax.vjp(moved, params)[1]({i: grads[i] for i in points})
    return [
        jnp.where(grad == 0, grad, grad + pull)
        for grad, pull in zip(grads, jax.tree.leaves(pulls), strict=True)
    ]
