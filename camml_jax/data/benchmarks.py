"""The standard few-shot benchmarks: their class splits, and how their files name a class."""

import functools
import re
from collections.abc import Iterable
from importlib import resources
from typing import NamedTuple

import numpy as np

from camml_jax.data import files
from camml_jax.data.pictures import Box, Entry

SPLITS = ("train", "val", "test")


class Benchmark(NamedTuple):
    name: str
    side: int
    tfds: str | None = None
    channels: int = 3
    cropped: bool = False  # to the annotated bounding box

    @property
    def splits(self) -> dict[str, list[str]]:
        lists = resources.files("camml_jax.data") / "splits" / self.name
        return {split: (lists / f"{split}.txt").read_text("utf-8").splitlines() for split in SPLITS}

    def class_of(self, *spellings: str) -> str | None:
        """Returns the standard name of the first spelling that is one of the classes."""
        return next(filter(None, map(_standard_names(self).get, map(_plain, spellings))), None)

    def entries(self, listed: list[files.File]) -> list[Entry]:
        """Finds the benchmark's images by their folders, or by an ImageNet id in their names."""
        boxes = _cub_boxes(listed) if self.cropped else {}
        entries = []
        for file in files.images(listed):
            folders, name = file.parts[:-1], file.parts[-1]
            if label := self.class_of("".join(folders[-1:]), "".join(folders[-2:]), name[:9]):
                entries.append(Entry(label, file.location, file.read, boxes.get(file.parts[-2:])))
        return entries


BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in [
        Benchmark("mini_imagenet", 84),
        Benchmark("tiered_imagenet", 84),
        Benchmark("cifar_fs", 32, "cifar100"),
        Benchmark("cub", 84, "caltech_birds2011", cropped=True),
        Benchmark("cub_gap", 84, "caltech_birds2011"),
        Benchmark("cars", 84, "cars196"),
        Benchmark("omniglot", 28, "omniglot", channels=1),
    ]
}


def split_classes(names: Iterable[str], seed: int, ways: int) -> dict[str, list[str]]:
    """Divides classes that have no standard split 60:20:20, with at least `ways` in each part."""
    shuffled = np.random.default_rng(seed).permutation(sorted(names)).tolist()
    if len(shuffled) < 3 * ways:
        raise ValueError(
            f"{ways}-way episodes need {3 * ways} classes to split into train, val and test, "
            f"but the data has {len(shuffled)}"
        )
    count = max(len(shuffled) // 5, ways)
    parts = shuffled[2 * count :], shuffled[count : 2 * count], shuffled[:count]
    return {split: sorted(part) for split, part in zip(SPLITS, parts, strict=True)}


def _plain(name: str) -> str:
    """Drops case, punctuation and CUB's numbering, on which copies of a data set differ."""
    return re.sub(r"^\d+\.|[^a-z0-9]", "", name.lower())


@functools.cache
def _standard_names(benchmark: Benchmark) -> dict[str, str]:
    return {_plain(name): name for names in benchmark.splits.values() for name in names}


def _cub_boxes(listed: list[files.File]) -> dict[tuple[str, ...], Box]:
    """Reads the boxes of CUB's own archive. A copy without them is taken as cropped already."""
    tables = {
        file.parts[-1]: dict(line.split(maxsplit=1) for line in file.read().decode().splitlines())
        for file in listed
        if file.parts[-1] in ("images.txt", "bounding_boxes.txt")
    }
    boxes = {}
    for number, box in tables.get("bounding_boxes.txt", {}).items():
        left, top, width, height = map(float, box.split())
        boxes[tuple(tables["images.txt"][number].split("/"))] = (
            left,
            top,
            left + width,
            top + height,
        )
    return boxes
