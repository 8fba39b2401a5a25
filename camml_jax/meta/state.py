"""The outer loop's state, which no non-finite update ever enters."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from camml_jax.meta import trees
from camml_jax.meta.inner_loop import MetaParams
from camml_jax.meta.trees import PyTree


class State(NamedTuple):
    """Everything that changes in meta-training.

    Attributes:
        params: What has been learned so far.
        optimizer: The outer optimiser's state.
        step: How many updates were tried, as a scalar.
        skipped: How many of them were dropped because they were not finite.
        streak: How many of the latest were dropped in a row.
    """

    params: MetaParams
    optimizer: optax.OptState
    step: Array
    skipped: Array
    streak: Array

    @classmethod
    def create(cls, params: MetaParams, optimizer: optax.OptState) -> "State":
        """Returns the state before the first update."""
        return cls(params, optimizer, *(jnp.zeros((), jnp.int32) for _ in range(3)))

    def advance(self, params: MetaParams, optimizer: optax.OptState, good: Array) -> "State":
        """Takes the new parameters if `good`, and otherwise counts a skipped update."""
        kept = optax.tree.where(good, (params, optimizer), (self.params, self.optimizer))
        streak = jnp.where(good, 0, self.streak + 1)
        return State(kept[0], kept[1], self.step + 1, self.skipped + ~good, streak)

    def descend(
        self,
        optimizer: optax.GradientTransformation,
        loss: Array,
        grads: MetaParams,
        loss_at: Callable[[MetaParams], Array],
        model: PyTree = None,
    ) -> "State":
        """Takes one step of an optimiser.

        Args:
            optimizer: Any optax optimiser, including those that read the loss or search a line.
            loss: The loss at the present parameters.
            grads: Its gradient, with `None` for each leaf that is not trained.
            loss_at: The loss as a function of parameters in the form of `grads`.
            model: Variables to take the untrained leaves from, if they have changed.
        """
        params = self.params if model is None else self.params._replace(model=model)
        weights = jax.tree.map(
            lambda g, p: None if g is None else p, grads, params, is_leaf=lambda x: x is None
        )
        updates, after = optax.with_extra_args_support(optimizer).update(
            grads, self.optimizer, weights, value=loss, grad=grads, value_fn=loss_at
        )
        # The norm also overflows where Adam's second moment would. Without its root, XLA would
        # repeat the sum for each parameter.
        good = jnp.isfinite(loss + optax.tree.norm(grads))
        return self.advance(trees.merge(optax.apply_updates(weights, updates), params), after, good)
