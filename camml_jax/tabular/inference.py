"""Infers one task's effects from its support set, and scores the predictions that follow."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from camml_jax.meta import Task
from camml_jax.meta.linalg import solve_symmetric
from camml_jax.tabular.mixed import Linear, newton_weights
from camml_jax.tasks import Padded

_NEWTON_STEPS = 12


class Prior(NamedTuple):
    """What a model expects of some rows: outputs `mean + loadings e`, for standard normal `e`.

    One output is a number, in units of the noise. Several are logits.

    Attributes:
        mean: `[rows, outputs]`.
        loadings: `[rows, effects]`.
    """

    mean: Array
    loadings: Array

    @classmethod
    def of(cls, model: Linear, inputs: Array) -> "Prior":
        """Returns a linear model's prior for `inputs[rows, width]`."""
        return cls(_dot(inputs, model.weights), _dot(inputs, model.loadings))

    def outputs(self, effects: Array) -> Array:
        """Returns `[rows, outputs]` for a task's `effects[effects, outputs]`."""
        return self.mean + _dot(self.loadings, effects)


def _dot(first: Array, second: ArrayLike) -> Array:
    # An accelerator's rounded products would swamp the noise of a precise table.
    return jnp.matmul(first, second, precision=lax.Precision.HIGHEST)


def _ridge(design: Array, response: Array) -> Array:
    """Minimises `‖design e - response‖² + ‖e‖²`, by the smaller of the two linear systems."""
    rows, count = design.shape
    if rows < count:
        return _dot(design.T, solve_symmetric(_dot(design, design.T) + jnp.eye(rows), response))
    return solve_symmetric(_dot(design.T, design) + jnp.eye(count), _dot(design.T, response))


def effects(prior: Prior, support: Padded, noise: float) -> Array:
    """Returns the likeliest effects `[effects, outputs]`, given the prior for the support rows."""
    start = jnp.zeros((prior.loadings.shape[1], prior.mean.shape[1]))
    if not start.size:
        return start
    mask = support.mask[:, None]
    if start.shape[1] == 1:
        return _ridge(prior.loadings * mask, support.targets / noise - prior.mean)

    def newton(prior: Prior, effects: Array) -> Array:
        own = _dot(prior.loadings, effects)
        probabilities = jax.nn.softmax(prior.mean + own)
        root = lax.stop_gradient(jnp.sqrt(newton_weights(probabilities, support.targets)))
        response = root * own + (support.targets - probabilities) / root
        designs = (root * mask).T[..., None] * prior.loadings
        return jax.vmap(_ridge, (0, 1), 1)(designs, response)

    # At the optimum, one more step has the optimum's derivative: exactly so for two classes.
    held = lax.stop_gradient(prior)
    return newton(prior, lax.fori_loop(0, _NEWTON_STEPS, lambda _, e: newton(held, e), start))


def scores(outputs: Array, rows: Padded, noise: float, scale: float) -> dict[str, Array]:
    """Returns the rows' mean negative log-likelihood as `loss`, and their `accuracy` or `mse`.

    Args:
        outputs: `[rows, outputs]`.
        rows: Their standardised targets or one-hot labels, and their mask.
        noise: The outputs' unit, in standard deviations of the target.
        scale: One standard deviation, in the target's own units.
    """
    if outputs.shape[1] == 1:
        squares = jnp.square(outputs - rows.targets / noise)[:, 0]
        each = {"loss": squares / 2, "mse": squares * (noise * scale) ** 2}
    else:
        right = outputs.argmax(1) == rows.targets.argmax(1)
        each = {"loss": optax.softmax_cross_entropy(outputs, rows.targets), "accuracy": right}
    return {name: jnp.average(x.astype(float), weights=rows.mask) for name, x in each.items()}


def linear_scores(model: Linear, task: Task, scale: float) -> dict[str, Array]:
    """Returns a linear model's `scores` on a task's queries."""
    own = effects(Prior.of(model, task.support.inputs), task.support, model.noise)
    return scores(Prior.of(model, task.query.inputs).outputs(own), task.query, model.noise, scale)
