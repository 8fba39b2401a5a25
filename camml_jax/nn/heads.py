"""Classifiers for few-shot tasks.

A head maps `Features` to logits. Its `start` method returns its parameters for a new task, with a
row for each class, so one trained head serves any number of classes.
"""

import math
from typing import Literal

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from camml_jax import geometry
from camml_jax.nn.backbones import Features
from camml_jax.nn.curved import GEOMETRY, Curvature, Manifold, join

_TEMPERATURE = 10.0


def _normalised(values: Array) -> Array:
    squared = jnp.square(values).sum(tuple(range(1, values.ndim)), keepdims=True)
    return values * lax.rsqrt(squared + 1e-12)


def _pixels(features: Features) -> Array:
    return features.values.reshape(len(features.values), -1, features.values.shape[-1])


class AttentionHead(nn.Module):
    """Inner products by factor, weighted by attention (equations 21 and 22).

    It maps `Features` to logits `[examples, classes]`, as `m Σⱼ softmax(As + b)ⱼ sⱼ + bias`, where
    `s[m]` holds the inner products of an example and a class vector in each of the `m` factors.

    Attributes:
        manifold: Without one, the head is a linear layer.
        start_from: Whether class vectors start from the support `prototypes` (of normalised
            features), from one `shared` vector, or from a learned vector `per_class`.
        ways: The number of classes, for a head that has a vector `per_class`.
        attention: Weigh the factors by attention, rather than equally.
    """

    manifold: Manifold | None = None
    start_from: Literal["prototypes", "shared", "per_class"] = "prototypes"
    ways: int = 1
    attention: bool = True

    @nn.compact
    def __call__(self, features: Features) -> Array:
        x, rows = _pixels(features), self.ways if self.start_from == "per_class" else 1

        def start() -> Array:
            noise = jax.random.normal(self.make_rng("params"), (rows, *x.shape[1:]))
            return noise * (0.1 / math.sqrt(x[0].size)) * (rows > 1)

        # Not `param`, which would refuse the rows that `start` adds.
        classes = self.variable("params", "classes", start).value
        bias = self.variable("params", "bias", jnp.zeros, rows).value
        if self.start_from == "prototypes":
            x = _TEMPERATURE * _normalised(x)
        if self.manifold is None or features.conformal is None:
            return jnp.einsum("npi,cpi->nc", x, classes) + bias

        factors = self.manifold.factors
        products = jnp.einsum("npfd,cpfd->ncf", *map(self.manifold.split, (x, classes)))
        products *= jnp.square(features.conformal / 2)
        if self.attention:
            kernel = self.variable(GEOMETRY, "attention", jnp.zeros, (factors, factors)).value
            offset = self.variable(GEOMETRY, "attention_bias", jnp.zeros, factors).value
            products *= factors * nn.softmax(products @ kernel + offset)
        return products.sum(-1) + bias

    def start(self, features: Features, membership: Array) -> dict[str, Array]:
        """Returns the head's parameters for a task, from its support set.

        `membership[examples, classes]` is one-hot, with rows of zeros for padding.
        """
        classes, bias = (self.variables["params"][name] for name in ("classes", "bias"))
        chex.assert_shape(membership, (len(features.values), None))
        ways = membership.shape[1]
        if self.start_from == "per_class" and ways != self.ways:
            raise ValueError(
                f"this head was trained per class, for {self.ways} classes, not {ways}"
            )
        if self.start_from == "prototypes":
            classes += _normalised(
                jnp.einsum("nc,npi->cpi", membership, _normalised(_pixels(features)))
            )
        return {
            "classes": jnp.broadcast_to(classes, (ways, *classes.shape[1:])),
            "bias": jnp.broadcast_to(bias, ways),
        }


class PrototypeHead(nn.Module):
    """Squared distances to each class's midpoint, in flat space or on the product manifold.

    It maps `Features` to logits `-τ d(x, c)²` of shape `[examples, classes]`, with a learned `τ`.

    Attributes:
        manifold: The space that normalised features are mapped into, or `None` for a flat one.
    """

    manifold: Manifold | None = None

    def setup(self) -> None:
        self.log_temperature = self.param("log_temperature", nn.initializers.zeros, ())
        self.space = Curvature(self.manifold or Manifold(1, fixed=0.0))

    def _points(self, features: Features) -> tuple[Array, Array]:
        # Each factor takes its channels from every pixel, and has a length near 1/2.
        manifold, k = self.space.manifold, self.space()
        tangents = join(manifold.split(_normalised(_pixels(features))).swapaxes(1, 2))
        return geometry.expmap0(tangents * (math.sqrt(manifold.factors) / 2), k), k

    def __call__(self, features: Features) -> Array:
        points, k = self._points(features)
        classes = self.get_variable("params", "classes", points[:1])
        distances = geometry.pairwise_dist2(points, classes, k).mean(-1)
        return -_TEMPERATURE * jnp.exp(self.log_temperature) * distances

    def start(self, features: Features, membership: Array) -> dict[str, Array]:
        """Returns the head's parameters for a task, as `AttentionHead.start` does."""
        points, k = self._points(features)
        classes = geometry.weighted_midpoint(points[:, None], membership, k)
        return {"log_temperature": self.log_temperature, "classes": classes}
