"""A linear layer in the hyperboloid's own coordinates."""

from collections.abc import Callable

import flax.linen as nn
from jax import Array
from jax.typing import ArrayLike

from camml_jax.geometry import hyperboloid


class HyperboloidDense(nn.Module):
    """A dense layer from one hyperboloid to another, with no trip through a tangent space.

    It computes the result's space coordinates as `activation(Wx + b)`, and its time coordinate from
    those. `W` reads the time coordinate too, so it can express every rotation and translation.

    Attributes:
        features: The dimension of the output's hyperboloid, which has one more coordinate.
        activation: A function of the space coordinates, or `None` for a linear layer.
        use_bias: Whether to add `b`.
    """

    features: int
    activation: Callable[[Array], Array] | None = None
    use_bias: bool = True

    @nn.compact
    def __call__(self, points: Array, k: ArrayLike) -> Array:
        """Applies the layer.

        Args:
            points: Points `[..., 1 + dim]`, time first.
            k: The negative curvature `[...]` of both hyperboloids.

        Returns:
            Points `[..., 1 + features]`.
        """
        dense = nn.Dense(self.features, self.use_bias, name="dense")
        space = dense(hyperboloid.project(points, k))
        return hyperboloid.lift(self.activation(space) if self.activation else space, k)
