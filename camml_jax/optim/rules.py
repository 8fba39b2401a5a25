"""The arithmetic of SGD and Adam, which the dense and sparse optimisers share."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from camml_jax.optim.spaces import Space


class Moments(NamedTuple):
    mean: Array
    squares: Array | None  # one for each point's factor


# (count, gradient, its squared norm, moments) -> (direction, moments)
Rule = Callable[[Array, Array, Array, Moments], tuple[Array, Moments]]


def sgd(momentum: float) -> Rule:
    def rule(count: Array, grad: Array, squared: Array, moments: Moments) -> tuple[Array, Moments]:
        trace = momentum * moments.mean + grad
        return trace, Moments(trace, None)

    return rule


def adam(b1: float, b2: float, eps: float) -> Rule:
    def rule(count: Array, grad: Array, squared: Array, moments: Moments) -> tuple[Array, Moments]:
        assert moments.squares is not None
        mean = b1 * moments.mean + (1 - b1) * grad
        squares = b2 * moments.squares + (1 - b2) * squared
        size = jnp.sqrt(optax.tree.bias_correction(squares, b2, count))
        return optax.tree.bias_correction(mean, b1, count) / (size + eps), Moments(mean, squares)

    return rule


def rate_at(learning_rate: optax.ScalarOrSchedule, count: Array) -> Array:
    return learning_rate(count) if callable(learning_rate) else learning_rate  # type: ignore[return-value]


def descend(
    rule: Rule, rate: Array, count: Array, space: Space, x: Array, grad: Array, moments: Moments
) -> tuple[Array, Moments]:
    """Steps along a geodesic. Returns the new points, and the moments transported to them."""
    grad = space.gradient(x, grad)
    direction, moments = rule(count, grad, space.squared_norm(x, grad), moments)
    y = space.expmap(x, (-rate * direction).astype(x.dtype))
    return y, moments._replace(mean=space.transport(x, y, moments.mean))


def store(space: Space, y: Array, stored: Array, moving: Array) -> Array:
    """Rounds `y` to the dtype of `stored`, on the manifold. Resting points keep every bit."""
    return jnp.where(space.stays(stored, moving), stored, space.project(y.astype(stored.dtype)))
