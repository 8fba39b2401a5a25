"""SGD and Adam for trees that mix manifold points with Euclidean parameters."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from camml_jax.optim import learned, rules
from camml_jax.optim.learned import Placement
from camml_jax.optim.rules import Moments, Rule
from camml_jax.optim.spaces import spaces_of, widen


class RiemannianState(NamedTuple):
    count: Array  # type: ignore[assignment]
    momentum: Any
    squares: Any
    placements: dict[int, Placement] | None = None  # only where curvature is learned


def _riemannian(
    learning_rate: optax.ScalarOrSchedule, curvature: Any, rule: Rule, has_squares: bool
) -> optax.GradientTransformation:
    def init(params: Any) -> RiemannianState:
        placements = {i: learned.start(space) for i, space in spaces_of(curvature, params).items()}
        wide = jax.tree.map(widen, params)
        return RiemannianState(
            jnp.zeros((), jnp.int32),
            optax.tree.zeros_like(wide),
            optax.tree.zeros_like(wide) if has_squares else None,
            placements if callable(curvature) else None,
        )

    def update(
        grads: Any, state: RiemannianState, params: Any = None
    ) -> tuple[Any, RiemannianState]:
        if params is None:
            raise ValueError(
                "a Riemannian optimiser needs `params`: call update(grads, state, params)"
            )
        stored = [jnp.asarray(leaf) for leaf in jax.tree.leaves(params)]
        rebuild = functools.partial(jax.tree.unflatten, jax.tree.structure(params))
        spaces, last = spaces_of(curvature, params), state.placements or {}
        grads = [widen(grad) for grad in jax.tree.leaves(grads)]
        squares = jax.tree.leaves(state.squares) if has_squares else [None] * len(stored)
        moments = dict(enumerate(map(Moments, jax.tree.leaves(state.momentum), squares)))
        count, rate = optax.safe_increment(state.count), rules.rate_at(learning_rate, state.count)

        points = {i: widen(stored[i]) for i in spaces}
        for i, placement in last.items():
            points[i], moments[i] = learned.catch_up(spaces[i], placement, points[i], moments[i])
        points = {i: space.project(points[i]) for i, space in spaces.items()}
        if last:
            grads = learned.total_gradients(curvature, params, points, grads)

        updates = {}
        for i, (leaf, grad) in enumerate(zip(stored, grads, strict=True)):
            if i in spaces:
                points[i], moments[i] = rules.descend(
                    rule, rate, count, spaces[i], points[i], grad, moments[i]
                )
                updates[i] = jnp.zeros_like(leaf)
            else:
                direction, moments[i] = rule(count, grad, (grad * grad.conj()).real, moments[i])
                updates[i] = (-rate * direction).astype(leaf.dtype)

        after = spaces_of(curvature, optax.apply_updates(params, rebuild(updates.values())))
        placements = {}
        for i, space in spaces.items():
            moving = moments[i].mean != 0
            if i in last:
                placements[i], k = learned.plan(space, last[i], after[i].k, moving.any())
                points[i], moments[i] = learned.move(
                    space, placements[i].placed, points[i], moments[i]
                )
                moving |= jnp.any(placements[i].placed != last[i].actual(space.k))
                space = space.at(k)
            updates[i] = rules.store(space, points[i], stored[i], moving) - stored[i]

        return rebuild(updates.values()), RiemannianState(
            count,
            rebuild(m.mean for m in moments.values()),
            rebuild(m.squares for m in moments.values()) if has_squares else None,
            placements if callable(curvature) else None,
        )

    return optax.GradientTransformation(init, update)


def riemannian_sgd(
    learning_rate: optax.ScalarOrSchedule, curvature: Any, momentum: float = 0.0
) -> optax.GradientTransformation:
    """Gradient descent along geodesics, with momentum carried by parallel transport.

    With the Riemannian gradient `g`, a step is `m ← momentum · m + g`, then
    `x ← expmap(x, -learning_rate · m)`. Leaves that are not points follow `optax.sgd`.

    Args:
        learning_rate: A number, or a function of the step count.
        curvature: Which leaves are points, as for `riemannian_adam`.
        momentum: The share of the last direction that is kept.

    Returns:
        An optax transformation, to be put last in a chain. Its `update` needs `params`.

    Raises:
        ValueError: From `init` and `update`, as for `riemannian_adam`.
    """
    return _riemannian(learning_rate, curvature, rules.sgd(momentum), has_squares=False)


def riemannian_adam(
    learning_rate: optax.ScalarOrSchedule,
    curvature: Any,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
) -> optax.GradientTransformation:
    """Adam along geodesics, with one second moment for each point and factor.

    With the Riemannian gradient `g`, a step is `m ← b1 m + (1 - b1) g`,
    `v ← b2 v + (1 - b2) ⟨g, g⟩ₓ`, then `x ← expmap(x, -learning_rate · m̂ / (√v̂ + eps))`, where
    the hats undo the bias of the start. Leaves that are not points follow `optax.adam`. Moments
    are kept in float32 at least, whatever the parameters' dtype.

    Args:
        learning_rate: About the distance that a point moves in a step. It is a number, or a
            function of the step count.
        curvature: A tree that mirrors the curved part of the parameters, such as
            `{"table": -1.0}`. Each entry is a `k` that broadcasts against the leading axes of
            the points `[..., dim]`, an `OnProduct` or an `OnHyperboloid`.
            A function of the parameters, such as `lambda p: {"table": p["k"]}`, lets `k` be
            learned. Points then move with it, keeping their distance from the origin, and the
            gradient of `k` accounts for that move.
        b1: The decay of the mean gradient.
        b2: The decay of the mean squared norm.
        eps: Keeps the step finite where the gradient vanishes.

    Returns:
        An optax transformation, to be put last in a chain, because its updates are displacements
        along geodesics. Its `update` needs `params`.

    Raises:
        ValueError: From `init` and `update`, if `curvature` names a leaf that does not exist, or
            reads one that a mask or partition hides.
    """
    return _riemannian(learning_rate, curvature, rules.adam(b1, b2, eps), has_squares=True)
