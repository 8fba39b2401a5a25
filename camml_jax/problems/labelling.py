"""Labels a user's image files with a trained classifier."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from camml_jax.data import pictures
from camml_jax.runs.trained import Trained
from camml_jax.tasks.images import to_float

_QUERIES_AT_ONCE = 128


def labeller(run: Trained) -> Callable:
    """Returns `Trained.classify` for a run. It always normalises by the support set."""
    plan = run.plan.replace(transductive=False)
    inductive = dataclasses.replace(run, plan=plan, recipe=plan.problem.recipe(plan, run.shape))
    return functools.partial(_classify, inductive)


def _classify(
    run: Trained, support: Sequence[Any], labels: Sequence[str], queries: Sequence[Any]
) -> tuple[list[str], np.ndarray]:
    names = list(dict.fromkeys(labels))
    if len(names) < 2 or len(labels) != len(support):
        raise ValueError("the support set needs a label for each image, and two classes or more")

    def read(images: Sequence[Any], count: int) -> Array:
        decoded = np.stack([pictures.read(image, tuple(run.shape)) for image in images])
        return to_float(jnp.asarray(np.resize(decoded, (count, *run.shape))))

    targets = np.eye(len(names))[[*map(names.index, labels)]]
    predict = run.adapt(read(support, len(support)), targets)
    parts = [np.zeros((0, len(names)))]
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        part = queries[start : start + _QUERIES_AT_ONCE]
        # Filling up the last part saves compiling for its size.
        parts.append(np.asarray(predict(read(part, min(len(queries), _QUERIES_AT_ONCE)))))
    probabilities = np.concatenate(parts)[: len(queries)]
    if not np.isfinite(probabilities).all():
        raise FloatingPointError("adaptation diverged on this support set")
    return [names[i] for i in probabilities.argmax(1)], probabilities.max(1)
