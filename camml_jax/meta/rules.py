"""Inner update rules: optax-like transformations that have meta-learned parameters."""

import zlib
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
        update: `(learned, grads, state, params, step) -> (updates, state)`, where `grads`,
            `params` and `updates` have the same structure, and `step` counts from 0.
        init: `(key, params) -> learned`, the rule's own parameters, trained by the outer loop.
        start: `(learned, params) -> state`, made afresh for each task.
    """

    update: Callable[[PyTree, PyTree, PyTree, PyTree, Array], tuple[PyTree, PyTree]]
    init: Callable[[Array, PyTree], PyTree] = lambda key, params: ()
    start: Callable[[PyTree, PyTree], PyTree] = lambda learned, params: ()


def stateless(transform: Callable[[PyTree, PyTree], PyTree], init: Callable | None = None) -> Rule:
    """Makes a rule that keeps nothing from step to step.

    Args:
        transform: `(learned, grads) -> updates`.
        init: `(key, params) -> learned`, if the rule has parameters of its own.

    Returns:
        The rule.
    """
    rule = Rule(lambda learned, grads, state, params, step: (transform(learned, grads), state))
    return rule._replace(init=init) if init else rule


def named_chain(**rules: Rule) -> Rule:
    """Feeds each rule's updates to the next, and keeps their parameters by name.

    Args:
        **rules: The rules, in the order in which they act.

    Returns:
        A rule whose parameters and state are dicts. What one member stores, and how it starts, do
        not depend on its place or on the other members.
    """

    def init(key: Array, params: PyTree) -> PyTree:
        return {
            name: rule.init(jax.random.fold_in(key, zlib.crc32(name.encode()) // 2), params)
            for name, rule in rules.items()
        }

    def start(learned: PyTree, params: PyTree) -> PyTree:
        return {name: rule.start(learned[name], params) for name, rule in rules.items()}

    def update(learned: PyTree, grads: PyTree, state: PyTree, params: PyTree, step: Array) -> tuple:
        after = {}
        for name, rule in rules.items():
            grads, after[name] = rule.update(learned[name], grads, state[name], params, step)
        return grads, after

    return Rule(update, init, start)


def chain(*rules: Rule) -> Rule:
    """Feeds each rule's updates to the next, as `optax.chain` does.

    Args:
        *rules: The rules, in the order in which they act.

    Returns:
        A rule whose parameters and state are lists, with an entry for each member.
    """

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


def _require_match(where: Where, params: PyTree) -> None:
    if not trees.pick(params, where):
        raise ValueError(f"no parameter matches {where!r} among {list(trees.pick(params))}")


def only(where: Where, rule: Rule) -> Rule:
    """Applies a rule to some leaves, and passes the others on unchanged.

    Args:
        where: A regular expression to search the leaves' paths for, or a predicate on them.
        rule: It sees the matching leaves as a dict by path.

    Returns:
        A rule whose `init` raises `ValueError` if no leaf matches.
    """

    def init(key: Array, params: PyTree) -> PyTree:
        _require_match(where, params)
        return rule.init(key, trees.pick(params, where))

    def start(learned: PyTree, params: PyTree) -> PyTree:
        return rule.start(learned, trees.pick(params, where))

    def update(learned: PyTree, grads: PyTree, state: PyTree, params: PyTree, step: Array) -> tuple:
        chosen = trees.pick(grads, where), state, trees.pick(params, where)
        updates, state = rule.update(learned, *chosen, step)
        return trees.put(grads, updates), state

    return Rule(update, init, start)


def sgd(rate: float) -> Rule:
    """Plain gradient descent, `-rate · g`, which makes the learner MAML.

    Args:
        rate: The inner learning rate.

    Returns:
        A rule that takes the step, and so ends a chain.
    """
    return stateless(lambda _, grads: jax.tree.map(lambda g: -rate * g, grads))


def adapt_only(where: Where) -> Rule:
    """Zeroes the updates of all other leaves. With the head alone adapting, this is ANIL.

    Args:
        where: A regular expression to search the leaves' paths for, or a predicate on them.

    Returns:
        A rule whose `init` raises `ValueError` if no leaf matches.
    """

    def init(key: Array, params: PyTree) -> PyTree:
        _require_match(where, params)
        return ()

    def transform(_: PyTree, grads: PyTree) -> PyTree:
        return trees.put(optax.tree.zeros_like(grads), trees.pick(grads, where))

    return stateless(transform, init)


def clip(max_norm: float) -> Rule:
    """Limits the norm over all leaves: `g / max(1, ‖g‖ / max_norm)`.

    Args:
        max_norm: The largest norm that passes unchanged.

    Returns:
        A rule that, unlike optax's, has finite derivatives at a zero gradient.
    """

    def transform(_: PyTree, grads: PyTree) -> PyTree:
        squared = optax.tree.norm(grads, squared=True) / max_norm**2
        return optax.tree.scale(jax.lax.rsqrt(jnp.maximum(squared, 1)), grads)

    return stateless(transform)


def scale_after(steps: int, factor: float, decay: float = 1.0) -> Rule:
    """Scales the steps after the first few, such as those that meta-training never took.

    Args:
        steps: How many steps are left alone.
        factor: Scales the step after those.
        decay: Scales each later step by this much more.

    Returns:
        A rule that multiplies step `t ≥ steps` by `factor · decay^(t - steps)`.
    """

    def update(learned: PyTree, grads: PyTree, state: PyTree, params: PyTree, step: Array) -> tuple:
        later = factor * decay ** jnp.maximum(step - steps, 0)
        return optax.tree.scale(jnp.where(step < steps, 1.0, later), grads), state

    return Rule(update)


def from_optax(transformation: optax.GradientTransformation) -> Rule:
    """Makes a rule of an optax transformation, whose state starts afresh for each task.

    Args:
        transformation: One that needs only the gradients and the parameters, not the loss.

    Returns:
        A rule with no learned parameters.
    """

    def update(learned: PyTree, grads: PyTree, state: PyTree, params: PyTree, step: Array) -> tuple:
        try:
            return transformation.update(grads, state, params)
        except TypeError as error:
            if "required keyword-only" not in str(error):
                raise
            raise ValueError(
                "an inner rule sees gradients but not the loss: use this optax transformation "
                f"as the outer optimizer, or choose another ({error})"
            ) from None

    return Rule(update, start=lambda learned, params: transformation.init(params))


def adam(rate: float, b1: float = 0.9, b2: float = 0.999) -> Rule:
    """Adam, as `-rate · m / √(v + ε)`. With `ε` under the root, a zero gradient has a derivative.

    Args:
        rate: The inner learning rate.
        b1: The decay of the gradient's running mean `m`.
        b2: The decay of its running square `v`.

    Returns:
        A rule that takes the step, and so ends a chain.
    """
    return from_optax(optax.adam(rate, b1, b2, eps=0.0, eps_root=1e-12))


def scale_per_parameter() -> Rule:
    """Meta-SGD's learned rate for each parameter: `exp(a) ⊙ g`.

    Returns:
        A rule that learns `a`, in the parameters' shapes and starting at 0. Follow it by `sgd`.
    """
    return stateless(
        lambda logs, grads: jax.tree.map(lambda log, g: jnp.exp(log) * g, logs, grads),
        lambda key, params: optax.tree.zeros_like(params),
    )


def scale_per_step(steps: int) -> Rule:
    """MAML++'s learned rate for each tensor and step: `exp(a[step, tensor]) · g`.

    Args:
        steps: How many steps have rates of their own. Later ones reuse the last.

    Returns:
        A rule that learns `a[steps, tensors]`, starting at 0. Follow it by `sgd`.
    """

    def init(key: Array, params: PyTree) -> Array:
        return jnp.zeros((steps, len(jax.tree.leaves(params))))

    def update(logs: Array, grads: PyTree, state: PyTree, params: PyTree, step: Array) -> tuple:
        factors = jnp.exp(jnp.take(logs, step, axis=0, mode="clip"))
        leaves, structure = jax.tree.flatten(grads)
        scaled = [factor * leaf for factor, leaf in zip(factors, leaves, strict=True)]
        return jax.tree.unflatten(structure, scaled), state

    return Rule(update, init)


def meta_curvature() -> Rule:
    """Meta-Curvature: `G ×₁ M_filter ×₂ M_in ×₃ M_out`, a learned matrix for each axis of a kernel.

    Returns:
        A rule whose matrices start as the identity. Vectors get one factor for each element.
        Follow it by `sgd`.
    """

    def factored(array: Array) -> Array:
        return array.reshape(-1, *array.shape[-2:]) if array.ndim > 2 else array

    def init(key: Array, params: PyTree) -> PyTree:
        # Stored as differences from the identity.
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
