"""Stand-alone layers that take and return points of a product manifold, `[..., factors, dim]`.

Curvatures are arguments, so they can be constants, come from a `Curvature` module or be adapted.
They must not fall below `-CURVATURE_BOUND`, or `manifold.fixed` if that is lower.
"""

import dataclasses
from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from camml_jax import geometry
from camml_jax.nn.curved import Manifold, TangentPoint, join, project
from camml_jax.nn.flat import ConvNorm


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
    """A dense layer from one product manifold to another (Algorithm 1)."""

    features: int
    manifold: Manifold
    activation: Callable[[Array], Array] = nn.relu

    @nn.compact
    def __call__(self, points: Array, k_in: Array, k_out: Array) -> Array:
        features = nn.Dense(self.features, name="dense")(_log(self.manifold, points, k_in))
        return _exp(self.manifold, self.activation(features), k_out)


class ManifoldConv(nn.Module):
    """A convolutional block on `[n, h, w, factors, dim]`, one point a pixel (Algorithm 2)."""

    features: int
    manifold: Manifold

    @nn.compact
    def __call__(
        self, points: Array, k_in: Array, k_out: Array, weights: Array | None = None
    ) -> Array:
        block = ConvNorm(self.features, pool=True, name="conv")
        features = block(_log(self.manifold, points, k_in), weights)
        return _exp(self.manifold, nn.relu(features), k_out)


class ManifoldEmbed(nn.Module):
    """A table of points of shape `point_shape`, such as `(dim,)` or `(factors, dim)`.

    It stores tangent vectors at the origin, so any optimiser and any curvature will do.
    """

    size: int
    point_shape: tuple[int, ...]
    stddev: float = 1e-2

    @nn.compact
    def __call__(self, indices: Array, k: Array) -> Array:
        shape = self.size, *self.point_shape
        table = self.param("embedding", nn.initializers.normal(self.stddev), shape)
        return geometry.expmap0(jnp.take(table, indices, axis=0), k)


class HyperplaneClassifier(nn.Module):
    """Logits from signed distances to one hyperplane a class and factor, summed over factors."""

    classes: int

    @nn.compact
    def __call__(self, points: Array, k: Array) -> Array:
        factors, dim = points.shape[-2:]
        shape, k_class = (factors, self.classes, dim), jnp.asarray(k)[..., None]
        offsets = self.param("offsets", nn.initializers.zeros, shape)
        normals = self.param("normals", nn.initializers.normal((factors * dim) ** -0.5), shape)
        bases = geometry.expmap0(offsets, k_class)
        normals = geometry.parallel_transport0(bases, normals, k_class)
        return geometry.hyperplane_logits(points, bases, normals, k).sum(-2)
