"""Fits the linear mixed model, and the pooled one that has no task effects.

A task's outputs are `x (W + L e)`, where `W` is shared and the task's own effects `e` are standard
normal. Numbers add normal noise, and classes follow the softmax of the outputs.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

Rows = tuple[np.ndarray, np.ndarray]  # one task's inputs and targets

_MOST_EFFECTS = 64
_ROUNDS = 15
_EM_STEPS = 8  # in a round
_LEAST_NOISE = 3e-3  # of the target's deviation; float32 cannot solve for less
_LEAST_PENALTY = 0.01
_LONGEST_STEP = 3.0  # in logits
# A sample of a huge table fixes so few parameters as well as the whole does.
_MOST_CELLS = 2 * 10**7
_MOST_WORK = 10**8  # in inverting a matrix for each task
_MOST_TASKS = 3000


class Linear(NamedTuple):
    """A fitted linear model, in units in which the noise has deviation 1.

    Attributes:
        weights: `W`, as `[inputs, outputs]`.
        loadings: `L`, as `[inputs, effects]`. `L Lᵀ` is the covariance of a task's weights.
        noise: That unit, as a share of the fitted targets' unit. It is 1 for classes.
    """

    weights: np.ndarray
    loadings: np.ndarray
    noise: float

    def stored(self) -> list:
        """Returns the model as JSON holds it."""
        return [self.weights.tolist(), self.loadings.tolist(), self.noise]

    @classmethod
    def restored(cls, stored: Sequence[Any]) -> "Linear":
        """Undoes `stored`."""
        weights, loadings, noise = stored
        return cls(np.array(weights, np.float32), np.array(loadings, np.float32), noise)


def newton_weights(probabilities: Any, labels: Any) -> Any:
    """Returns the weights `[rows, classes]` of a Newton step on the cross-entropy.

    They bound the softmax's Hessian by a diagonal, so that each class is solved alone, and are
    exact for two classes. They grow where a step would otherwise overshoot.
    """
    least = abs(labels - probabilities) / _LONGEST_STEP
    return (2 * probabilities * (1 - probabilities)).clip(least) + 1e-6


def pooled(tasks: Sequence[Rows]) -> Linear:
    """Fits one ridge or softmax regression to all tasks. It takes what `mixed` takes."""
    return _fit(tasks, np.zeros((tasks[0][0].shape[1], 0)), 0.0)


def mixed(tasks: Sequence[Rows], shrinkage: float) -> Linear:
    """Fits the mixed model by EM, with Laplace's approximation for classes.

    Args:
        tasks: In random order, each task's inputs `[rows, inputs]`, of which the first is 1, and
            its standardised targets `[rows, 1]` or one-hot labels `[rows, classes]`.
        shrinkage: Weakens the correlations between effects, as if this many more tasks for each
            effect had shown none.
    """
    return _fit(tasks, _varying(tasks), shrinkage)


def _varying(tasks: Sequence[Rows]) -> np.ndarray:
    """Returns `[inputs, effects]`: the intercept, and the directions that vary within tasks."""
    centred = np.concatenate([x - x.mean(0, dtype=float) for x, _ in _sample(tasks, 1)])
    axes = np.eye(centred.shape[1])
    slopes = axes[:, centred.std(0) > 1e-6]
    if slopes.shape[1] >= _MOST_EFFECTS:
        slopes = np.linalg.eigh(centred.T @ centred)[1][:, 1 - _MOST_EFFECTS :]
    return np.c_[axes[0], slopes]


def _sample(tasks: Sequence[Rows], effects: int) -> list[Rows]:
    """Returns the first tasks and their first rows, in float64, as far as the budgets reach."""
    width, outputs = (part.shape[1] for part in tasks[0])
    cells = width * outputs
    affordable = min(_MOST_CELLS // (cells * effects), _MOST_WORK // (outputs * effects**3))
    tasks = tasks[: np.clip(affordable, 50, _MOST_TASKS)]
    sizes, most = np.array([len(x) for x, _ in tasks]), max(len(x) for x, _ in tasks)
    while most > 32 and np.minimum(sizes, most).sum() * cells > _MOST_CELLS:
        most = most * 3 // 4
    return [(x[:most].astype(float), y[:most].astype(float)) for x, y in tasks]


class _Moments(NamedTuple):
    """Weighted products of the inputs `x`, the effects' inputs `z` and the responses `y`.

    Those with `z` are stacked by task and output, and the others by output.
    """

    xx: np.ndarray
    xy: np.ndarray
    zx: np.ndarray
    zz: np.ndarray
    zy: np.ndarray


def _moments(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, basis: np.ndarray, spans: list[slice]
) -> _Moments:
    weighted, y, z = x.T * weights.T[:, None], y.T[..., None], x @ basis
    zx = np.stack([weighted[..., span] @ z[span] for span in spans]).mT
    xy = np.stack([weighted[..., span] @ y[:, span] for span in spans])
    return _Moments(weighted @ x, xy.sum(0), zx, zx @ basis, basis.T @ xy)


def _shared_weights(
    moments: _Moments, covariance: np.ndarray, variance: float, penalty: float
) -> tuple[np.ndarray, float]:
    """Returns weights `[outputs, inputs, 1]` by generalised least squares, and the next penalty."""
    absorbed = _posterior(covariance, moments.zz, variance) @ moments.zx / variance
    precision = moments.xx - np.einsum("tkqi,tkqj->kij", moments.zx, absorbed, optimize=True)
    outputs, width, _ = precision.shape
    ridge = np.where(np.arange(width) == 0, _LEAST_PENALTY, penalty) * variance
    inverse = np.linalg.inv(precision + np.diag(ridge))
    weights = inverse @ (moments.xy - (absorbed.mT @ moments.zy).sum(0))
    # MacKay's rule: the number of weights that the data determines, over their sum of squares.
    determined = np.sum((inverse * precision)[:, 1:]) * _freedom(outputs) / outputs
    return weights, np.clip(determined / (np.sum(weights[:, 1:] ** 2) + 1e-9), _LEAST_PENALTY, 1e6)


def _freedom(outputs: int) -> int:
    return max(outputs - 1, 1)  # a softmax ignores what all its logits share


def _posterior(covariance: np.ndarray, zz: np.ndarray, variance: float) -> np.ndarray:
    """The covariance of each task's effects, given its rows."""
    return np.linalg.inv(np.linalg.inv(covariance) + zz / variance)


