"""Opens a finished run as a learner that is ready to adapt."""

import dataclasses
import functools
import importlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from camml_jax import meta
from camml_jax.data import pictures
from camml_jax.runs import checkpoints
from camml_jax.runs.methods import Recipe
from camml_jax.runs.settings import KINDS, Settings
from camml_jax.tasks import Examples
from camml_jax.tasks.images import to_float

# Imported on demand, because reinforcement learning needs an extra.
_RECIPES = {
    "sinusoid": "regression",
    "complete": "regression",
    "classify": "classification",
    "graph": "graphs",
    "rl": "policies",
}
_QUERIES_AT_ONCE = 128


def build(settings: Settings, shape: Sequence[int]) -> Recipe:
    module = importlib.import_module(f"camml_jax.runs.{_RECIPES[settings.kind]}")
    return module.build(settings, tuple(shape))


@dataclasses.dataclass(frozen=True)
class Trained:
    """The parameters that did best on validation tasks, with their learner and model."""

    settings: Any
    shape: tuple[int, ...]
    recipe: Recipe
    params: meta.MetaParams

    @functools.cached_property
    def _compiled(self) -> tuple[Callable, Callable]:
        if self.recipe.predict is None:
            raise ValueError(f"a {self.settings.kind} run adapts through `recipe.learner.run`")
        return jax.jit(self.recipe.learner.adapt, static_argnums=2), jax.jit(self.recipe.predict)

    def adapt(
        self, inputs: Any, targets: ArrayLike, steps: int | None = None
    ) -> Callable[[Any], Array]:
        """Adapts to a support set, and returns a function from inputs to predictions.

        A classifier takes one-hot `targets`, and predicts probabilities.
        """
        support = Examples(inputs, jnp.asarray(targets, jnp.float32))
        if support.targets.ndim != 2 or len(support.targets) != len(jax.tree.leaves(inputs)[0]):
            raise ValueError(f"`targets` must be [examples, outputs], not {support.targets.shape}")
        adapt, predict = self._compiled
        adapted = adapt(self.params, support, self.settings.eval_steps if steps is None else steps)
        return functools.partial(predict, adapted, support)

    def classify(
        self, support: Sequence[Any], labels: Sequence[str], queries: Sequence[Any]
    ) -> tuple[list[str], np.ndarray]:
        """Labels images, given as paths or `uint8` arrays, from a few labelled ones.

        Returns each query's label and its probability. Queries never affect each other.
        """
        if self.settings.kind != "classify":
            raise ValueError(
                f"only camml-classify runs label images, not a {self.settings.kind} run"
            )
        names = list(dict.fromkeys(labels))
        if len(names) < 2 or len(labels) != len(support):
            raise ValueError(
                "the support set needs a label for each image, and two classes or more"
            )

        def read(images: Sequence[Any], count: int) -> Array:
            decoded = np.stack([pictures.read(image, self.shape) for image in images])
            return to_float(jnp.asarray(np.resize(decoded, (count, *self.shape))))

        targets = np.eye(len(names))[[*map(names.index, labels)]]
        predict = self._inductive.adapt(read(support, len(support)), targets)
        parts = [np.zeros((0, len(names)))]
        for start in range(0, len(queries), _QUERIES_AT_ONCE):
            part = queries[start : start + _QUERIES_AT_ONCE]
            # Filling up the last part saves compiling for its size.
            parts.append(np.asarray(predict(read(part, min(len(queries), _QUERIES_AT_ONCE)))))
        probabilities = np.concatenate(parts)[: len(queries)]
        if not np.isfinite(probabilities).all():
            raise FloatingPointError("adaptation diverged on this support set")
        return [names[i] for i in probabilities.argmax(1)], probabilities.max(1)

    @functools.cached_property
    def _inductive(self) -> "Trained":
        settings = dataclasses.replace(self.settings, transductive=False)
        return dataclasses.replace(self, settings=settings, recipe=build(settings, self.shape))


def load(workdir: str | os.PathLike) -> Trained:
    checkpoint = checkpoints.restore(Path(workdir))
    if checkpoint is None:
        raise FileNotFoundError(f"{workdir} holds no checkpoint")
    notes = checkpoint.notes
    settings = KINDS[notes["kind"]].stored(notes["settings"])
    recipe = build(settings, notes["shape"])
    template = jax.eval_shape(recipe.init, jax.random.key(0)).params
    return Trained(settings, tuple(notes["shape"]), recipe, checkpoint.fill(template, "best"))
