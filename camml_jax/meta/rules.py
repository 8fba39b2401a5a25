"""Inner update rules: optax-like transformations that have meta-learned parameters."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from camml_jax.meta import trees
from camml_jax.meta.trees import PyTree, Where


class Rule(NamedTuple):
    """Turns gradients into updates, which the inner loop adds to the parameters.

    Attributes:
        update: `(learned, grads, state, params, step) -> (updates, state)`.
        init: `(key, params) -> learned`, the rule's own parameters, trained by the outer loop.
        start: `(learned, params) -> state`, made afresh for each task.
    """

    update: Callable[[PyTree, PyTree, PyTree, PyTree, Array], tuple[PyTree, PyTree]]
    init: Callable[[Array, PyTree], PyTree] = lambda key, params: ()
    start: Callable[[PyTree, PyTree], PyTree] = lambda learned, params: ()


def stateless(transform: Callable[[PyTree, PyTree], PyTree], init: Callable | None = None) -> Rule:
    """Makes a rule of `transform(learned, grads) -> updates`."""
    rule = Rule(lambda learned, grads, state, params, step: (transform(learned, grads), state))
    return rule._replace(init=init) if init else rule


def chain(*rules: Rule) -> Rule:
    """Feeds each rule's updates to the next."""

    def init(key: Array, params: PyTree) -> PyTree:
        return [rule.init(jax.random.fold_in(key, i), params) for i, rule in enumerate(rules)]

    def start(learned: PyTree, params: PyTree) -> PyTree:
        return [rule.start(own, params) for rule, own in zip(rules, learned, strict=True)]

    def update(learned: PyTree, grads: PyTree, state: PyTree, params: PyTree, step: Array) -> tuple:
        states = []
        for rule, own, before in zip(rules, learned, state, strict=True):
            grads, after = rule.update(own, grads, before, params, step)
            states.append(after)
        return grads, states

    return Rule(update, init, start)


def only(where: Where, rule: Rule) -> Rule:
    """Applies a rule to the matching leaves, as a dict by path, and passes on the others."""

    def init(key: Array, params: PyTree) -> PyTree:
        if not trees.pick(params, where):
            raise ValueError(f"no parameter matches {where!r} among {list(trees.pick(params))}")
        return rule.init(key, trees.pick(params, where))

    def update(learned: PyTree, grads: PyTree, state: PyTree, params: PyTree, step: Array) -> tuple:
        chosen = trees.pick(grads, where), state, trees.pick(params, where)
        updates, state = rule.update(learned, *chosen, step)
        return trees.put(grads, updates), state

    return Rule(
        update, init, lambda learned, params: rule.start(learned, trees.pick(params, where))
    )


def sgd(rate: float) -> Rule:
    """Plain gradient descent, which makes the learner MAML."""
    return stateless(lambda _, grads: jax.tree.map(lambda g: -rate * g, grads))


def adapt_only(where: Where) -> Rule:
    """Zeroes the other leaves' updates. With the head alone adapting, this is ANIL."""
    return only(trees.excluding(where), stateless(lambda _, grads: optax.tree.zeros_like(grads)))


def clip(max_norm: float) -> Rule:
    """Limits the global norm. Unlike optax's, it has finite derivatives at a zero gradient."""

    def transform(_: PyTree, grads: PyTree) -> PyTree:
        squared = optax.tree.norm(grads, squared=True) / max_norm**2
        return optax.tree.scale(jax.lax.rsqrt(jnp.maximum(squared, 1)), grads)

    return stateless(transform)


def scale_after(steps: int, factor: float, decay: float = 1.0) -> Rule:
    """Scales the steps after the first few, such as those that meta-training never took.

    The first of them is scaled by `factor`, and each later one by `decay` more.
    """

    def update(learned: PyTree, grads: PyTree, state: PyTree, params: PyTree, step: Array) -> tuple:
        later = factor * decay ** jnp.maximum(step - steps, 0)
        return optax.tree.scale(jnp.where(step < steps, 1.0, later), grads), state

    return Rule(update)


def from_optax(transformation: optax.GradientTransformation) -> Rule:
    return Rule(
        lambda learned, grads, state, params, step: transformation.update(grads, state, params),
        start=lambda learned, params: transformation.init(params),
    )


def adam(rate: float, b1: float = 0.9, b2: float = 0.999) -> Rule:
    """Adam, with its epsilon under the root so that a zero gradient can be differentiated."""
    return from_optax(optax.adam(rate, b1, b2, eps=0.0, eps_root=1e-12))


def scale_per_parameter() -> Rule:
    """Meta-SGD's learned rate for each parameter, kept positive, as a factor that starts at 1."""
    return stateless(
        lambda logs, grads: jax.tree.map(lambda log, g: jnp.exp(log) * g, logs, grads),
        lambda key, params: optax.tree.zeros_like(params),
    )


def scale_per_step(steps: int) -> Rule:
    """MAML++'s learned rate for each tensor and step. Later steps reuse the last one's."""

    def update(logs: Array, grads: PyTree, state: PyTree, params: PyTree, step: Array) -> tuple:
        factors, (leaves, tree) = (
            jnp.exp(jnp.take(logs, step, axis=0, mode="clip")),
            jax.tree.flatten(grads),
        )
        return jax.tree.unflatten(
            tree, [f * g for f, g in zip(factors, leaves, strict=True)]
        ), state

    return Rule(update, lambda key, params: jnp.zeros((steps, len(jax.tree.leaves(params)))))


def meta_curvature() -> Rule:
    """Meta-Curvature: learned matrices multiply a gradient along its outputs, inputs and filter."""

    def factored(array: Array) -> Array:
        return array.reshape(-1, *array.shape[-2:]) if array.ndim > 2 else array

    def init(key: Array, params: PyTree) -> PyTree:
        # Stored as differences from the identity. Vectors take one factor an element.
        return jax.tree.map(
            lambda p: [jnp.zeros((n, n)) for n in factored(p).shape] if p.ndim > 1 else [0 * p],
            params,
        )

    def precondition(grad: Array, matrices: list[Array]) -> Array:
        if grad.ndim < 2:
            return grad + matrices[0] * grad
        result = factored(grad)
        for axis, matrix in enumerate(matrices):
            if len(matrix) == result.shape[axis]:  # a head gains a row for each class
                result += jnp.moveaxis(jnp.tensordot(matrix, result, (1, axis)), 0, axis)
        return result.reshape(grad.shape)

    return stateless(lambda matrices, grads: jax.tree.map(precondition, grads, matrices), init)