def _fit(tasks: Sequence[Rows], basis: np.ndarray, shrinkage: float) -> Linear:
    """Alternates least squares for the shared weights with EM for the variances."""
    width, count = basis.shape
    tasks = _sample(tasks, max(count, 1))
    x, y = (np.concatenate(part) for part in zip(*tasks, strict=True))
    ends = np.cumsum([len(own) for own, _ in tasks])
    spans, outputs = [*map(slice, [0, *ends], ends)], y.shape[1]
    kept = len(tasks) / (len(tasks) + shrinkage * count)

    shared, effects = np.zeros((outputs, width, 1)), np.zeros((len(tasks), outputs, count, 1))
    covariance = np.diag(np.where(np.arange(count) == 0, 0.3, 0.1 / max(count, 1)))
    variance, penalty = 1.0, 1.0
    if outputs == 1:
        moments = _moments(x, y, np.ones_like(y), basis, spans)
    for _ in range(_ROUNDS):
        if outputs > 1:  # a Newton step is a weighted regression
            own = (shared + basis @ effects)[..., 0].mT
            logits = np.concatenate([x[span] @ w for span, w in zip(spans, own, strict=True)])
            probabilities = special.softmax(logits, 1)
            weights = newton_weights(probabilities, y)
            moments = _moments(x, logits + (y - probabilities) / weights, weights, basis, spans)
        shared, penalty = _shared_weights(moments, covariance, variance, penalty)

        zz, zr = moments.zz, moments.zy - moments.zx @ shared
        squares = np.sum((y.T[..., None] - x @ shared) ** 2)
        for _ in range(_EM_STEPS):
            spread = _posterior(covariance, zz, variance)
            effects = spread @ zr / variance
            flat = effects.reshape(len(tasks) * outputs, count)
            second = flat.T @ flat / (len(tasks) * _freedom(outputs)) + spread.mean((0, 1))
            covariance = kept * second + np.diag((1 - kept) * np.diag(second) + 1e-10)
            if outputs == 1:
                explained = np.sum(effects * (2 * zr - zz @ effects)) - np.sum(zz * spread)
                variance = max((squares - explained) / len(y), _LEAST_NOISE**2)

    noise, (values, vectors) = float(np.sqrt(variance)), np.linalg.eigh(covariance)
    loadings = basis @ vectors * np.sqrt(values.clip(0))
    return Linear(shared[..., 0].T / noise, loadings / noise, noise)
