"""Flax linen layers and networks on products of constant-curvature spaces."""

from camml_jax.nn.attention import ManifoldAttention
from camml_jax.nn.backbones import MLP, Conv4, Features, ResNet12
from camml_jax.nn.curved import (
    CURVATURE_BOUND,
    Curvature,
    Curved,
    Manifold,
    Rebase,
    TangentPoint,
    bounded,
)
from camml_jax.nn.graphs import GCN, ManifoldGraphConv, pool_graphs
from camml_jax.nn.heads import AttentionHead, PrototypeHead
from camml_jax.nn.hyperboloid import HyperboloidDense
from camml_jax.nn.layers import HyperplaneClassifier, ManifoldConv, ManifoldDense, ManifoldEmbed
from camml_jax.nn.models import Classifier, Regressor
from camml_jax.nn.normalisation import ManifoldBatchNorm, ManifoldLayerNorm
from camml_jax.nn.own import OwnBackbone

__all__ = [
    "CURVATURE_BOUND",
    "GCN",
    "MLP",
    "AttentionHead",
    "Classifier",
    "Conv4",
    "Curvature",
    "Curved",
    "Features",
    "HyperboloidDense",
    "HyperplaneClassifier",
    "Manifold",
    "ManifoldAttention",
    "ManifoldBatchNorm",
    "ManifoldConv",
    "ManifoldDense",
    "ManifoldEmbed",
    "ManifoldGraphConv",
    "ManifoldLayerNorm",
    "OwnBackbone",
    "PrototypeHead",
    "Rebase",
    "Regressor",
    "ResNet12",
    "TangentPoint",
    "bounded",
    "pool_graphs",
]
