"""The learner for few-shot classification."""

from typing import Any

import flax.linen
import jax
import jax.numpy as jnp
import optax
from jax import Array

from camml_jax import meta, nn
from camml_jax.runs import methods
from camml_jax.runs.settings import ClassificationSettings, Settings
from camml_jax.tasks import Examples


def balanced_scores(logits: Array, labels: Array) -> tuple[Array, dict[str, Array]]:
    """Cross-entropy and accuracy in which every class counts equally, and padding not at all."""
    weights = (labels / jnp.maximum(labels.sum(0), 1)).sum(1)
    weights /= weights.sum()
    correct = logits.argmax(-1) == labels.argmax(-1)
    loss = weights @ optax.softmax_cross_entropy(logits, labels)
    return loss, {"accuracy": weights @ correct.astype(loss.dtype), "weights": weights}


def backbone_manifold(settings: Settings) -> nn.Manifold | None:
    """The prototype baselines have a flat backbone, and at most their output is curved."""
    return None if "prototypes" in settings.parts else methods.manifold(settings)


def head(settings: Settings, **options: Any) -> flax.linen.Module:
    if "prototypes" in settings.parts:
        return nn.PrototypeHead(methods.manifold(settings))
    return nn.AttentionHead(methods.manifold(settings), **options)


def recipe(
    settings: Settings,
    model: Any,
    example: Examples,
    mode: str | None = None,
    **fields: Any,
) -> methods.Recipe:
    """`mode` says how the model normalises: `inductive`, `transductive`, or not at all."""

    def objective(params: Any, data: Examples) -> tuple[Array, dict]:
        present = [data.targets.sum(-1)] if mode else []
        logits, features = model.apply(params, data.inputs, *present)
        loss, aux = balanced_scores(logits, data.targets)
        pooled = features.values.reshape(len(logits), -1, features.values.shape[-1]).mean(1)
        return loss, aux | {"features": pooled, "head_inputs": (features, data.targets)}

    def query_logits(params: Any, support: Examples, inputs: Any) -> tuple[Array, dict]:
        if mode != "inductive":
            (logits, _), aux = methods.apply(model, params, inputs)
            return logits, aux
        together, present = jnp.concatenate([support.inputs, inputs]), support.targets.sum(-1)
        (logits, _), aux = methods.apply(model, params, together, present)
        return logits[len(present) :], aux

    def query_objective(params: Any, task: meta.Task) -> tuple[Array, dict]:
        logits, aux = query_logits(params, task.support, task.query.inputs)
        loss, scores = balanced_scores(logits, task.query.targets)
        return loss, aux | scores

    def start_head(_: Any, params: Any, aux: Any) -> Any:
        started = model.apply(params, *aux["head_inputs"], method=model.start_head)
        return params | {"params": params["params"] | {"head": started}}

    fields.setdefault("chunk", methods.chunk(settings, 16))
    if "prototypes" in settings.parts:
        fields["inner_steps"] = 0
    learner = methods.supervised(
        settings,
        objective,
        [meta.Initialiser(start_head)],
        query_objective=query_objective,
        **fields,
    )
    return methods.Recipe(
        model,
        learner,
        lambda key: learner.init(key, model.init(key, example.inputs), example),
        lambda *args: jax.nn.softmax(query_logits(*args)[0]),
    )


def build(settings: ClassificationSettings, shape: tuple[int, ...]) -> methods.Recipe:
    """`shape` is one image's."""
    if min(shape[:2]) < 16:
        raise ValueError(f"four poolings need images of at least 16x16, not {shape[0]}x{shape[1]}")
    options = {"start_from": settings.head, "ways": settings.ways, "attention": settings.attention}
    network = {"conv4": nn.Conv4, "resnet12": nn.ResNet12}[settings.backbone]
    backbone = network(settings.width, backbone_manifold(settings), methods.layer_dtype(settings))
    model = nn.Classifier(backbone, head(settings, **options))
    example = Examples(jnp.zeros((settings.ways, *shape)), jnp.eye(settings.ways))
    mode = "transductive" if settings.transductive else "inductive"
    chunk = methods.chunk(settings, 1 if settings.backbone == "resnet12" else 16)
    return recipe(settings, model, example, mode, chunk=chunk)
