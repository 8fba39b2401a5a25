"""Few-shot classification on frozen features: a pretrained model's, or a user's own embeddings.

The learner starts as the nearest mean of centred features, and learns a metric on top of it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import flax.linen
import jax.numpy as jnp
import numpy as np
from jax import Array

from camml_jax import meta, nn, pretrained, tasks
from camml_jax.pretrained.nearest_mean import directions
from camml_jax.problems import classifier, labelling
from camml_jax.problems.common import by_class
from camml_jax.runs import recipes
from camml_jax.runs.plan import Plan
from camml_jax.runs.problem import Data
from camml_jax.runs.trained import Trained

if TYPE_CHECKING:
    from camml_jax.problems.classify import Classify


class FeatureEpisodes(tasks.Episodes):
    """Few-shot classification of the rows of `features[items, width]`."""

    features: Array
    sampler: tasks.ClassSampler

    def plan(self, key: Array) -> Array:
        return self.sampler.choose(key)[0]

    def draw(self, staged: Array) -> meta.Task:
        return self.sampler.task(self.features[staged])


class Metric(flax.linen.Module):
    """Centres features `[examples, width]`, and maps them by `x ⊙ exp(a) + xUV`, at first `x`."""

    centre: tuple[float, ...]
    rank: int
    manifold: nn.Manifold | None

    @flax.linen.compact
    def __call__(self, features: Array, weights: None = None) -> nn.Features:
        width = len(self.centre)
        x = _unit(_unit(features) - np.array(self.centre, np.float32)) * math.sqrt(width)
        narrow = flax.linen.Dense(self.rank, use_bias=False, name="down")(x)
        zeros = flax.linen.initializers.zeros
        x *= jnp.exp(self.param("log_scale", zeros, (width,)))
        x += flax.linen.Dense(width, kernel_init=zeros, name="up")(narrow)
        if self.manifold is None:
            return nn.Features(x, None)
        x = jnp.pad(x, [(0, 0), (0, -width % self.manifold.factors)])
        curvature = nn.Curvature(self.manifold, name="manifold")
        return nn.Features(*nn.Rebase(curvature, name="rebase")(x))


def _unit(x: Any) -> Any:
    return x / ((x * x).sum(-1, keepdims=True) + 1e-24) ** 0.5


def nearest_mean(centre: np.ndarray | float, task: meta.Task) -> Array:
    """Returns the accuracy of the nearest class mean by cosine, after taking `centre` away."""
    support, query = (_unit(_unit(part.inputs) - centre) for part in task)
    cosines = query @ _unit(task.support.targets.T @ support).T
    return classifier.balanced_scores(cosines, task.query.targets)[1]["accuracy"]


def _model(problem: "Classify", revision: str | None) -> str | None:
    """Names the problem's pretrained model, at a run's own revision if it is on the Hub."""
    name = str(problem.backbone)
    if not name.startswith("hf:"):
        return None
    is_folder = Path(name.removeprefix("hf:")).is_dir()
    return f"{name.partition('@')[0]}@{revision}" if revision and not is_folder else name


def _same_revision(problem: "Classify", shape: Any, found: str | None) -> None:
    if found != shape["revision"]:
        raise ValueError(
            f"{problem.backbone} has changed since the run was trained on it: restore the model"
        )


def read(problem: "Classify", least: int, shape: Any = None) -> Data:
    """Returns tasks with at least `least` classes a split. A run's `shape` asks for a test."""
    model = _model(problem, shape["revision"] if shape else None)
    splits, revision = pretrained.embed_classes(
        problem.data, model, problem.image_size, seed=problem.split_seed, ways=least
    )
    used = ["test"] if shape and "test" in splits else list(splits)
    vectors = {
        split: directions(splits[split].features) if model else splits[split].features
        for split in used
    }
    if shape is None:  # without a train split, the driver will refuse the data
        centre = _unit(vectors.get("train", vectors[used[0]])).mean(0, dtype=float)
        shape = {"centre": centre.round(6).tolist(), "revision": revision}
    _same_revision(problem, shape, revision)
    episodes = {}
    for split, rows in vectors.items():
        if rows.shape[1] != len(shape["centre"]):
            raise ValueError(
                f"the {split} split has embeddings of width {rows.shape[1]}, and training has "
                f"{len(shape['centre'])}: embed them all with one model"
            )
        sampler = problem.sampler(split, splits[split].labels, splits[split].names)
        episodes[split] = FeatureEpisodes(jnp.asarray(rows), sampler)
    pinned = {"revision": revision} if revision else {}
    return Data(
        episodes,
        shape,
        {split: by_class(own.labels, own.names, own.digests) for split, own in splits.items()},
        problem.data,
        notes={"backbone": problem.backbone} | pinned,
        baselines={
            "nearest mean": functools.partial(nearest_mean, 0.0),
            "centred nearest mean": functools.partial(
                nearest_mean, np.array(shape["centre"], np.float32)
            ),
        },
        pinned=pinned,
    )


def recipe(problem: "Classify", plan: Plan, shape: Any) -> recipes.Recipe:
    centre = tuple(shape["centre"])
    backbone = Metric(centre, problem.width, classifier.backbone_manifold(plan.method))
    model = nn.Classifier(backbone, classifier.head(plan.method, attention=problem.attention))
    example = tasks.Examples(jnp.ones((2, len(centre))), jnp.eye(2))
    return classifier.recipe(plan, model, example, chunk=None)


def labeller(run: Trained) -> Callable:
    """Returns `Trained.classify` for a run."""
    problem = run.plan.problem
    if not (name := _model(problem, run.shape["revision"])):
        raise ValueError("this run reads embeddings, not images: pass them to its `adapt`")
    backbone = pretrained.load(name, problem.image_size)
    _same_revision(problem, run.shape, backbone.snapshot.revision)

    def embedded(images: Sequence[Any]) -> np.ndarray:
        return directions(backbone.embed(images))

    return functools.partial(labelling.classify, run, embedded)
