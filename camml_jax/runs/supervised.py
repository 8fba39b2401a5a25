"""The short way to a problem: a Flax model, and tasks of inputs and targets."""

from __future__ import annotations

import dataclasses
import json
from typing import TYPE_CHECKING, Any

from etils import epy

from camml_jax.data import SPLITS
from camml_jax.runs.method import Method
from camml_jax.runs.plan import Plan
from camml_jax.runs.problem import ACCURACY, MSE, Data, Problem

with epy.lazy_imports():  # so that `--help` and bad flags are answered at once
    import jax
    import jax.numpy as jnp
    import optax

    from camml_jax import meta, tasks
    from camml_jax.runs import recipes

if TYPE_CHECKING:
    from jax import Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Supervised(Problem):
    """A problem that needs only `episodes` and `model`.

    The metric is `MSE` unless the subclass sets `metric = ACCURACY`, or defines its own `scores`.
    The library sets the model's training mode, seeds its dropout, carries its running statistics,
    and keeps padding out of the loss, of `BatchNorm` and of the curvature generator. Inner steps
    are in training mode. Queries never are, so that they do not affect each other.
    """

    metric = MSE

    def episodes(self, split: str) -> tasks.Episodes:
        """Returns the tasks of `train`, `val` or `test`, made of `Examples` or `Padded`."""
        raise NotImplementedError

    def model(self, method: Method, shape: Any) -> Any:
        """Returns a model, in any form that `meta.FlaxModel` takes.

        It maps inputs `[examples, ...]` to outputs `[examples, ...]`, or to a pair of those and
        features `[examples, width]` for the curvature generator.

        Args:
            method: Its `manifold` is for the model's `nn.Curved` layers.
            shape: The `inputs` and the `targets` of one example, as `jax.ShapeDtypeStruct`.
        """
        raise NotImplementedError

    def scores(self, outputs: Array, targets: Array) -> dict[str, Array]:
        """Returns the `loss` and the metric of each example, as arrays `[examples]`.

        By default they are the squared error or, for `ACCURACY`, the cross-entropy of logits
        against integer or one-hot labels.
        """
        if self.metric == ACCURACY:
            labels = jax.nn.one_hot(targets, outputs.shape[-1]) if targets.ndim == 1 else targets
            right = outputs.argmax(-1) == labels.argmax(-1)
            return {"loss": optax.softmax_cross_entropy(outputs, labels), "accuracy": right}
        if outputs.shape != targets.shape:  # broadcasting would hide the mistake
            raise ValueError(f"the model returns {outputs.shape} for targets {targets.shape}")
        errors = jnp.square(outputs - targets).reshape(len(targets), -1).mean(1)
        return {"loss": errors, "mse": errors}

    def read(self) -> Data:
        episodes = {split: self.episodes(split) for split in SPLITS}
        return Data(episodes, example_shape(episodes["test"]))

    def target_shape(self, shape: Any) -> tuple[int | None, ...]:
        return _parsed(shape["targets"]).shape

    def recipe(self, plan: Plan, shape: Any) -> recipes.Recipe:
        one = tasks.Examples(**jax.tree.map(_parsed, shape))
        model = meta.FlaxModel(self.model(plan.method, one))

        def objective(params: Any, data: Any, key: Array, train: bool) -> tuple[Array, dict]:
            mask = getattr(data, "mask", None)
            if mask is None and self.metric == ACCURACY and data.targets.ndim == 2:
                mask = data.targets.sum(1)
            outputs, aux = model.apply(params, data.inputs, key=key, train=train, mask=mask)
            outputs, features = outputs if isinstance(outputs, tuple) else (outputs, None)
            weights = jnp.ones(len(data.targets)) if mask is None else mask
            means = {
                name: jnp.average(values.astype(outputs.dtype), weights=mask)
                for name, values in self.scores(outputs, data.targets).items()
            }
            targets = data.targets
            if self.metric == ACCURACY and targets.ndim == 1:
                targets = jax.nn.one_hot(targets, outputs.shape[-1])
            # Features depend on the inputs alone: only the targets tell tasks apart.
            seen = aux.get("features", outputs) if features is None else features, targets
            joined = jnp.hstack([part.reshape(len(weights), -1) for part in seen])
            return means.pop("loss"), aux | means | {"features": joined, "weights": weights}

        def init(key: Array) -> meta.State:
            example = jax.tree.map(lambda x: jnp.zeros((1, *x.shape), x.dtype), one)
            return learner.init(key, model.init(key, example.inputs), example)

        def predict(params: Any, support: Any, inputs: Any) -> Array:
            outputs = model.apply(params, inputs)[0]
            outputs = outputs[0] if isinstance(outputs, tuple) else outputs
            return jax.nn.softmax(outputs) if self.metric == ACCURACY else outputs

        learner = recipes.learner(plan, objective)
        return recipes.Recipe(model.module, learner, init, predict)


def example_shape(episodes: tasks.Episodes) -> dict[str, Any]:
    """Describes one example's arrays as strings such as `float32[3]`, which a run can store."""
    one = jax.eval_shape(jax.vmap(episodes.draw), episodes.stage(jax.random.key(0)[None])).support
    arrays = {"inputs": one.inputs, "targets": one.targets}
    return jax.tree.map(lambda array: f"{array.dtype}{list(array.shape[2:])}", arrays)


def _parsed(description: str) -> jax.ShapeDtypeStruct:
    dtype, bracket, sizes = description.partition("[")
    return jax.ShapeDtypeStruct(json.loads(bracket + sizes), dtype)
