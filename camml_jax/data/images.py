"""Turns what `--data` names into images, split by class into train, val and test."""

import collections
import functools
import itertools
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from camml_jax.data import RESIDENT_BYTES, cache, files, tfds
from camml_jax.data.benchmarks import BENCHMARKS, SPLITS, Benchmark, split_classes
from camml_jax.data.cache import ImageSet
from camml_jax.data.pictures import Entry

_SPLIT_NAMES = {name: name for name in SPLITS} | {"valid": "val", "validation": "val"}


def load_classes(
    data: str, side: int = 0, channels: int = 0, *, seed: int = 0, ways: int = 5
) -> dict[str, ImageSet]:
    """Returns the splits that `data` has, or three of them if it has none of its own.

    `side` and `channels` of 0 keep the data's own where that makes sense.
    """
    name, _, rest = data.partition(":")
    if name == "tfds":
        known = next((b for b in BENCHMARKS.values() if rest in (b.tfds, b.name)), None)
        if known:
            return _benchmark(known, "", side, channels)
        builder = tfds.prepared(rest)
        if "label" not in builder.info.features:
            raise ValueError(f"the TFDS data set {rest!r} has no feature called label")
        return _split_at_random(tfds.images(builder, list(builder.info.splits), side), seed, ways)
    if name in BENCHMARKS and (rest or not Path(data).exists()):
        return _benchmark(BENCHMARKS[name], rest, side, channels)

    splits = _own_splits(_existing(data), side, channels)
    if "" in splits:
        return _split_at_random(splits[""], seed, ways)
    for (a, first), (b, second) in itertools.combinations(splits.items(), 2):
        if shared := sorted({*first.names} & {*second.names}):
            raise ValueError(
                f"the class {shared[0]!r} is in both the {a} and the {b} split of {data}: "
                "few-shot splits must not share classes"
            )
    return splits


