"""Learned curvatures and tangent points, and the step from one tangent space to the next."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from camml_jax import geometry
from camml_kernels import Implementation

GEOMETRY = "geometry"  # the collection that a curved model has and a flat one lacks
DIAGNOSTICS = "diagnostics"
CURVED_FEATURES = "curved_features"

CURVATURE_BOUND = 2.0
"""A network's learned curvatures stay between minus and plus this."""

_POINT_RADIUS = 0.9 / math.sqrt(CURVATURE_BOUND)


@dataclasses.dataclass(frozen=True)
class Manifold:
    """How a network's features are curved: as a product of equal factors in each layer.

    Attributes:
        factors: How many constant-curvature factors a layer's features are split into.
        scale: Features enter each factor multiplied by `scale / √dim`.
        spread: The tangent points' initial distance from the origin.
        fixed: Holds every curvature at this value. At 0 it gives the zero-curvature control.
        shared: Use one set of curvatures for all layers.
        literal: Project features by the paper's equation 8, which jumps at `k = 0`.
        implementation: How the fused maps run.
        gains: Stay flat, and multiply each factor's features by `1 + k` instead. This is the
            conditioned control, which shows what the generator and updater gain without geometry.
        gain_spread: Those `k` start evenly spaced between minus and plus this.
    """

    factors: int
    scale: float = 0.5
    spread: float = 0.2
    fixed: float | None = None
    shared: bool = False
    literal: bool = False
    implementation: Implementation = "auto"
    gains: bool = False
    gain_spread: float = 0.0

    def split(self, features: Array) -> Array:
        """Views `[..., width]` as `[..., factors, dim]`."""
        width = features.shape[-1]
        if width % self.factors:
            raise ValueError(
                f"a width of {width} cannot be split into {self.factors} equal factors"
            )
        return features.reshape(*features.shape[:-1], self.factors, width // self.factors)

    def unit(self, dim: int) -> float:
        """The length on the manifold of a feature of length 1."""
        return self.scale / math.sqrt(dim)


def bounded(raw: Array) -> Array:
    """The curvature that a stored `curvature` variable stands for.

    Args:
        raw: The variable, of any shape.

    Returns:
        `B tanh(raw / B)` in the same shape, for `B = CURVATURE_BOUND`.
    """
    return CURVATURE_BOUND * jnp.tanh(raw / CURVATURE_BOUND)


def join(factors: Array) -> Array:
    """Undoes `Manifold.split`."""
    return lax.collapse(factors, factors.ndim - 2)


class Curvature(nn.Module):
    """Returns learned curvatures `[factors]`. Layers that are given the same instance share them.

    They start evenly spaced from -0.5 to 0.5, and are stored in the `geometry` collection.

    Attributes:
        manifold: Gives their number, and may hold them fixed.
    """

    manifold: Manifold

    @nn.compact
    def __call__(self) -> Array:
        factors, fixed = self.manifold.factors, self.manifold.fixed
        if fixed is not None:
            return jnp.full(factors, fixed)
        spread = self.manifold.gain_spread if self.manifold.gains else 0.5
        start = jnp.linspace(-spread, spread, factors)
        return bounded(self.variable(GEOMETRY, "curvature", lambda: start).value)


def curvatures(manifold: Manifold | None) -> Iterator[Curvature | None]:
    """Yields each layer's curvatures in turn, inside a compact module."""
    curvature = None
    for layer in itertools.count():
        if manifold and not (manifold.shared and layer):
            curvature = Curvature(manifold, name=f"manifold_{layer}")
        yield curvature


class TangentPoint(nn.Module):
    """Given `dim`, returns a learned point `[factors, dim]` inside the ball of every curvature.

    Attributes:
        manifold: Gives the number of factors, and the point's initial distance from the origin.
    """

    manifold: Manifold

    @nn.compact
    def __call__(self, dim: int) -> Array:
        manifold = self.manifold
        reach = max(-(manifold.fixed or 0) / CURVATURE_BOUND, 1)

        def start() -> Array:
            # Points start apart, because curvature has no effect where they coincide.
            noise = jax.random.normal(self.make_rng("params"), (manifold.factors, dim))
            return noise * (manifold.spread / manifold.scale)

        # It is stored in the features' units, so that it adapts at the rate of a bias.
        point = self.variable(GEOMETRY, "point", start).value * manifold.unit(dim)
        squared = jnp.sum(point * point, axis=-1, keepdims=True)
        return point * lax.rsqrt(1 + squared * (reach / _POINT_RADIUS**2))


def project(point: Array, features: Array, k: Array, manifold: Manifold) -> Array:
    """Equation 15. By default it does nothing: features already lie in the tangent space."""
    if not manifold.literal:
        return features
    spherical = features - jnp.sum(features * point, axis=-1, keepdims=True) * point
    return jnp.where(k[:, None] > 0, spherical, geometry.egrad2rgrad(point, features, k))


class Rebase(nn.Module):
    """One layer's `Exp_v` and the next one's `Log_u`, in a single pass over `[..., width]`.

    It returns `Log_u(Exp_v(s z)) / s` for each factor `z`, and the conformal factors `[factors]` at
    `u`. At zero curvature that adds a bias. If a function `between(points, k)` is passed with the
    features, it acts on the manifold between the two maps.

    Attributes:
        curvature: The layer's curvatures, which also carry its `Manifold`.
    """

    curvature: Curvature

    @nn.compact
    def __call__(
        self, features: Array, between: Callable | None = None
    ) -> tuple[Array, Array | None]:
        manifold, k = self.curvature.manifold, self.curvature()
        z = manifold.split(features)
        if manifold.gains:
            return join(z * (1 + k[:, None])), None
        dim = z.shape[-1]
        unit = manifold.unit(dim)
        v, u = (TangentPoint(manifold, name=name)(dim) for name in ("source", "target"))
        z = project(v, z, k, manifold)
        if self.is_mutable_collection(DIAGNOSTICS) and not self.is_initializing():
            wrapped = k * geometry.inner(v, z * unit, z * unit, k) > math.pi**2
            self.sow(DIAGNOSTICS, "past_antipode", wrapped.mean())
        how = {"implementation": manifold.implementation}
        if between:
            moved = (
                geometry.logmap(u, between(geometry.expmap(v, z * unit, k, **how), k), k, **how)
                / unit
            )
        elif manifold.fixed == 0:
            moved = z + (v - u) / unit
        else:
            # Rescaling the space instead of the features saves two passes over them.
            moved = geometry.rebase(v / unit, u / unit, z, k * unit**2, **how)
        return join(moved), 2 / (1 + k * jnp.sum(u * u, axis=-1))


class Curved(nn.Module):
    """Curves one layer of a user's own model, as `x = Curved(manifold)(x)`.

    It maps features `[examples, ..., width]` to the same shape by `Rebase`, with curvatures of its
    own, and offers them to the curvature generator through `meta.FlaxModel`.

    Attributes:
        manifold: How they are curved. With `None` the layer does nothing, so that one model
            serves flat and curved methods.
    """

    manifold: Manifold | None

    @nn.compact
    def __call__(self, features: Array) -> Array:
        if self.manifold is None:
            return features
        moved, _ = Rebase(Curvature(self.manifold, name="manifold"), name="rebase")(features)
        if not self.is_initializing():
            self.sow(CURVED_FEATURES, "features", moved)
        return moved
