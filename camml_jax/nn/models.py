"""Whole networks: a backbone and a head."""

import flax.linen as nn
from jax import Array

from camml_jax.nn.backbones import Features


class Regressor(nn.Module):
    """Maps inputs `[..., size]` to predictions `[..., outputs]`, and to the features behind them.

    Attributes:
        backbone: A module that returns `Features`, of which the predictions are a linear function.
        outputs: The number of predicted values.
    """

    backbone: nn.Module
    outputs: int = 1

    @nn.compact
    def __call__(self, x: Array) -> tuple[Array, Array]:
        features = self.backbone(x).values
        return nn.Dense(self.outputs, name="head")(features), features


class Classifier(nn.Module):
    """Maps inputs `[examples, ...]` to logits `[examples, classes]`, and to their `Features`.

    Given `weights[m]`, the first `m` examples alone give the normalisation its statistics.

    Attributes:
        backbone: A module that returns `Features`, such as `Conv4`.
        head: `AttentionHead` or `PrototypeHead`.
    """

    backbone: nn.Module
    head: nn.Module

    def __call__(self, images: Array, weights: Array | None = None) -> tuple[Array, Features]:
        features = self.backbone(images, weights)
        return self.head(features), features

    def start_head(self, features: Features, membership: Array) -> dict[str, Array]:
        """Returns the head's parameters for a task with one-hot labels `membership`."""
        return self.head.start(features, membership)
