"""Frozen pretrained vision transformers, and few-shot classification on their features."""

from camml_jax.pretrained.backbone import DEFAULT, Backbone, load
from camml_jax.pretrained.embedded import Embedded, FeatureSet, embed_classes
from camml_jax.pretrained.vit import ViT

__all__ = ["DEFAULT", "Backbone", "Embedded", "FeatureSet", "ViT", "embed_classes", "load"]
