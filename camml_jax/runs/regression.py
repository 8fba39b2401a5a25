"""The learner for sinusoids and image completion."""

from typing import Any

import chex
import jax.numpy as jnp
from jax import Array

from camml_jax import meta, nn
from camml_jax.runs import methods
from camml_jax.runs.settings import CompletionSettings, SinusoidSettings
from camml_jax.tasks import Examples


def build(
    settings: SinusoidSettings | CompletionSettings, shape: tuple[int, ...]
) -> methods.Recipe:
    """`shape` is the number of inputs and of outputs."""
    widths = (settings.width,) * settings.depth
    backbone = nn.MLP(widths, methods.manifold(settings), dtype=methods.layer_dtype(settings))
    model = nn.Regressor(backbone, outputs=shape[1])

    def objective(params: Any, data: Examples) -> tuple[Array, dict]:
        (predictions, features), aux = methods.apply(model, params, data.inputs)
        chex.assert_equal_shape([predictions, data.targets])  # broadcasting would hide a mistake
        error = jnp.square(predictions - data.targets).mean()
        # Features depend on the inputs alone: only the targets tell tasks apart.
        return error, aux | {
            "mse": error,
            "features": jnp.concatenate([features, data.targets], -1),
        }

    large: dict = {"chunk": methods.chunk(settings)} if settings.kind == "complete" else {}
    learner = methods.supervised(settings, objective, **large)

    def init(key: Array) -> meta.State:
        example = Examples(*(jnp.zeros((1, size)) for size in shape))
        return learner.init(key, model.init(key, example.inputs), example)

    return methods.Recipe(
        model, learner, init, lambda params, support, x: model.apply(params, x)[0]
    )
