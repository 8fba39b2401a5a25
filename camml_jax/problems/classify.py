"""Few-shot image classification: the problem of `camml-classify`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etils import epy

from camml_jax.problems.common import BUILT_IN, WithBackbone, backbone_option, by_class, data_option
from camml_jax.runs.method import ADAPTS, CURVED_LAYERS, Method
from camml_jax.runs.options import Needs, option
from camml_jax.runs.plan import Plan
from camml_jax.runs.problem import ACCURACY, Data

with epy.lazy_imports():  # so that `--help` and bad flags are answered at once
    import jax.numpy as jnp
    import numpy as np

    from camml_jax import meta, nn, tasks
    from camml_jax.data import arrays, benchmarks, cache, images, npz
    from camml_jax.problems import (
        baselines,
        classifier,
        frozen,
        labelling,
        metric_learning,
        pretraining,
    )
    from camml_jax.runs import recipes

if TYPE_CHECKING:
    from camml_jax.runs.trained import Trained

_NETWORKS = "conv4", "resnet12"
_EMBEDDINGS = "embeddings"
_PRETRAINS = Needs("--pretrain_steps", lambda plan: plan.problem.pretrain_steps)
_TRAINS_BACKBONE = Needs("a backbone that is trained", lambda plan: not plan.problem.is_frozen)
_CONVOLUTIONS = Needs("conv4 or resnet12", lambda plan: plan.problem.backbone in _NETWORKS)
_CONV4 = Needs("conv4", lambda plan: plan.problem.backbone == "conv4")
_READS_IMAGES = Needs("images", lambda plan: plan.problem.backbone != _EMBEDDINGS)
_HAS_HEAD = Needs(
    "inner steps and a backbone that is trained",
    lambda plan: ADAPTS.holds(plan) and _TRAINS_BACKBONE.holds(plan),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classify(WithBackbone):
    """Labels images of classes that it has never seen, from a few examples of each.

    Attributes:
        backbone: `conv4` or `resnet12`; a frozen pretrained model, as `hf:NAME` or a folder;
            `embeddings`, which is chosen by itself for data that holds them; or a function that
            returns a Flax module, as `nn.OwnBackbone` takes.
        data: A folder or an archive of images, a benchmark's `NAME` or `NAME:PATH`, or `tfds:NAME`.
        split_seed: Seeds the class split of data that has none.
        ways: Classes in a task.
        shots: Support images for each class.
        queries: Query images for each class.
        image_size: The side of the images. 0 keeps a common one up to 84, and is otherwise 84.
        flip: Mirror training images at random.
        crop: Shift training images at random.
        jitter: Change training images' saturation, contrast and brightness at random.
        rotations: Add each training class's quarter turns as new classes.
        width: The channels of Conv-4, or of ResNet-12's first block. On frozen features, the rank
            of the learned metric.
        last_width: If set, Conv-4's last block has this many channels, and keeps their maxima.
        head: Where class vectors start, as in `nn.AttentionHead`.
        attention: Weigh the factors' inner products by attention.
        transductive: Normalise queries by their own batch, as the papers do.
        pretrain_steps: Supervised updates of the flat backbone beforehand, on 128 images each.
        pretrain_head: Whether those classify by a `linear` layer, or by the `cosine` with a vector
            for each class, as the few-shot head will.
        pretrain_dir: A folder that keeps the pre-training, for other runs to share.
    """

    kind, metric, has_prototypes = "classify", ACCURACY, True

    backbone: str | Callable = backbone_option(*_NETWORKS, "hf:NAME", _EMBEDDINGS)
    data: str = data_option("A folder or zip, a benchmark's NAME or NAME:PATH, or tfds:NAME.")
    split_seed: int = option(0, "Seeds the split of data that has none.", may_change="in a test")
    ways: int = option(5, "Classes in a task.", 2, 1000, may_change="in a test")
    shots: int = option(1, "Support images a class.", 1, 1000, may_change="in a test")
    queries: int = option(15, "Query images a class.", 1, 1000, may_change="in a test")
    image_size: int = option(
        0, "Side of the images; 0 keeps a common one up to 84.", 0, 1024, needs=_READS_IMAGES
    )
    flip: bool = option(False, "Mirror training images at random.", needs=_TRAINS_BACKBONE)
    crop: bool = option(False, "Shift training images at random.", needs=_TRAINS_BACKBONE)
    jitter: bool = option(False, "Recolour training images at random.", needs=_TRAINS_BACKBONE)
    rotations: bool = option(
        False, "Add each training class's quarter turns as new classes.", needs=_TRAINS_BACKBONE
    )
    width: int = option(
        64, "Channels of the first block, or a frozen metric's rank.", 1, 2048, needs=BUILT_IN
    )
    last_width: int = option(
        0,
        "Channels of a last block that keeps their maxima; 0 for a plain one.",
        0,
        8192,
        needs=_CONV4,
    )
    head: str = option(
        "prototypes",
        "Where class vectors start.",
        of=("prototypes", "shared", "per_class"),
        needs=_HAS_HEAD,
    )
    attention: bool = option(True, "Weigh the factors by attention.", needs=CURVED_LAYERS)
    transductive: bool = option(
        False,
        "Normalise queries by their own batch, as the papers do.",
        needs=_CONVOLUTIONS,
        may_change="in a test",
    )
    pretrain_steps: int = option(
        0, "Supervised updates of the flat backbone, on 128 images each.", needs=_TRAINS_BACKBONE
    )
    pretrain_head: str = option(
        "linear", "How the pre-training classifies.", of=("linear", "cosine"), needs=_PRETRAINS
    )
    pretrain_dir: str = option(
        "", "Keeps the pre-training, for runs to share.", needs=_PRETRAINS, may_change="always"
    )

    def __post_init__(self) -> None:
        backbone = self.backbone
        if isinstance(backbone, str) and backbone not in (*_NETWORKS, _EMBEDDINGS):
            folder = Path(backbone.removeprefix("hf:")).expanduser()
            backbone = f"hf:{folder.resolve()}" if backbone and folder.is_dir() else backbone
        if backbone != _EMBEDDINGS and _holds_embeddings(self.data):
            if backbone != "conv4":  # the default
                raise ValueError(f"{self.data} holds embeddings, not images: remove --backbone")
            backbone = _EMBEDDINGS
        object.__setattr__(self, "backbone", backbone)
        super().__post_init__()

    @property
    def is_frozen(self) -> bool:
        """Whether the learner reads features that it cannot change."""
        return self.backbone not in _NETWORKS and not self.has_own_backbone

    def idle(self, plan: Plan) -> dict[str, str]:
        return {} if _CONVOLUTIONS.holds(plan) else {"bfloat16": _CONVOLUTIONS.what}

    def defaults(self, method: Method) -> dict[str, Any]:
        chosen = {
            "meta_batch": 2,
            "inner_steps": 2,
            "eval_inner_steps": 2,
            "factors": 16,
            "outer_rate": 2e-3,
            "multi_step_loss": False,
            "gap_layers": "backbone.*kernel$",
        }
        if self.is_frozen:
            chosen |= {
                "steps": 300,
                "meta_batch": 8,
                "inner_steps": 1,
                "eval_inner_steps": 1,
                "eval_every": 25,
                "val_tasks": 400,
                "validate_start": True,
                "outer_rate": 1e-3,
                "point_spread": 0.01,
            }
        return chosen

    def read(self) -> Data:
        data = frozen.read(self, self.ways) if self.is_frozen else self._read_images()
        names = {split: sorted(classes) for split, classes in data.classes.items()}
        together = [name for own in names.values() for name in own]
        is_seeded = len(together) >= 3 * self.ways and names == benchmarks.split_classes(
            together, self.split_seed, self.ways
        )
        idle = {} if is_seeded else {"split_seed": "data without splits of its own"}
        return dataclasses.replace(data, idle=idle)

    def _read_images(self) -> Data:
        splits = images.load_classes(
            self.data, self.image_size, seed=self.split_seed, ways=self.ways
        )
        return self._data(
            splits, {name: self.episodes(name, found) for name, found in splits.items()}
        )

    def read_test(self, trained_on: Classify, shape: Any) -> Data:
        # A seeded split depends on the ways, so the run's own data keeps those of its training.
        ways = trained_on.ways if self.data == trained_on.data else self.ways
        if self.is_frozen:
            return frozen.read(self, ways, shape)
        splits = images.load_classes(self.data, shape[0], shape[2], seed=self.split_seed, ways=ways)
        used = ["test"] if "test" in splits else splits
        return self._data(splits, {name: self.episodes(name, splits[name]) for name in used})

    def sampler(self, split: str, labels: np.ndarray, names: Sequence[str]) -> tasks.ClassSampler:
        """Returns what chooses the examples of one split's tasks."""
        sizes = {"ways": self.ways, "shots": self.shots, "queries": self.queries}
        variants = 4 if split == "train" and self.rotations else 1
        return tasks.ClassSampler.create(labels, names, split, **sizes, variants=variants)

    def episodes(self, split: str, found: cache.ImageSet) -> tasks.Episodes:
        """Returns the tasks of one split's images."""
        sampler, training = self.sampler(split, found.labels, found.names), split == "train"
        changes = (self.flip, self.crop, self.jitter) if training else ()
        return tasks.ImageEpisodes.of(found.images, sampler, *changes)

    def _data(self, splits: Mapping[str, cache.ImageSet], episodes: Mapping) -> Data:
        shape = next(iter(splits.values())).images.shape[1:]
        classes = {name: by_class(s.labels, s.names, s.digests) for name, s in splits.items()}
        notes = {"normalisation": "transductive" if self.transductive else "inductive"}
        if not self.has_own_backbone:
            last = f", then {self.last_width}" if self.last_width else ""
            notes["backbone"] = f"{self.backbone} x {self.width}{last}"
        untrained = {"nearest mean of pixels": baselines.nearest_mean_of_pixels}
        return Data(episodes, shape, classes, self.data, notes, untrained)

    def recipe(self, plan: Plan, shape: Any) -> recipes.Recipe:
        if self.is_frozen:
            return metric_learning.recipe(plan, shape["centre"], self.width, self.attention)
        method, manifold = plan.method, classifier.backbone_manifold(plan.method)
        head = classifier.head(
            method, start_from=self.head, ways=self.ways, attention=self.attention
        )
        example = tasks.Examples(jnp.zeros((self.ways, *shape)), jnp.eye(self.ways))
        if self.has_own_backbone:
            return classifier.recipe(
                plan, nn.Classifier(self.own_backbone(manifold), head), example
            )
        if min(shape[:2]) < 16:
            raise ValueError(
                f"four poolings need images of at least 16x16, not {shape[0]}x{shape[1]}"
            )
        if self.backbone == "conv4":
            model = nn.Classifier(
                nn.Conv4(self.width, manifold, method.dtype, self.last_width), head
            )
        else:
            model = nn.Classifier(nn.ResNet12(self.width, manifold, method.dtype), head)
        chunk = 16 if self.backbone == "conv4" else 1
        statistics: Any = "batch" if self.transductive else "support"
        return classifier.recipe(plan, model, example, statistics, chunk)

    def warm_start(self, plan: Plan, state: meta.State, workdir: Path) -> meta.State:
        return pretraining.start_from(plan, state, workdir) if self.pretrain_steps else state

    def labeller(self, run: Trained) -> Callable:
        """Returns the function behind `Trained.classify`."""
        return frozen.labeller(run) if self.is_frozen else labelling.labeller(run)


def _holds_embeddings(data: str) -> bool:
    path = Path(data).expanduser()
    files = sorted(path.glob("*.npz")) if data and path.is_dir() else [path]
    if not (files and files[0].suffix == ".npz" and files[0].is_file()):
        return False
    held = npz.keys(files[0])
    return "images" not in held and any(name in held for name in arrays.EMBEDDINGS)
