"""Feature extractors, each flat or on a product manifold.

Features stay in tangent space from layer to layer. A curved backbone has the flat one's `params`,
and a `geometry` collection beside them.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from camml_jax.nn.curved import Manifold, Rebase, curvatures
from camml_jax.nn.flat import ConvNorm, global_max_pool, max_pool


class Features(NamedTuple):
    """What a backbone returns.

    Attributes:
        values: Tangent vectors `[examples, ..., width]` at the last layer's tangent point.
        conformal: The conformal factors `[factors]` there, or `None` if the network is flat.
    """

    values: Array
    conformal: Array | None


def _product(a: Array, b: Array, *args: Any, **options: Any) -> Array:
    """Adds up in float32, without which a CPU is slower in bfloat16 than in float32."""
    options["preferred_element_type"] = jnp.promote_types(a.dtype, "float32")
    return lax.dot_general(a, b, *args, **options)


def _rebasers(manifold: Manifold | None) -> Iterator[Callable]:
    """Yields what follows each layer in turn."""
    for layer, curvature in enumerate(curvatures(manifold)):
        yield Rebase(curvature, name=f"rebase_{layer}") if curvature else lambda x: (x, None)


class MLP(nn.Module):
    """Dense layers from `[..., inputs]` to `Features` `[..., widths[-1]]` (equations 13 to 16).

    Attributes:
        widths: The width of each layer.
        manifold: How features are curved, or `None` for a flat network.
        activation: Follows each dense layer, before the features are curved.
        dtype: The precision of the dense layers. The geometry stays in float32.
        bias_spread: The standard deviation of the first layer's initial biases. Without it, an
            input of zero has no features.
    """

    widths: Sequence[int]
    manifold: Manifold | None = None
    activation: Callable[[Array], Array] = nn.relu
    dtype: Any = None
    bias_spread: float = 0.0

    @nn.compact
    def __call__(self, x: Array) -> Features:
        for layer, (width, rebase) in enumerate(
            zip(self.widths, _rebasers(self.manifold), strict=False)
        ):
            is_spread = self.bias_spread and not layer
            bias = nn.initializers.normal(self.bias_spread) if is_spread else nn.initializers.zeros
            how: dict = {"dtype": self.dtype, "bias_init": bias, "dot_general": _product}
            x = nn.Dense(width, **how, name=f"dense_{layer}")(x)
            x, conformal = rebase(self.activation(x))
        return Features(x, conformal)


class Conv4(nn.Module):
    """Four blocks of convolution, normalisation, ReLU and pooling (equations 17 to 20).

    It maps images `[n, h, w, channels]` to `Features` `[n, h / 16, w / 16, width]`. Given
    `weights[m]`, it normalises by the weighted statistics of the first `m` images alone.

    Attributes:
        width: The channels of each block.
        manifold: How features are curved, or `None` for a flat network.
        dtype: The precision of the convolutions. The geometry stays in float32.
        last_width: If set, the last block has this many channels and keeps each one's maximum, so
            the features are `[n, 1, 1, last_width]`. CAML's released network has 1,600.
    """

    width: int = 64
    manifold: Manifold | None = None
    dtype: Any = None
    last_width: int = 0

    @nn.compact
    def __call__(self, x: Array, weights: Array | None = None) -> Features:
        for layer, rebase in zip(range(4), _rebasers(self.manifold), strict=False):
            is_wide = layer == 3 and self.last_width
            width = self.last_width if is_wide else self.width
            x = ConvNorm(width, pool=True, dtype=self.dtype, name=f"conv_{layer}")(x, weights)
            x, conformal = rebase(nn.relu(global_max_pool(x) if is_wide else x))
        return Features(x, conformal)


class ResidualBlock(nn.Module):
    width: int
    dtype: Any = None

    @nn.compact
    def __call__(self, x: Array, weights: Array | None) -> Array:
        shortcut = ConvNorm(self.width, size=1, dtype=self.dtype, name="shortcut")(x, weights)
        for layer in range(3):
            x = ConvNorm(self.width, dtype=self.dtype, name=f"conv_{layer}")(x, weights)
            x = nn.leaky_relu(x, 0.1) if layer < 2 else x
        return nn.leaky_relu(max_pool(x + shortcut), 0.1)


class ResNet12(nn.Module):
    """Four residual blocks, of 1, 2.5, 5 and 10 times `width` channels, and a global average.

    It maps images `[n, h, w, channels]` to `Features` `[n, 1, 1, 10 width]`, and takes `weights`
    as `Conv4` does.

    Attributes:
        width: The channels of the first block.
        manifold: How features are curved, or `None` for a flat network.
        dtype: The precision of the convolutions. The geometry stays in float32.
    """

    width: int = 64
    manifold: Manifold | None = None
    dtype: Any = None

    @nn.compact
    def __call__(self, x: Array, weights: Array | None = None) -> Features:
        widths = [self.width * halves // 2 for halves in (2, 5, 10, 20)]
        for layer, (width, rebase) in enumerate(
            zip(widths, _rebasers(self.manifold), strict=False)
        ):
            x, conformal = rebase(
                ResidualBlock(width, self.dtype, name=f"block_{layer}")(x, weights)
            )
        return Features(x.mean((1, 2), keepdims=True), conformal)
