"""Classifies a backbone's features by the nearest class mean, without training.

The constants were chosen on CIFAR-FS's and mini-ImageNet's validation classes, and on the breeds
of dog among mini-ImageNet's training classes.
"""

import math
from typing import NamedTuple

import numpy as np

from camml_jax.data.vectors import unit

_PATCH_WEIGHT = 0.2  # beside the class token. More helps coarse classes, and harms fine ones.
_SHARPNESS = 22  # from a cosine to a logit, given many examples
_HALF_SHARP_SHOTS = 0.22
_USUAL_SCATTER = 0.07  # of the cosines between images of different classes
_MOST_SCATTER = 0.11  # as on the validation classes; the rule is not trusted beyond them
_MOST_COMPARED = 500
_SHARPNESS_SPREAD = 0.25  # the prior's deviation of its logarithm
_ROUNDS = 4
_SUPPORT_WEIGHT = 2  # an example's, beside a query's
_PRIOR_QUERIES = 8  # added to each class's count, so that a few queries say little about shares
_CAUTION = 0.85  # queries that agree with each other are not independent evidence


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def directions(features: np.ndarray) -> np.ndarray:
    """Maps `Backbone.features`, `[n, 2 * width]`, to unit vectors `[n, width]` to compare."""
    token, patches = np.hsplit(features, 2)
    return unit(unit(token) + _PATCH_WEIGHT * unit(patches))


def _cosines(points: np.ndarray, sums: np.ndarray, own: np.ndarray | float = 0) -> np.ndarray:
    """Returns `[n, classes]` cosines of unit points with class sums, less their `own` weight."""
    products = points @ sums.T
    squares = (sums**2).sum(1) - 2 * own * products + own**2
    return (products - own) / np.sqrt(np.maximum(squares, 1e-6))


def _scatter(points: np.ndarray, labels: np.ndarray) -> float:
    """Returns how much cosines vary across classes, which shows even with one example of each.

    Where they vary much, as among breeds of dog, a lead in cosine is weaker evidence.
    """
    step = len(points) // _MOST_COMPARED + 1
    points, labels = points[::step], labels[::step]
    across = (points @ points.T)[labels[:, None] < labels]
    if len(across) < 2:
        return _USUAL_SCATTER
    # The usual value counts as two more pairs.
    return math.sqrt((len(across) * across.var() + 2 * _USUAL_SCATTER**2) / (len(across) + 1))


class NearestMean(NamedTuple):
    """Gives class `c` the probability `softmax(sharpness · cos(x, sums[c]) + log_prior[c])`.

    Attributes:
        sums: `[classes, width]`, the sum of each class's `directions`.
        sharpness: The inverse temperature.
        log_prior: `[classes]`, up to a constant.
        held_out: For each example whose class has another, whether the rest label it rightly.
    """

    sums: np.ndarray
    sharpness: float
    log_prior: np.ndarray
    held_out: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray, labels: np.ndarray) -> "NearestMean":
        """Fits examples `[n, 2 * width]` with `[n]` labels from 0, of which each must occur.

        The sharpness is the most probable one, given how each example is labelled by the rest.
        """
        points = directions(features)
        scatter = min(_scatter(points, labels), _MOST_SCATTER)
        return cls.fit_points(points, labels, _SHARPNESS * (_USUAL_SCATTER / scatter) ** 0.75)

    @classmethod
    def fit_points(cls, points: np.ndarray, labels: np.ndarray, sharpness: float) -> "NearestMean":
        """Fits any unit vectors `[n, width]`, given the usual `sharpness` for many examples."""
        counts = np.bincount(labels)
        members = np.eye(len(counts), dtype=np.float32)[labels]
        sums, spare = members.T @ points, counts[labels] > 1
        cosines, truth = _cosines(points[spare], sums, members[spare]), labels[spare]
        usual = sharpness / (1 + _HALF_SHARP_SHOTS * float(np.mean(1 / counts)))

        def log_posterior(shift: float) -> float:
            right = _softmax(usual * np.exp(shift) * cosines)[np.arange(len(truth)), truth]
            return np.log(right + 1e-6).sum() - (shift / _SHARPNESS_SPREAD) ** 2 / 2

        shift = max(np.linspace(-1.5, 1.5, 61), key=log_posterior)
        return cls(
            sums, usual * float(np.exp(shift)), np.zeros(len(counts)), cosines.argmax(1) == truth
        )

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        """Returns `[n, classes]` for queries `[n, 2 * width]`, each on its own."""
        return self.at_points(directions(features))

    def at_points(self, points: np.ndarray) -> np.ndarray:
        """Returns `[n, classes]` for unit vectors `[n, width]`."""
        return _softmax(self.sharpness * _cosines(points, self.sums) + self.log_prior)

    def informed_by(self, features: np.ndarray) -> tuple["NearestMean", np.ndarray]:
        """Moves the means towards unlabelled queries, and estimates how common each class is.

        These are a few rounds of expectation-maximisation, in which no query votes for itself.

        Returns:
            The classifier for further queries, and the probabilities `[n, classes]` of these.
        """
        points, shares = directions(features), self.probabilities(features)
        sharpness = _CAUTION * self.sharpness
        for _ in range(_ROUNDS):
            sums = _SUPPORT_WEIGHT * self.sums + shares.T @ points
            counts = _PRIOR_QUERIES + shares.sum(0)
            shares = _softmax(sharpness * _cosines(points, sums, shares) + np.log(counts - shares))
        return NearestMean(sums, sharpness, np.log(counts), self.held_out), shares
