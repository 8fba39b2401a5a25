"""Frozen pretrained vision transformers, and few-shot classification on their features."""

from camml_jax.pretrained.backbone import DEFAULT, Backbone, load
from camml_jax.pretrained.embedded import Embedded, FeatureSet, embed_classes
from camml_jax.pretrained.labelling import Labeller, Predictions, classify
from camml_jax.pretrained.nearest_mean import NearestMean
from camml_jax.pretrained.vit import ViT

__all__ = [
    "DEFAULT",
    "Backbone",
    "Embedded",
    "FeatureSet",
    "Labeller",
    "NearestMean",
    "Predictions",
    "ViT",
    "classify",
    "embed_classes",
    "load",
]
