"""Stand-alone layers that take and return points of a product manifold, `[..., factors, dim]`.

Curvatures are arguments, so they can be constants, come from a `Curvature` module or be adapted.
They must not fall below `-CURVATURE_BOUND`, or `manifold.fixed` if that is lower.
"""

import dataclasses
from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from camml_jax import geometry
from camml_jax.nn.curved import Manifold, TangentPoint, join, project
from camml_jax.nn.flat import ConvNorm


def as_factors(points: Array, k: ArrayLike) -> Array:
    """Checks that points are `[..., factors, dim]`, and returns them in at least float32."""
    points = jnp.asarray(points)
    if points.ndim < 2 or jnp.asarray(k).shape not in ((), (1,), points.shape[-2:-1]):
        raise ValueError(
            "points must be [..., factors, dim] and `k` a scalar or [factors], "
            f"not {points.shape} and {jnp.asarray(k).shape}"
        )
    return points.astype(jnp.promote_types(points.dtype, "float32"))


def _log(manifold: Manifold, points: Array, k: Array) -> Array:
    """Equations 13 and 17."""
    dim = points.shape[-1]
    base = TangentPoint(dataclasses.replace(manifold, factors=points.shape[-2]), name="target")(dim)
    tangents = geometry.logmap(base, points, k, implementation=manifold.implementation)
    return join(tangents) / manifold.unit(dim)


def _exp(manifold: Manifold, features: Array, k: Array) -> Array:
    """Equations 15 and 16, or 19 and 20."""
    z = manifold.split(features)
    base = TangentPoint(manifold, name="source")(z.shape[-1])
    tangents = project(base, z, jnp.broadcast_to(k, manifold.factors), manifold) * manifold.unit(
        z.shape[-1]
    )
    return geometry.expmap(base, tangents, k, implementation=manifold.implementation)


class ManifoldDense(nn.Module):
    """A dense layer from one product manifold to another (the CAML paper's Algorithm 1).

    It computes `expmap(v, activation(W logmap(u, points) + b))`, where `u` and `v` are learned
    points. They are stored in the `geometry` collection.

    Attributes:
        features: The output's coordinates over all factors, a multiple of `manifold.factors`.
        manifold: The output's number of factors, and how features are scaled on them.
        activation: The function that is applied in the tangent space.
    """

    features: int
    manifold: Manifold
    activation: Callable[[Array], Array] = nn.relu

    @nn.compact
    def __call__(self, points: Array, k_in: Array, k_out: Array) -> Array:
        """Applies the layer.

        Args:
            points: Points `[..., factors_in, dim]`.
            k_in: The input's curvatures, a scalar or `[factors_in]`.
            k_out: The output's curvatures, a scalar or `[factors]`.

        Returns:
            Points `[..., factors, features / factors]`.
        """
        features = nn.Dense(self.features, name="dense")(_log(self.manifold, points, k_in))
        return _exp(self.manifold, self.activation(features), k_out)


class ManifoldConv(nn.Module):
    """A convolutional block with a point for each pixel (the CAML paper's Algorithm 2).

    Between `logmap` and `expmap` at learned points, it applies a 3x3 convolution, batch
    normalisation, 2x2 max pooling and ReLU.

    Attributes:
        features: The output's channels over all factors, a multiple of `manifold.factors`.
        manifold: The output's number of factors, and how features are scaled on them.
    """

    features: int
    manifold: Manifold

    @nn.compact
    def __call__(
        self, points: Array, k_in: Array, k_out: Array, weights: Array | None = None
    ) -> Array:
        """Applies the block.

        Args:
            points: Images `[n, h, w, factors_in, dim]`.
            k_in: The input's curvatures, a scalar or `[factors_in]`.
            k_out: The output's curvatures, a scalar or `[factors]`.
            weights: Weights `[m]` of the first `m` images, which alone give the normalisation's
                statistics. By default all images count equally.

        Returns:
            Images `[n, h // 2, w // 2, factors, features / factors]`.
        """
        block = ConvNorm(self.features, pool=True, name="conv")
        features = block(_log(self.manifold, points, k_in), weights)
        return _exp(self.manifold, nn.relu(features), k_out)


class ManifoldEmbed(nn.Module):
    """A table of learned points.

    It stores tangent vectors at the origin, so any optimiser and any curvature will do.

    Attributes:
        size: The number of rows.
        point_shape: The shape of one point, such as `(dim,)` or `(factors, dim)`.
        stddev: The standard deviation of the stored coordinates at the start.
    """

    size: int
    point_shape: tuple[int, ...]
    stddev: float = 1e-2

    @nn.compact
    def __call__(self, indices: Array, k: Array) -> Array:
        """Looks up points.

        Args:
            indices: Rows of the table, as integers `[...]`.
            k: Curvature, a scalar or `[factors]`.

        Returns:
            The points `expmap0(table[indices], k)`, as `[..., *point_shape]`.
        """
        shape = self.size, *self.point_shape
        table = self.param("embedding", nn.initializers.normal(self.stddev), shape)
        return geometry.expmap0(jnp.take(table, indices, axis=0), k)


class HyperplaneClassifier(nn.Module):
    """A linear classifier on a product manifold, with a hyperplane for each class and factor.

    Attributes:
        classes: The number of classes.
    """

    classes: int

    @nn.compact
    def __call__(self, points: Array, k: Array) -> Array:
        """Scores points.

        Args:
            points: Points `[..., factors, dim]`.
            k: Curvature, a scalar or `[factors]`.

        Returns:
            `geometry.hyperplane_logits` summed over the factors, as `[..., classes]`.
        """
        factors, dim = points.shape[-2:]
        shape, k_class = (factors, self.classes, dim), jnp.asarray(k)[..., None]
        offsets = self.param("offsets", nn.initializers.zeros, shape)
        normals = self.param("normals", nn.initializers.normal((factors * dim) ** -0.5), shape)
        bases = geometry.expmap0(offsets, k_class)
        normals = geometry.parallel_transport0(bases, normals, k_class)
        return geometry.hyperplane_logits(points, bases, normals, k).sum(-2)
