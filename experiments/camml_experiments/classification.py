"""The experiment of `camml-classify`, with its optional pre-training."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from camml_experiments import driver
from camml_experiments.experiment import Experiment
from camml_experiments.request import Request
from camml_jax import meta
from camml_jax.data import images
from camml_jax.data.cache import ImageSet
from camml_jax.meta import trees
from camml_jax.runs import checkpoints, classification, pretraining
from camml_jax.tasks import ClassSampler, ImageBatches, ImageEpisodes

_PRETRAINING_BATCH = 128


def _episodes(settings: Any, split: str, found: ImageSet) -> ImageEpisodes:
    training = split == "train"
    sampler = ClassSampler.create(
        found.labels,
        found.names,
        split,
        ways=settings.ways,
        shots=settings.shots,
        queries=settings.queries,
        variants=4 if training and settings.rotations else 1,
    )
    return ImageEpisodes.of(
        found.images, sampler, training and settings.flip, training and settings.crop
    )


def _pretrained(request: Request, splits: Mapping[str, ImageSet], state: meta.State) -> meta.State:
    """Pre-trains a flat backbone, or reuses one, and starts `state` from it."""
    settings, train = pretraining.own_settings(request.settings), splits["train"]
    folder = Path(request.settings.pretrain_dir or request.workdir / "pretraining")
    members = np.flatnonzero(train.labels >= 0)
    batches = ImageBatches.of(
        train.images,
        jnp.asarray(members),
        jnp.asarray(train.labels[members]),
        _PRETRAINING_BATCH // settings.meta_batch,
        settings.flip,
        settings.crop,
    )
    held_out = _episodes(settings, "val", splits["val"])
    build = functools.partial(pretraining.build, classes=len(train.names))
    experiment = Experiment(
        {"train": batches, "val": held_out, "test": held_out}, train.images.shape[1:], build
    )
    with driver.trained(
        request._replace(settings=settings, workdir=folder), experiment, wait=True
    ) as (_, progress, _):
        backbone = trees.pick(progress.best, "^model/params/backbone/")
    return state._replace(params=trees.put(state.params, backbone))


def experiment(request: Request) -> Experiment:
    settings, side, channels = request.settings, request.settings.image_size, 0
    if request.eval_only and (checkpoint := checkpoints.restore(request.workdir)):
        side, _, channels = checkpoint.notes["shape"]
    splits = images.load_classes(
        settings.data, side, channels, seed=settings.split_seed, ways=settings.ways
    )
    used = {
        s: found for s, found in splits.items() if s == "test" or not request.eval_only
    } or splits
    return Experiment(
        {split: _episodes(settings, split, found) for split, found in used.items()},
        next(iter(splits.values())).images.shape[1:],
        classification.build,
        notes={
            "normalisation": "transductive" if settings.transductive else "inductive",
            "backbone": f"{settings.backbone} x {settings.width}",
        },
        warm_start=lambda state: (
            _pretrained(request, splits, state) if settings.pretrain_steps else state
        ),
    )
