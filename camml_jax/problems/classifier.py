"""The classifier that images and graphs share: any backbone, under a head for any classes."""

from typing import Any, Literal

import flax.linen
import jax
import jax.numpy as jnp
import optax
from jax import Array

from camml_jax import meta, nn
from camml_jax.meta.flax_models import pooled
from camml_jax.runs import recipes
from camml_jax.runs.method import Method
from camml_jax.runs.plan import Plan
from camml_jax.tasks import Examples


def balanced_scores(logits: Array, labels: Array) -> tuple[Array, dict[str, Array]]:
    """Cross-entropy and accuracy in which every class counts equally, and padding not at all."""
    weights = (labels / jnp.maximum(labels.sum(0), 1)).sum(1)
    weights /= weights.sum()
    correct = logits.argmax(-1) == labels.argmax(-1)
    loss = weights @ optax.softmax_cross_entropy(logits, labels)
    return loss, {"accuracy": weights @ correct.astype(loss.dtype), "weights": weights}


def backbone_manifold(method: Method) -> nn.Manifold | None:
    """The prototype baselines have a flat backbone, and at most their output is curved."""
    return None if method.prototypes else method.manifold


def head(method: Method, **options: Any) -> flax.linen.Module:
    if method.prototypes:
        return nn.PrototypeHead(method.manifold)
    return nn.AttentionHead(method.manifold, **options)


def recipe(
    plan: Plan,
    module: nn.Classifier,
    example: Examples,
    statistics: Literal["support", "batch"] | None = None,
    chunk: int | None = 16,
) -> recipes.Recipe:
    """Returns the learner of a classifier.

    Args:
        plan: The method and the schedule.
        module: The backbone and the head.
        example: A support set, for its shapes.
        statistics: What normalises the queries, if the backbone uses a batch's statistics.
        chunk: The most tasks that an accelerator holds at once, or `None` if tasks are so small
            that any device takes them all.
    """
    model = meta.FlaxModel(module)

    def objective(params: Any, data: Examples, key: Array, train: bool) -> tuple[Array, dict]:
        present = data.targets.sum(-1)
        inputs = (data.inputs, present) if statistics else (data.inputs,)
        (logits, features), aux = model.apply(params, *inputs, key=key, train=train, mask=present)
        loss, scores = balanced_scores(logits, data.targets)
        for_start = {"features": pooled(features.values), "head_inputs": (features, data.targets)}
        return loss, aux | scores | for_start

    def query_logits(params: Any, support: Examples, inputs: Any) -> tuple[Array, dict]:
        if statistics != "support":
            (logits, _), aux = model.apply(params, inputs)
            return logits, aux
        together, present = jnp.concatenate([support.inputs, inputs]), support.targets.sum(-1)
        (logits, _), aux = model.apply(params, together, present)
        return logits[len(present) :], aux

    def query_objective(params: Any, task: meta.Task) -> tuple[Array, dict]:
        logits, aux = query_logits(params, task.support, task.query.inputs)
        loss, scores = balanced_scores(logits, task.query.targets)
        return loss, aux | scores

    def start_head(_: Any, params: Any, aux: Any) -> Any:
        started = module.apply(params, *aux["head_inputs"], method=module.start_head)
        return params | {"params": params["params"] | {"head": started}}

    def init(key: Array) -> meta.State:
        return learner.init(key, model.init(key, example.inputs), example)

    def predict(params: Any, support: Examples, inputs: Any) -> Array:
        return jax.nn.softmax(query_logits(params, support, inputs)[0])

    learner = recipes.learner(
        plan,
        objective,
        {"head": meta.Initialiser(start_head)},
        query_objective=query_objective,
        chunk=recipes.chunk(plan, chunk) if chunk else plan.schedule.chunk or None,
    )
    return recipes.Recipe(module, learner, init, predict)
