"""Tasks of frozen features: a pretrained model's, or a user's own embeddings."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from camml_jax import pretrained
from camml_jax.data.vectors import unit
from camml_jax.problems import baselines, labelling
from camml_jax.problems.common import by_class
from camml_jax.problems.metric_learning import FeatureEpisodes
from camml_jax.runs.problem import Data
from camml_jax.runs.trained import Trained

if TYPE_CHECKING:
    from camml_jax.problems.classify import Classify


def _joined(features: np.ndarray) -> np.ndarray:
    """Gives the class token and the mean patch token equal weight, which validated best."""
    return np.hstack([unit(token) for token in np.hsplit(features, 2)])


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
        split: _joined(splits[split].features) if model else splits[split].features
        for split in used
    }
    if shape is None:  # without a train split, the driver will refuse the data
        centre = np.mean(
            np.asarray(baselines.unit(vectors.get("train", vectors[used[0]]))), 0, float
        )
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
            "nearest mean": baselines.nearest_mean,
            "centred nearest mean": functools.partial(
                baselines.nearest_mean, centre=np.array(shape["centre"], np.float32)
            ),
        },
        pinned=pinned,
    )


def labeller(run: Trained) -> Callable:
    """Returns `Trained.classify` for a run."""
    problem = run.plan.problem
    if not (name := _model(problem, run.shape["revision"])):
        raise ValueError("this run reads embeddings, not images: pass them to its `adapt`")
    backbone = pretrained.load(name, problem.image_size)
    _same_revision(problem, run.shape, backbone.snapshot.revision)

    def embedded(images: Sequence[Any]) -> np.ndarray:
        return _joined(backbone.embed(images))

    return functools.partial(labelling.classify, run, embedded)
