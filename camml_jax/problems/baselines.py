"""Untrained learners that a result has to beat. Each maps one task to its score.

Their constants did best on validation tasks.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.scipy import linalg
from jax.typing import ArrayLike

from camml_jax.meta import Task
from camml_jax.problems.classifier import balanced_scores

MOST_POINTS = 1024  # of a support set, whose solve is cubic
PICTURE_REACH, PICTURE_NOISE, PICTURE_MEAN = 0.4, 0.01, 0.5


def unit(x: ArrayLike) -> Array:
    """Scales each row to length 1, and leaves a row of zeros alone."""
    return jnp.asarray(x) / jnp.sqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-24)


def nearest_mean(task: Task, centre: ArrayLike = 0.0) -> Array:
    """Returns the accuracy of the nearest class mean by cosine, after taking `centre` away."""
    support, query = (unit(unit(part.inputs) - centre) for part in task)
    cosines = query @ unit(task.support.targets.T @ support).T
    return balanced_scores(cosines, task.query.targets)[1]["accuracy"]


def nearest_mean_of_pixels(task: Task) -> Array:
    support, query = (
        part._replace(inputs=part.inputs.reshape(len(part.inputs), -1)) for part in task
    )
    return nearest_mean(Task(support, query), unit(support.inputs).mean(0))


def _gaussian_process(task: Task, kernel: Callable, noise: float, mean: float) -> Array:
    """Returns the squared error of the posterior mean, for a kernel of two sets of points."""
    known, values = (array[:MOST_POINTS] for array in task.support)
    weights = linalg.solve(kernel(known, known) + noise * jnp.eye(len(known)), values - mean)
    predictions = mean + jnp.matmul(kernel(task.query.inputs, known), weights, precision="highest")
    return jnp.square(predictions - task.query.targets).mean()


def _distances(a: Array, b: Array) -> Array:
    return jnp.linalg.norm(a[:, None] - b, axis=-1)


def picture_kernel(a: Array, b: Array, reach: float = PICTURE_REACH) -> Array:
    return 0.3 + jnp.exp(-_distances(a, b) / reach)


def smooth_curve(task: Task) -> Array:
    """A Gaussian process for curves, which does not know that they are sine waves."""
    return _gaussian_process(
        task, lambda a, b: jnp.exp(-0.5 * (_distances(a, b) / 1.75) ** 2), noise=1e-4, mean=0
    )


def smooth_picture(task: Task) -> Array:
    """A Gaussian process for the colours of an image, around a level of its own."""
    return _gaussian_process(task, picture_kernel, PICTURE_NOISE, PICTURE_MEAN)
