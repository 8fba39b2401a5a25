"""The outer loop's state, which no non-finite update ever enters."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from camml_jax.meta.inner_loop import MetaParams


class State(NamedTuple):
    params: MetaParams
    optimizer: optax.OptState
    step: Array
    skipped: Array  # updates dropped because they were not finite
    streak: Array  # how many of the latest updates were dropped

    @classmethod
    def create(cls, params: MetaParams, optimizer: optax.OptState) -> "State":
        return cls(params, optimizer, *(jnp.zeros((), jnp.int32) for _ in range(3)))

    def advance(self, params: MetaParams, optimizer: optax.OptState, good: Array) -> "State":
        """Takes the new parameters if `good`, and otherwise counts a skipped update."""
        kept = optax.tree.where(good, (params, optimizer), (self.params, self.optimizer))
        streak = jnp.where(good, 0, self.streak + 1)
        return State(kept[0], kept[1], self.step + 1, self.skipped + ~good, streak)

    def descend(
        self, optimizer: optax.GradientTransformation, loss: Array, grads: MetaParams
    ) -> "State":
        updates, after = optimizer.update(grads, self.optimizer, self.params)
        # The norm also overflows where Adam's second moment would. Without its root, XLA would
        # repeat the sum for each parameter.
        good = jnp.isfinite(loss + optax.tree.norm(grads))
        return self.advance(optax.apply_updates(self.params, updates), after, good)
