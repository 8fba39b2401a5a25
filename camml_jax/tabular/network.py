"""The learner for tables: the mixed model, with a network that adds to its mean and its effects."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from camml_jax import meta
from camml_jax.meta import trees
from camml_jax.runs import recipes
from camml_jax.runs.plan import Plan
from camml_jax.tabular import inference
from camml_jax.tabular.inference import Prior
from camml_jax.tabular.mixed import Linear
from camml_jax.tasks import Padded

_EFFECTS = 16  # that the network adds
_SHARED = r"^params/(gate|log_spread)$"  # learned, but the same for every task


class Correction(nn.Module):
    """Maps inputs `[rows, width]` and their linear prior to a better prior, and to features.

    Its gate starts at 0, so that at first it changes nothing, even after inner steps.

    Attributes:
        backbone: A module that returns `Features`.
    """

    backbone: nn.Module

    @nn.compact
    def __call__(self, inputs: Array, linear: Prior) -> tuple[Prior, Array]:
        gate, log_spread = (
            self.param(n, nn.initializers.zeros, ()) for n in ("gate", "log_spread")
        )
        features = self.backbone(jnp.arcsinh(inputs)).values  # which tames outliers
        outputs = linear.mean.shape[1]
        added = gate * nn.Dense(outputs + _EFFECTS, name="head")(features)
        loadings = jnp.hstack([linear.loadings * jnp.exp(log_spread), added[:, outputs:]])
        return Prior(linear.mean + added[:, :outputs], loadings), features


def _holding_shared(rule: meta.Rule) -> meta.Rule:
    def held(tree: Any) -> Any:
        return trees.put(tree, jax.tree.map(jnp.zeros_like, trees.pick(tree, _SHARED)))

    def update(learned: Any, grads: Any, state: Any, params: Any, step: Array) -> tuple:
        updates, state = rule.update(learned, held(grads), state, params, step)
        return held(updates), state

    return rule._replace(update=update)


def recipe(plan: Plan, backbone: nn.Module, linear: Linear, scale: float) -> recipes.Recipe:
    """Composes the learner.

    The effects are solved for wherever they are needed. So the inner steps adapt the network to
    what the effects cannot explain.

    Args:
        plan: The run's plan.
        backbone: The network's layers.
        linear: The mixed model, which the untrained learner equals.
        scale: The target's standard deviation.
    """
    model, noise = meta.FlaxModel(Correction(backbone)), linear.noise
    width, outputs = linear.weights.shape

    def objective(params: Any, rows: Any, key: Array, train: bool) -> tuple[Array, dict]:
        inputs, targets, mask = support = _padded(rows)
        (prior, features), aux = model.apply(
            params, inputs, Prior.of(linear, inputs), key=key, train=train, mask=mask
        )
        effects = inference.effects(prior, support, noise)
        loss = inference.scores(prior.outputs(effects), support, noise, scale)["loss"]
        surprise = targets / noise - (prior.mean if outputs == 1 else nn.softmax(prior.mean))
        seen = {"features": jnp.hstack([features, jnp.arcsinh(surprise)]), "weights": mask}
        return loss + jnp.square(effects).sum() / (2 * mask.sum()), aux | seen

    def posterior(params: Any, support: Padded, queries: Array) -> tuple[Array, dict]:
        inputs, shots = jnp.vstack([support.inputs, queries]), len(support.targets)
        (prior, _), aux = model.apply(params, inputs, Prior.of(linear, inputs))
        effects = inference.effects(Prior(*(part[:shots] for part in prior)), support, noise)
        return prior.outputs(effects)[shots:], aux

    def query_objective(params: Any, task: meta.Task) -> tuple[Array, dict]:
        predicted, aux = posterior(params, task.support, task.query.inputs)
        scores = inference.scores(predicted, task.query, noise, scale)
        return scores.pop("loss"), aux | scores

    def predict(params: Any, support: Any, queries: Array) -> Array:
        predicted = posterior(params, _padded(support), queries)[0]
        return predicted * noise if outputs == 1 else nn.softmax(predicted)

    def init(key: Array) -> meta.State:
        row = Padded(jnp.zeros((1, width)), jnp.zeros((1, outputs)), jnp.ones(1))
        return learner.init(key, model.init(key, row.inputs, Prior.of(linear, row.inputs)), row)

    learner = recipes.learner(plan, objective, query_objective=query_objective)
    learner = dataclasses.replace(learner, rule=_holding_shared(learner.rule))
    return recipes.Recipe(model.module, learner, init, predict)


def _padded(rows: Any) -> Padded:
    """`Trained.adapt` passes `Examples`, which have no mask."""
    return Padded(rows.inputs, rows.targets, getattr(rows, "mask", jnp.ones(len(rows.targets))))
