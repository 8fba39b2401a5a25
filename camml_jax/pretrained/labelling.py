"""Labels images from a few labelled ones, with a frozen backbone and no training."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tqdm
from PIL import Image

from camml_jax.data import images, pictures
from camml_jax.data.pictures import Entry, Source
from camml_jax.data.queries import Queries
from camml_jax.pretrained import backbone
from camml_jax.pretrained.nearest_mean import NearestMean

Images = str | os.PathLike | np.ndarray | Image.Image | Iterable[Source]
Support = str | os.PathLike | Mapping[str, Images]
_MOST_INFORMING = 1000  # queries, or as many for each ten classes


class Predictions(NamedTuple):
    """What `classify` found.

    Attributes:
        paths: Each query's file.
        labels: Each query's most probable class.
        probabilities: `[queries, classes]`.
        classes: The names of the columns of `probabilities`.
        accuracy: The share of the support set that the rest of it labels rightly, or `None` if no
            class has two examples.
    """

    paths: list[str]
    labels: list[str]
    probabilities: np.ndarray
    classes: list[str]
    accuracy: float | None

    def top(self, k: int) -> list[list[tuple[str, float]]]:
        """Returns each query's `k` most probable classes, with their probabilities."""
        return [ranked(row, self.classes, k) for row in self.probabilities]


def ranked(probabilities: np.ndarray, classes: Sequence[str], k: int) -> list[tuple[str, float]]:
    """Returns the `k` most probable classes of one query, with their probabilities."""
    order = np.argsort(-probabilities, kind="stable")[:k]
    return [(classes[i], float(probabilities[i])) for i in order]


class Labeller:
    """A support set that has been embedded, for labelling queries as they come.

    Args:
        support: As for `classify`.
        model: As for `classify`.
        side: As for `classify`.

    Attributes:
        classes: The support set's classes.
        backbone: The model.
        classifier: The class means.

    Raises:
        OSError: If a file or the model cannot be found.
        ValueError: If an image is broken, or there are not two classes.
    """

    def __init__(self, support: Support, model: str = backbone.DEFAULT, side: int = 0) -> None:
        if isinstance(support, Mapping):
            entries = [
                pictures.entry(image)._replace(label=name)
                for name, given in support.items()
                for image in _listed(given)
            ]
            self.classes = list(support)
        else:
            entries = images.folder_entries(Path(support))
            self.classes = sorted({entry.label for entry in entries})
        if len(self.classes) < 2 or len({entry.label for entry in entries}) < len(self.classes):
            raise ValueError(
                "the support set needs two classes or more, each with its own folder of images"
            )
        number = {name: i for i, name in enumerate(self.classes)}
        self.backbone = backbone.load(model, side, border=True)
        features = self.backbone.embed(_progress(entries, "Support"))
        self.classifier = NearestMean.fit(features, np.array([number[e.label] for e in entries]))

    @property
    def accuracy(self) -> float | None:
        """The leave-one-out accuracy on the support set, if any class has two examples."""
        held_out = self.classifier.held_out
        return float(held_out.mean()) if len(held_out) else None

    def label(
        self, queries: Queries | Sequence[Entry], transductive: bool = False
    ) -> Iterator[tuple[Entry, np.ndarray]]:
        """Yields each query with its probabilities `[classes]`, in memory that does not grow.

        Args:
            queries: The images.
            transductive: Whether a random sample of the queries, or all if they are few, first
                refines the class means.
        """
        classifier, known = self.classifier, {}
        if transductive and len(queries) > 1:
            most = _MOST_INFORMING * max(len(self.classes) // 10, 1)
            drawn = np.random.default_rng(0).choice(len(queries), min(len(queries), most), False)
            chosen = {*drawn.tolist()}
            sample = [entry for i, entry in enumerate(queries) if i in chosen]
            features = self.backbone.embed(_progress(sample, "Comparing queries"))
            classifier, shares = classifier.informed_by(features)
            known = dict(zip(sorted(chosen), shares, strict=True))
        remaining = enumerate(queries)
        with _progress(None, "Labelling", len(queries)) as progress:
            while part := list(itertools.islice(remaining, self.backbone.images_at_once)):
                features = self.backbone.embed(entry for i, entry in part if i not in known)
                fresh = iter(classifier.probabilities(features))
                for i, entry in part:
                    yield entry, known[i] if i in known else next(fresh)
                progress.update(len(part))


def classify(
    support: Support,
    queries: Images,
    *,
    transductive: bool = False,
    model: str = backbone.DEFAULT,
    side: int = 0,
) -> Predictions:
    """Labels images by the nearest class mean of a pretrained model's features.

    Args:
        support: A folder or archive with a folder of images for each class, or a mapping from
            each class to its images. An image is a path, a Pillow image or a `uint8` array.
        queries: A folder, an archive, one image, or several.
        transductive: Let the queries inform each other. Classes need not be equally common.
        model: `hf:OWNER/MODEL` or a folder, as for `load`.
        side: The side of the images that the model sees. 0 is its own.

    Raises:
        OSError: If a file or the model cannot be found.
        ValueError: If an image is broken, or there are not two classes.
    """
    asked = _listed(queries)
    labeller = Labeller(support, model, side)
    found, classes = list(labeller.label(asked, transductive)), labeller.classes
    probabilities = np.reshape([row for _, row in found], (-1, len(classes)))
    labels = [classes[i] for i in probabilities.argmax(1)]
    paths = [entry.name for entry, _ in found]
    return Predictions(paths, labels, probabilities, classes, labeller.accuracy)


def _listed(given: Images) -> Queries | list[Entry]:
    if isinstance(given, str | os.PathLike):
        return Queries(given)
    if isinstance(given, np.ndarray):  # one image, or a stack of them
        single = given.ndim == 2 or given.shape[2:] in [(1,), (3,), (4,)]
        return [pictures.entry(image) for image in (given[None] if single else given)]
    if isinstance(given, Image.Image):
        return [pictures.entry(given)]
    return [pictures.entry(image) for image in given]


def _progress(items: Sequence | None, doing: str, total: int | None = None) -> tqdm.tqdm:
    return tqdm.tqdm(items, doing, total, unit=" images", delay=1, disable=None, leave=False)
