"""SGD and Adam for trees that mix manifold points with Euclidean parameters.

`curvature` says which leaves are points. It mirrors the parameters, or only the part of them that
is curved, with a `k` for each such leaf: `{"table": -1.0}`. A function of the parameters, such as
`lambda p: {"table": p["k"]}`, lets `k` be learned too. Points then move with it, keeping their
distance from the origin, and the gradient of `k` accounts for that move.

The updates are displacements for `optax.apply_updates`, so put these last in a chain.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from camml_jax import geometry


class OnProduct(NamedTuple):
    """The curvature of a leaf whose points lie on a product of unequal factors."""

    product: geometry.Product
    k: ArrayLike


class RiemannianState(NamedTuple):
    count: Array  # type: ignore[assignment]
    momentum: Any
    squares: Any  # Adam's second moments: one for each point's factor, repeated along it


class _Space(NamedTuple):
    apply: Callable  # (operation, *args), factor by factor
    k: Any

    def __call__(self, operation: Callable, *args: Any) -> Array:
        return self.apply(operation, *args, self.k)


def _spaces(curvature: Any, params: Any) -> list[_Space | None]:
    """Returns each leaf's space, or `None` for a Euclidean one."""
    name = functools.partial(jax.tree_util.keystr, simple=True, separator="/")
    tree = curvature(params) if callable(curvature) else curvature
    paths = [path for path, _ in jax.tree.leaves_with_path(params)]
    spaces: list[_Space | None] = [None] * len(paths)
    for prefix, k in jax.tree.leaves_with_path(tree, lambda node: isinstance(node, OnProduct)):
        below = [i for i, path in enumerate(paths) if name(path[: len(prefix)]) == name(prefix)]
        if not below:
            raise ValueError(
                f"`curvature` names {name(prefix)!r}, which is not among the parameters"
            )
        for i in below:
            on_product = isinstance(k, OnProduct)
            spaces[i] = (
                _Space(k.product.apply, k.k) if on_product else _Space(lambda f, *a: f(*a), k)
            )
    return spaces


def _squared_norm(x: Array, u: Array, k: Array) -> Array:
    return jnp.broadcast_to(geometry.inner(x, u, u, k)[..., None], x.shape)


def _follow(old: _Space, new: _Space, x: Array) -> Array:
    return new(geometry.change_curvature, x, old.k)


def _riemannian(
    learning_rate: optax.ScalarOrSchedule, curvature: Any, direction: Callable, second: bool
) -> optax.GradientTransformation:
    """`direction(count, grad, squared, momentum, squares)` gives a direction and the moments."""

    def init(params: Any) -> RiemannianState:
        _spaces(curvature, params)
        zeros = optax.tree.zeros_like
        return RiemannianState(
            jnp.zeros((), jnp.int32), zeros(params), zeros(params) if second else None
        )

    def update(
        grads: Any, state: RiemannianState, params: Any = None
    ) -> tuple[Any, RiemannianState]:
        if params is None:
            raise ValueError(
                "a Riemannian optimiser needs `params`: call update(grads, state, params)"
            )
        (leaves, tree), spaces = jax.tree.flatten(params), _spaces(curvature, params)
        rebuild = functools.partial(jax.tree.unflatten, tree)
        points = {i: space(geometry.project, leaves[i]) for i, space in enumerate(spaces) if space}
        if callable(curvature):

            def moved(params: Any) -> dict[int, Array]:
                now = _spaces(curvature, params)
                return {i: _follow(spaces[i], now[i], x) for i, x in points.items()}  # type: ignore[arg-type]

            pulls = {i: jax.tree.leaves(grads)[i] for i in points}
            grads = optax.tree.add(grads, jax.vjp(moved, params)[1](pulls)[0])

        count = optax.safe_increment(state.count)
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        steps, momenta = jax.tree.leaves(grads), jax.tree.leaves(state.momentum)
        squares = jax.tree.leaves(state.squares) if second else [None] * len(leaves)
        for i, (space, grad) in enumerate(zip(spaces, list(steps), strict=True)):
            grad = space(geometry.egrad2rgrad, points[i], grad) if space else grad
            squared = space(_squared_norm, points[i], grad) if space else grad * grad
            towards, momenta[i], squares[i] = direction(
                count, grad, squared, momenta[i], squares[i]
            )
            steps[i] = (-rate * towards).astype(leaves[i].dtype)

        after = _spaces(curvature, optax.apply_updates(params, rebuild(steps)))
        for i, x in points.items():
            old, new = spaces[i], after[i]
            assert old and new
            y = old(geometry.expmap, x, steps[i])
            momenta[i] = old(geometry.parallel_transport, x, y, momenta[i])
            if callable(curvature):
                at_origin, y = (
                    old(geometry.parallel_transport0back, y, momenta[i]),
                    _follow(old, new, y),
                )
                momenta[i] = new(geometry.parallel_transport0, y, at_origin)
            steps[i] = new(geometry.project, y) - leaves[i]
        moments = rebuild(momenta), rebuild(squares) if second else None
        return rebuild(steps), RiemannianState(count, *moments)

    return optax.GradientTransformation(init, update)


def riemannian_sgd(
    learning_rate: optax.ScalarOrSchedule, curvature: Any, momentum: float = 0.0
) -> optax.GradientTransformation:
    """Steps along geodesics, and carries the momentum by parallel transport."""

    def direction(count: Array, grad: Array, squared: Array, trace: Array, squares: None) -> tuple:
        trace = momentum * trace + grad
        return trace, trace, None

    return _riemannian(learning_rate, curvature, direction, second=False)


def riemannian_adam(
    learning_rate: optax.ScalarOrSchedule,
    curvature: Any,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
) -> optax.GradientTransformation:
    """Adam with one second moment for each point and factor. Other leaves follow `optax.adam`."""

    def direction(count: Array, grad: Array, squared: Array, mean: Array, squares: Array) -> tuple:
        mean, squares = b1 * mean + (1 - b1) * grad, b2 * squares + (1 - b2) * squared
        size = jnp.sqrt(optax.tree.bias_correction(squares, b2, count))
        return optax.tree.bias_correction(mean, b1, count) / (size + eps), mean, squares

    return _riemannian(learning_rate, curvature, direction, second=True)
