"""The standard few-shot benchmarks: their class splits, and which files are their photographs."""

import collections
import functools
import logging
import re
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import NamedTuple

import numpy as np

from camml_jax.data import SPLITS, annotations, files, layouts
from camml_jax.data.pictures import Entry

# CUB's masks, and the two parts of Omniglot that repeat its background set.
_EXTRAS = re.compile(r"segmentations|(images_background_)?small[12]", re.IGNORECASE)
_IMAGENET_ID = re.compile(r"n\d{8}")
# As ImageNet, CUB and Omniglot name their images, which no two of them share.
_UNIQUE_NAME = re.compile(r"(n\d{8}_?\d+|\D+_\d{4}_\d+|\d{4}_\d\d)\.\w+")
_ANNOTATIONS = {"cub": annotations.cub, "cub_gap": annotations.cub, "cars": annotations.cars}
_log = logging.getLogger(__name__)


class NotTheBenchmark(ValueError):
    """Some data has no image of any of a benchmark's classes."""


class Benchmark(NamedTuple):
    """A data set with a standard split of its classes.

    Attributes:
        name: What `--data` calls it.
        side: The usual side of its images, in pixels.
        most: How many images its largest class has.
        tfds: Its name in TFDS, if it is there.
        channels: 1 for grey images, or 3.
        cropped: Whether images are cut to their annotated bounding boxes.
        parts: Which of its makers' two sets of images it uses.
    """

    name: str
    side: int
    most: int
    tfds: str | None = None
    channels: int = 3
    cropped: bool = False
    parts: tuple[str, ...] = ("train", "test")

    @property
    def splits(self) -> dict[str, list[str]]:
        """The classes of `train`, `val` and `test`."""
        lists = resources.files("camml_jax.data") / "splits" / self.name
        return {split: (lists / f"{split}.txt").read_text("utf-8").splitlines() for split in SPLITS}

    def class_of(self, *spellings: str) -> str | None:
        """Returns the standard name of the first spelling that is one of the classes."""
        return next(filter(None, map(_standard_names(self).get, map(_plain, spellings))), None)

    def entries(self, root: files.Folder) -> list[Entry]:
        """Finds the benchmark's photographs in a folder, and in any archives that it holds.

        Raises:
            NotTheBenchmark: If there are none.
            ValueError: If a photograph is there twice, or a class has too many.
        """
        loose = list(files.walk(root, (root.name,)))
        found = self._photographs(loose)
        archives = [
            f for _, f in loose if f.is_archive and not _EXTRAS.fullmatch(files.stem(f.name))
        ]
        if archives and len({entry.label for entry in found}) < len(_standard_names(self)):
            packed = [f for a in map(files.unpacked, archives) for f in files.walk(a, (a.name,))]
            # An archive often lies beside what was unpacked from it.
            unpacked = {entry.label for entry in found}
            documents = [(folders, file) for folders, file in loose if file.is_document]
            found += [e for e in self._photographs(packed + documents) if e.label not in unpacked]
            if not found:  # the photographs may be loose, and their annotations packed
                found = self._photographs(packed + loose)
        if not found:
            raise NotTheBenchmark(
                f"{root.location} has no images of {self.name}'s classes: "
                "see docs/data.md for the layouts that are read"
            )
        self._check(found)
        return found

    def _photographs(self, found: Sequence[files.Found]) -> list[Entry]:
        """Knows an image by its annotation, or else by its folders or an ImageNet id."""
        documents = {file.name: file for _, file in found if file.is_document}
        annotated = _ANNOTATIONS[self.name](documents) if self.name in _ANNOTATIONS else {}
        images = [
            (folders, file)
            for folders, file in sorted(found, key=lambda found: found[1].position)
            if not (file.is_document or files.stem(file.name) != file.name)
            and not any(map(_EXTRAS.fullmatch, folders[1:]))
        ]
        entries = []
        for folders, file in images:
            spelled, box = annotated.get((folders[-1], file.name), ("", None))
            if label := self.class_of(spelled):
                entries.append(
                    Entry(label, file.location, file.read, box if self.cropped else None)
                )
        if entries:
            return entries

        known = []
        for folders, file in images:
            number = _IMAGENET_ID.findall(file.name[:9])
            if label := self.class_of(folders[-1], "".join(folders[-2:]), *number):
                part = layouts.split_named("".join(folders[-2:-1]))
                known.append((part, Entry(label, file.location, file.read)))
        trained = {entry.label for part, entry in known if part == "train"}
        for part, entry in known:
            if "test" in self.parts or part != "test" or entry.label not in trained:
                entries.append(entry)
        if entries and self.cropped:
            _log.warning("No bounding boxes for %s: taking its images as cropped", self.name)
        return entries

    def _check(self, entries: Sequence[Entry]) -> None:
        seen: dict[tuple[str, str], str] = {}
        for entry in entries:
            if named := _UNIQUE_NAME.fullmatch(re.split(r"[/\\]", entry.name)[-1]):
                if (entry.label, named[1]) in seen:
                    raise ValueError(
                        f"{seen[entry.label, named[1]]} and {entry.name} are the same photograph: "
                        f"give the path of one copy of {self.name}"
                    )
                seen[entry.label, named[1]] = entry.name
        ((label, count),) = collections.Counter(entry.label for entry in entries).most_common(1)
        if count > self.most:
            raise ValueError(
                f"{self.name} has at most {self.most} images a class, but {label!r} has {count}: "
                "give the path of one copy of the benchmark's own images"
            )


BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in [
        Benchmark("mini_imagenet", 84, 600),
        Benchmark("tiered_imagenet", 84, 1350),
        Benchmark("cifar_fs", 32, 600, "cifar100"),
        Benchmark("cub", 84, 60, "caltech_birds2011", cropped=True),
        Benchmark("cub_gap", 84, 60, "caltech_birds2011"),
        Benchmark("cars", 84, 68, "cars196", cropped=True, parts=("train",)),
        Benchmark("omniglot", 28, 20, "omniglot", channels=1),
    ]
}


def split_classes(names: Iterable[str], seed: int, ways: int) -> dict[str, list[str]]:
    """Divides classes that have no standard split 60:20:20, with at least `ways` in each part.

    Returns:
        The sorted classes of `train`, `val` and `test`, which depend only on the arguments.

    Raises:
        ValueError: If there are too few classes.
    """
    shuffled = np.random.default_rng(seed).permutation(sorted(names)).tolist()
    if len(shuffled) < 3 * ways:
        raise ValueError(
            f"{ways}-way episodes need {3 * ways} classes to split into train, val and test, "
            f"but the data has {len(shuffled)}: add classes or lower --ways. "
            "To label images from a few examples, camml-predict needs no training"
        )
    count = max(len(shuffled) // 5, ways)
    parts = shuffled[2 * count :], shuffled[count : 2 * count], shuffled[:count]
    return {split: sorted(part) for split, part in zip(SPLITS, parts, strict=True)}


@functools.lru_cache(4096)
def _plain(name: str) -> str:
    """Drops case, punctuation and CUB's numbering, on which copies of a data set differ."""
    return re.sub(r"^\d+\.|[^a-z0-9]", "", name.lower())


@functools.cache
def _standard_names(benchmark: Benchmark) -> dict[str, str]:
    return {_plain(name): name for names in benchmark.splits.values() for name in names}
