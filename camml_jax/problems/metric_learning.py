"""A classifier of fixed features, which starts as their nearest mean and learns a metric."""

import math
from collections.abc import Sequence

import flax.linen
import jax.numpy as jnp
import numpy as np
from jax import Array

from camml_jax import meta, nn, tasks
from camml_jax.problems import classifier
from camml_jax.problems.baselines import unit
from camml_jax.runs import recipes
from camml_jax.runs.plan import Plan


class FeatureEpisodes(tasks.Episodes):
    """Few-shot classification of the rows of `features[items, width]`."""

    features: Array
    sampler: tasks.ClassSampler

    def plan(self, key: Array) -> Array:
        return self.sampler.choose(key)[0]

    def draw(self, staged: Array) -> meta.Task:
        return self.sampler.task(self.features[staged])


class Metric(flax.linen.Module):
    """Centres features `[examples, width]`, and maps them by `x ⊙ exp(a) + xUV`, at first `x`."""

    centre: tuple[float, ...]
    rank: int
    manifold: nn.Manifold | None

    @flax.linen.compact
    def __call__(self, features: Array, weights: None = None) -> nn.Features:
        width, zeros = len(self.centre), flax.linen.initializers.zeros
        x = unit(unit(features) - np.array(self.centre, np.float32)) * math.sqrt(width)
        narrow = flax.linen.Dense(self.rank, use_bias=False, name="down")(x)
        x *= jnp.exp(self.param("log_scale", zeros, (width,)))
        x += flax.linen.Dense(width, kernel_init=zeros, name="up")(narrow)
        if self.manifold is None:
            return nn.Features(x, None)
        x = jnp.pad(x, [(0, 0), (0, -width % self.manifold.factors)])
        curvature = nn.Curvature(self.manifold, name="manifold")
        return nn.Features(*nn.Rebase(curvature, name="rebase")(x))


def recipe(
    plan: Plan, centre: Sequence[float], rank: int, attention: bool = True
) -> recipes.Recipe:
    """Returns the learner for features as wide as their `centre`."""
    backbone = Metric(tuple(centre), rank, classifier.backbone_manifold(plan.method))
    model = nn.Classifier(backbone, classifier.head(plan.method, attention=attention))
    example = tasks.Examples(jnp.ones((2, len(centre))), jnp.eye(2))
    return classifier.recipe(plan, model, example, chunk=None)
