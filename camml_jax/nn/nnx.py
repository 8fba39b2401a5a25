"""The curved layer for models written in Flax NNX."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from camml_jax.nn import curved


class Curved(nnx.Module):
    """`camml_jax.nn.Curved` as an NNX module, which maps features `[..., width]` to the same shape.

    Args:
        width: The number of features, a multiple of the manifold's factors.
        manifold: How they are curved. With `None` the layer does nothing.
        rngs: Seeds the tangent points.
    """

    def __init__(self, width: int, manifold: curved.Manifold | None, *, rngs: nnx.Rngs) -> None:
        self.manifold = manifold
        self.listener: Callable | None = None  # `meta.FlaxModel` collects the features by this
        # Not a draw from the stream, which would give later layers other weights than when flat.
        key = jax.random.fold_in(rngs.params.key[...], ~rngs.params.count[...])
        variables = curved.Curved(manifold).init(key, jnp.zeros((1, width)))
        self.geometry = nnx.data(jax.tree.map(nnx.Param, variables.get(curved.GEOMETRY, {})))

    def __call__(self, features: Array) -> Array:
        variables = {curved.GEOMETRY: nnx.as_pure(self.geometry)}
        offered = [curved.CURVED_FEATURES, curved.DIAGNOSTICS]
        moved, sown = curved.Curved(self.manifold).apply(variables, features, mutable=offered)
        if self.listener:
            self.listener(sown)
        return moved
