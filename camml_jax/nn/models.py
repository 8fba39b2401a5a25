"""Whole networks: a backbone and a head."""

import flax.linen as nn
from jax import Array

from camml_jax.nn.backbones import Features


class Regressor(nn.Module):
    """Returns predictions and the features that they are a linear function of."""

    backbone: nn.Module
    outputs: int = 1

    @nn.compact
    def __call__(self, x: Array) -> tuple[Array, Array]:
        features = self.backbone(x).values
        return nn.Dense(self.outputs, name="head")(features), features


class Classifier(nn.Module):
    """Returns logits and `Features`. `weights` chooses the images that normalise the rest."""

    backbone: nn.Module
    head: nn.Module

    def __call__(self, images: Array, weights: Array | None = None) -> tuple[Array, Features]:
        features = self.backbone(images, weights)
        return self.head(features), features

    def start_head(self, features: Features, membership: Array) -> dict[str, Array]:
        return self.head.start(features, membership)