def load_pictures(data: str, side: int, seed: int = 0) -> dict[str, np.ndarray]:
    """Returns images without labels, in the data's own splits or else divided 80:10:10."""
    if data.startswith("tfds:") or (data == "celeb_a" and not Path(data).exists()):
        builder = tfds.prepared(data.removeprefix("tfds:"))
        own = {_SPLIT_NAMES[name]: [name] for name in builder.info.splits if name in _SPLIT_NAMES}
        own = own if len(own) == len(SPLITS) else {"": list(builder.info.splits)}
        splits = {split: tfds.images(builder, names, side) for split, names in own.items()}
    else:
        splits = _own_splits(_existing(data), side, 3, labelled=False)
    if "" not in splits:
        return {
            split: found.images[found.labels >= 0] if found.labels.min() < 0 else found.images
            for split, found in splits.items()
        }
    images = splits[""].images
    if len(images) < len(SPLITS):
        raise ValueError(f"{data} has {len(images)} images, and three splits need at least 3")
    held_out = max(len(images) // 10, 1)
    parts = np.split(
        np.random.default_rng(seed).permutation(len(images)), [-2 * held_out, -held_out]
    )
    return {split: images[np.sort(part)] for split, part in zip(SPLITS, parts, strict=True)}


def _existing(data: str) -> Path:
    if not data:
        raise ValueError("no data was given: set --data")
    if not (path := Path(data).expanduser()).exists():
        raise FileNotFoundError(f"{data} does not exist")
    return path


def _benchmark(benchmark: Benchmark, path: str, side: int, channels: int) -> dict[str, ImageSet]:
    benchmark = benchmark._replace(
        side=side or benchmark.side, channels=channels or benchmark.channels
    )
    if path:
        root = _existing(path)

        def entries() -> list[Entry]:
            # Omniglot comes as two archives, and mini-ImageNet often as three.
            inner = [p for p in sorted(root.glob("*")) if p.name.lower().endswith(files.ARCHIVES)]
            whole = root.is_file() or not inner or any(p.is_dir() for p in root.iterdir())
            listed = [
                file for part in ([root] if whole else inner) for file in files.everything(part)
            ]
            if not (found := benchmark.entries(listed)):
                raise ValueError(f"{path} has no images of {benchmark.name}'s classes")
            return found

        state = files.fingerprint(root)
        found = cache.decoded(
            (root.resolve(), benchmark), state, entries, benchmark.side, benchmark.channels
        )
    elif benchmark.tfds:
        found = tfds.images(
            tfds.prepared(benchmark.tfds), ["train", "test"], benchmark.side, benchmark
        )
    else:
        raise ValueError(f"TFDS lacks {benchmark.name}: give --data={benchmark.name}:PATH")
    present, splits = {*found.names}, {}
    for split, names in benchmark.splits.items():
        if missing := [name for name in names if name not in present]:
            if len(missing) < len(names):
                raise ValueError(f"{benchmark.name}'s {split} class {missing[0]!r} has no images")
            continue
        splits[split] = _keep(found, {name: name for name in names})
    return splits


def _own_splits(path: Path, side: int, channels: int, labelled: bool = True) -> dict[str, ImageSet]:
    """Returns the splits in a folder or archive, or everything under the name ''."""
    children = collections.defaultdict(list)
    for child in sorted(path.iterdir()) if path.is_dir() else []:
        stem, _, suffix = child.name.lower().partition(".")
        if stem in _SPLIT_NAMES and (child.is_dir() or f".{suffix}" in (".npz", *files.ARCHIVES)):
            children[_SPLIT_NAMES[stem]].append(child)
    if twice := next((found for found in children.values() if len(found) > 1), None):
        raise ValueError(f"{twice[0]} and {twice[1]} are the same split: remove one")
    if children:
        splits = {
            split: _read(children[split][0], side, channels, labelled)
            for split in SPLITS
            if split in children
        }
        if len({found.images.shape[1:] for found in splits.values()}) > 1:
            return _own_splits(path, side or cache.DEFAULT_SIDE, channels or 3, labelled)
        return splits

    found = _read(path, side, channels, labelled)
    inside: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name in found.names:
        first, _, rest = name.partition("/")
        inside[_SPLIT_NAMES.get(first.lower(), "")][name] = rest
    return (
        {"": found}
        if "" in inside
        else {split: _keep(found, names) for split, names in inside.items()}
    )


def _read(path: Path, side: int, channels: int, labelled: bool) -> ImageSet:
    if path.suffix.lower() != ".npz":
        entries = functools.partial(folder_entries, path, labelled)
        return cache.decoded(
            (path.resolve(), labelled), files.fingerprint(path), entries, side, channels or 3
        )
    found = _read_npz(path, labelled)
    height, width, depth = found.images.shape[1:]
    if height == width == (side or width) and depth == (channels or depth) and depth in (1, 3):
        return found

    def resized() -> list[Entry]:
        return [
            Entry(
                found.names[label],
                f"{path}[{i:09}]",
                functools.partial(found.images.__getitem__, i),
            )
            for i, label in enumerate(found.labels)
        ]

    channels = channels or (1 if depth == 1 else 3)
    return cache.decoded(path.resolve(), files.fingerprint(path), resized, side, channels)


def folder_entries(path: Path, labelled: bool = True) -> list[Entry]:
    """Labels each image by its folder, nested or not, less any folders that wrap them all."""
    found = files.images(files.everything(path))
    if not found:
        raise ValueError(f"{path} holds no images")
    folders = [file.parts[:-1] for file in found]
    wrapping = len(Path(os.path.commonpath(["/".join(parts) for parts in {*folders}])).parts)
    if labelled and (loose := next((f for f in found if len(f.parts) == wrapping + 1), None)):
        if wrapping == 0 or len({*folders}) > 1:
            raise ValueError(f"{loose.location} is not in a class's folder")
        wrapping -= 1
    return [Entry("/".join(file.parts[wrapping:-1]), file.location, file.read) for file in found]


def _read_npz(path: Path, labelled: bool) -> ImageSet:
    try:
        with np.load(path, allow_pickle=False) as stored:
            images = stored["images"]
            labels = stored["labels"] if labelled else np.zeros(len(images), int)
            names = stored["class_names"] if labelled and "class_names" in stored else None
    except (KeyError, ValueError, OSError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{path} is not an .npz file of plain `images` and `labels`: {error}"
        ) from None
    images = images[..., None] if images.ndim == 3 else images
    if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] > 4 or not images.size:
        raise ValueError(
            f"{path}: `images` must be uint8 [n, h, w, channels], not {images.dtype} {images.shape}"
        )
    if labels.shape != images.shape[:1]:
        raise ValueError(f"{path} has {len(images)} images, but `labels` has shape {labels.shape}")
    values, indices = np.unique(labels, return_inverse=True)
    digests = cache.digests(images)
    if names is None:  # numbers may start again in each split, so they say nothing of overlap
        prefix = f"{path.name}:" if labels.dtype.kind in "iuf" else ""
        return ImageSet(images, indices, [f"{prefix}{value}" for value in values], digests)
    if labels.dtype.kind not in "iu" or values[0] < 0 or values[-1] >= len(names):
        raise ValueError(f"{path}: `labels` must be indices into the {len(names)} `class_names`")
    return ImageSet(images, indices, names[values].astype(str).tolist(), digests)


def _keep(found: ImageSet, renamed: Mapping[str, str]) -> ImageSet:
    """Keeps some classes. A large set stays in its memory map, with the other images unlabelled."""
    number = {name: i for i, name in enumerate(renamed)}
    labels = np.array([number.get(name, -1) for name in found.names])[found.labels]
    rows = np.flatnonzero(labels >= 0)
    if len(rows) * found.images[0].nbytes > RESIDENT_BYTES:
        return ImageSet(found.images, labels, list(renamed.values()), found.digests)
    return ImageSet(found.images[rows], labels[rows], list(renamed.values()), found.digests[rows])


def _split_at_random(found: ImageSet, seed: int, ways: int) -> dict[str, ImageSet]:
    parts = split_classes(found.names, seed, ways)
    return {split: _keep(found, {name: name for name in names}) for split, names in parts.items()}
