"""Labels a user's image files with a trained classifier."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from camml_jax.data import pictures
from camml_jax.runs.trained import Trained
from camml_jax.tasks.images import to_float

_QUERIES_AT_ONCE = 128


def labeller(run: Trained) -> Callable:
    """Returns `Trained.classify` for a run on pixels. It always normalises by the support set."""
    plan = run.plan.replace(transductive=False)
    inductive = dataclasses.replace(run, plan=plan, recipe=plan.problem.recipe(plan, run.shape))

    def decoded(images: Sequence[Any]) -> Any:
        pixels: Any = np.stack([pictures.read(image, tuple(run.shape)) for image in images])
        return to_float(pixels.astype(np.float32))

    return functools.partial(classify, inductive, decoded)


def classify(
    run: Trained,
    read: Callable[[Sequence[Any]], np.ndarray],
    support: Sequence[Any],
    labels: Sequence[str],
    queries: Sequence[Any],
) -> tuple[list[str], np.ndarray]:
    """`Trained.classify`, given how to `read` images into the model's inputs."""
    names = list(dict.fromkeys(labels))
    if len(names) < 2 or len(labels) != len(support):
        raise ValueError("the support set needs a label for each image, and two classes or more")
    predict = run.adapt(read(support), np.eye(len(names))[[*map(names.index, labels)]])
    parts, size = [np.zeros((0, len(names)))], min(len(queries), _QUERIES_AT_ONCE)
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        inputs = read(queries[start : start + _QUERIES_AT_ONCE])
        # Filling up the last part saves compiling for its size.
        parts.append(np.asarray(predict(np.resize(inputs, (size, *inputs.shape[1:])))))
    probabilities = np.concatenate(parts)[: len(queries)]
    if not np.isfinite(probabilities).all():
        raise FloatingPointError("adaptation diverged on this support set")
    return [names[i] for i in probabilities.argmax(1)], probabilities.max(1)
