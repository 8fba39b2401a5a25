"""The learner for few-shot classification on graphs."""

import jax.numpy as jnp

from camml_jax import nn
from camml_jax.runs import classification, methods
from camml_jax.runs.settings import GraphSettings
from camml_jax.tasks import Examples
from camml_jax.tasks.graphs import stacked


def build(settings: GraphSettings, shape: tuple[int, ...]) -> methods.Recipe:
    """`shape` is one node's features'."""
    backbone = nn.GCN(
        (settings.width,) * settings.depth,
        classification.backbone_manifold(settings),
        settings.aggregation,  # type: ignore[arg-type]
        methods.layer_dtype(settings),
    )
    ends = jnp.zeros((2, 1), jnp.int32)
    example = stacked(jnp.zeros((2, 1, *shape)), ends, ends, jnp.ones((2, 1)), jnp.ones((2, 1)))
    model = nn.Classifier(backbone, classification.head(settings))
    return classification.recipe(settings, model, Examples(example, jnp.eye(2)))
