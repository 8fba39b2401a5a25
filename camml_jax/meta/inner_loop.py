"""The one inner loop that every method shares."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from camml_jax.meta.initialisers import Initialiser
from camml_jax.meta.rules import Rule
from camml_jax.meta.trees import PyTree

Objective = Callable[[PyTree, PyTree], tuple[Array, Mapping]]  # (params, data) -> (loss, aux)
Source = Callable[[PyTree, Array | None, Array], PyTree]  # (params, key, step) -> data


class MetaParams(NamedTuple):
    """Everything that the outer loop learns."""

    model: PyTree
    initialisers: Sequence[PyTree]
    rule: PyTree


class InnerStep(NamedTuple):
    """What an observer sees of one step."""

    params: PyTree  # after the step
    state: PyTree  # the rule's, after the step
    data: PyTree  # drawn after the step, for the next
    grads: PyTree  # before the step
    loss: Array  # before the step


class Trajectory(NamedTuple):
    start: PyTree  # the parameters after the initialisers
    first_data: PyTree
    params: PyTree  # after the last step
    observed: PyTree  # stacked over the steps


@dataclasses.dataclass(frozen=True, eq=False)
class _Fixed:
    data: PyTree

    def __call__(self, params: PyTree, key: Array | None, step: Array) -> PyTree:
        return self.data


def fixed(data: PyTree) -> Source:
    """A source that always gives the same support set."""
    return _Fixed(data)


def replay(recorded: PyTree) -> Source:
    """A source that repeats recorded data, whatever the parameters have become."""
    return lambda params, key, step: jax.tree.map(lambda x: x[step], recorded)


@dataclasses.dataclass(frozen=True)
class InnerLoop:
    """Initialisers, then steps of a rule down the gradient of an objective."""

    objective: Objective
    rule: Rule
    initialisers: Sequence[Initialiser] = ()
    first_order: bool = False  # treat inner gradients as constants
    remat: bool = False  # recompute each step in the backward pass, storing only the carry

    def meta_params(self, key: Array, params: PyTree, data: PyTree) -> MetaParams:
        keys = jax.random.split(key, len(self.initialisers) + 1)
        aux = jax.eval_shape(self.objective, params, data)[1]
        learned = [i.init(k, params, aux) for i, k in zip(self.initialisers, keys[1:], strict=True)]
        return MetaParams(params, learned, self.rule.init(keys[0], params))

    def run(
        self,
        meta: MetaParams,
        source: Source,
        steps: int,
        *,
        key: Array | None = None,
        observe: Callable[[InnerStep], PyTree] = lambda step: None,
    ) -> Trajectory:
        """Adapts to one task. The initialisers and the first step share the source's step 0."""

        def draw(params: PyTree, step: Array) -> PyTree:
            step_key = None if key is None else jax.random.fold_in(key, step)
            return lax.stop_gradient(source(lax.stop_gradient(params), step_key, step))

        def advance(carry: tuple, step: Array) -> tuple[tuple, PyTree]:
            params, state, data = carry
            at = lax.stop_gradient(params) if self.first_order else params
            (loss, _), grads = jax.value_and_grad(self.objective, has_aux=True)(at, data)
            updates, state = self.rule.update(meta.rule, grads, state, params, step)
            params = optax.apply_updates(params, updates)
            if not isinstance(source, _Fixed):  # the backward pass would store a copy a step
                data = draw(params, step + 1)
            return (params, state, data), observe(InnerStep(params, state, data, grads, loss))

        start, first = meta.model, draw(meta.model, jnp.array(0))
        for initialiser, learned in zip(self.initialisers, meta.initialisers, strict=True):
            start = initialiser.apply(learned, start, self.objective(start, first)[1])
        body = jax.checkpoint(advance, prevent_cse=False) if self.remat else advance
        carry = start, self.rule.start(meta.rule, start), first
        (params, _, _), observed = lax.scan(body, carry, jnp.arange(steps))
        return Trajectory(start, first, params, observed)

    def record(self, meta: MetaParams, source: Source, steps: int, key: Array) -> PyTree:
        """Adapts, and returns the data of steps 0 to `steps`, stacked, for `replay`."""
        path = self.run(meta, source, steps, key=key, observe=lambda step: step.data)
        return prepend(path.first_data, path.observed)


def prepend(first: PyTree, rest: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), first, rest)
