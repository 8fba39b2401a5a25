"""The supervised pre-training of a classifier's flat backbone."""

from typing import Any

import flax.linen
import jax
import jax.numpy as jnp
import optax
from jax import Array

from camml_jax import meta
from camml_jax.runs import classification, methods
from camml_jax.runs.settings import ClassificationSettings
from camml_jax.tasks import Examples


def build(settings: ClassificationSettings, shape: tuple[int, ...], classes: int) -> methods.Recipe:
    """Trains a flat backbone under a linear layer on batches, and validates it by prototypes."""
    few_shot = classification.build(settings, shape)
    linear = flax.linen.Dense(classes)

    class Pretrainer(meta.Learner):
        def meta_loss(self, params: meta.MetaParams, task: meta.Task, update: Any = 0) -> Array:
            values = few_shot.model.apply(params.model, task.query.inputs)[1].values
            logits = linear.apply(params.model["linear"], values.reshape(len(values), -1))
            labels = optax.smooth_labels(jax.nn.one_hot(task.query.targets, classes), 0.1)
            return optax.softmax_cross_entropy(logits, labels).mean()

    learner = Pretrainer(**vars(few_shot.learner))

    def init(key: Array) -> meta.State:
        example = Examples(jnp.zeros((2, *shape)), jnp.eye(2))
        (_, features), params = few_shot.model.init_with_output(key, example.inputs)
        top = linear.init(key, features.values.reshape(2, -1))
        return learner.init(key, dict(params) | {"linear": top}, example)

    return methods.Recipe(few_shot.model, learner, init)


def own_settings(settings: ClassificationSettings) -> ClassificationSettings:
    """Keeps only what the flat backbone depends on, so that every method can share the result."""
    kept = (
        "data", "split_seed", "image_size", "flip", "crop",
        "backbone", "width", "seed", "ways", "queries", "bfloat16",
    )  # fmt: skip
    own: dict[str, Any] = {
        "method": "prototypes",
        "steps": settings.pretrain_steps,
        "meta_batch": jax.device_count(),
        "eval_every": max(settings.pretrain_steps // 5, 1),
        "outer_rate": 3e-3,
        "weight_decay": 0.1,
        "transductive": True,
    }
    return ClassificationSettings(**{name: getattr(settings, name) for name in kept} | own)
