"""Image completion that starts as a Gaussian process, and learns to correct it."""

import dataclasses
from typing import Any

import flax.linen
import jax
import jax.numpy as jnp
from jax import Array

from camml_jax import meta
from camml_jax.meta.linalg import unbatched
from camml_jax.problems import baselines
from camml_jax.runs import recipes
from camml_jax.tasks import Examples

_REACHES = baselines.PICTURE_REACH, 0.1  # of the kernels; the first gives the starting guess
_GAIN = 4.0  # brings colours and deviations near unit size


def width(channels: int) -> int:
    """How many numbers describe a pixel: its place, and a colour and a deviation by kernel."""
    return 2 + len(_REACHES) * (channels + 1)


def described(support: Examples, places: Array | None) -> Array:
    """Returns `[pixels, width]` for `places[pixels, 2]`, from the support's first 1,024 pixels.

    With no places it describes each support pixel from the others alone, as a query would be.
    """
    known, colours = (array[: baselines.MOST_POINTS] for array in support[:2])
    points, count = support.inputs if places is None else places, len(known)
    centred, parts = colours - baselines.PICTURE_MEAN, [2 * points - 1]
    with jax.default_matmul_precision("highest"):
        for reach in _REACHES:
            own, across = (baselines.picture_kernel(x, known, reach) for x in (known, points))
            inverse = unbatched(jnp.linalg.inv)(own + baselines.PICTURE_NOISE * jnp.eye(count))
            mean, variance = across @ (inverse @ centred), own[0, 0] + baselines.PICTURE_NOISE
            variance -= (across @ inverse * across).sum(1, keepdims=True)
            if places is None:
                left_out = 1 / jnp.diag(inverse)[:, None]
                mean = mean.at[:count].set(centred - left_out * (inverse @ centred))
                variance = variance.at[:count].set(left_out)
            parts += [_GAIN * mean, _GAIN * jnp.sqrt(jnp.maximum(variance, 0)) - 2]
    return jnp.hstack(parts)


class Corrector(flax.linen.Module):
    """Maps `described` pixels to colours, at first the Gaussian process's, and to features."""

    backbone: flax.linen.Module
    channels: int

    @flax.linen.compact
    def __call__(self, pixels: Array) -> tuple[Array, Array]:
        features = self.backbone(pixels).values
        head = flax.linen.Dense(
            self.channels, kernel_init=flax.linen.initializers.zeros, name="head"
        )
        guess = pixels[:, 2 : 2 + self.channels]
        return baselines.PICTURE_MEAN + (guess + head(features)) / _GAIN, features


def from_places(recipe: recipes.Recipe) -> recipes.Recipe:
    """Makes a recipe for `described` pixels take their places instead."""
    learner: Any = recipe.learner
    plain: Any = recipe.predict

    def objective(params: Any, support: Examples, key: Array, train: bool) -> tuple[Array, dict]:
        pixels = support._replace(inputs=described(support, None))
        return learner.objective(params, pixels, key, train)

    def query_objective(params: Any, task: meta.Task, key: Array) -> tuple[Array, dict]:
        pixels = task.query._replace(inputs=described(task.support, task.query.inputs))
        return learner.objective(params, pixels, key, False)

    return recipe._replace(
        learner=dataclasses.replace(learner, objective=objective, query_objective=query_objective),
        predict=lambda params, support, places: plain(params, support, described(support, places)),
    )
