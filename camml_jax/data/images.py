"""Turns what `--data` names into images, split by class into train, val and test."""

import collections
import functools
import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from camml_jax.data import RESIDENT_BYTES, SPLITS, arrays, cache, celeb_a, files, layouts, npz, tfds
from camml_jax.data.benchmarks import BENCHMARKS, Benchmark, NotTheBenchmark, split_classes
from camml_jax.data.cache import Converter, ImageSet, Pixels
from camml_jax.data.pictures import Entry

Splits = dict[str, ImageSet]
_log = logging.getLogger(__name__)


def load_classes(
    data: str, side: int = 0, channels: int = 0, *, seed: int = 0, ways: int = 5
) -> Splits:
    """Returns the splits that `data` has, or three of them if it has none of its own.

    Args:
        data: A path, a benchmark's `NAME` or `NAME:PATH`, or `tfds:NAME`.
        side: The images' side in pixels. 0 keeps the data's own, where that makes sense.
        channels: 1 or 3, or likewise 0.
        seed: Decides the split of data that has none.
        ways: The fewest classes that each of those splits may have.

    Raises:
        ValueError: If a file is broken, the layout could mean two things, or splits share a class.
    """
    return load_converted(data, Pixels(side, channels), seed=seed, ways=ways)


def load_converted(data: str, convert: Converter | None, *, seed: int, ways: int) -> Splits:
    """Like `load_classes`, with the rows that `convert` makes.

    If it is `None`, the data must be embeddings in `.npz` files.
    """
    name, _, rest = data.partition(":")
    if name == "celeb_a" and not Path(data).exists():
        raise ValueError("celeb_a has no classes here: it is for camml-complete")
    if name == "tfds":
        if known := next((b for b in BENCHMARKS.values() if rest in (b.tfds, b.name)), None):
            return _benchmark(known, "", _needed(convert, data))
        builder = tfds.prepared(rest)
        if "label" not in builder.info.features:
            raise ValueError(f"the TFDS data set {rest!r} has no feature called label")
        splits = {"": tfds.images(builder, list(builder.info.splits), _needed(convert, data))}
    elif name in BENCHMARKS and (rest or not Path(data).exists()):
        return _benchmark(BENCHMARKS[name], rest, _needed(convert, data))
    elif data in BENCHMARKS and convert and (found := _namesake(BENCHMARKS[data], convert)):
        return found
    else:
        splits = _own_splits(files.existing(data), convert, labelled=True)
    if "" in splits:
        parts = split_classes(splits[""].names, seed, ways)
        return {split: _keep(splits[""], {n: n for n in names}) for split, names in parts.items()}
    layouts.check_disjoint({split: found.names for split, found in splits.items()}, data)
    return splits


def load_pictures(data: str, side: int, seed: int = 0) -> dict[str, np.ndarray]:
    """Returns images without labels, in the data's own splits or else divided 80:10:10.

    Args:
        data: A path, `celeb_a`, `celeb_a:PATH` or `tfds:NAME`.
        side: The images' side in pixels.
        seed: Decides the split of data that has none.

    Returns:
        `uint8 [n, side, side, 3]` for each split.
    """
    pixels, (name, _, rest) = Pixels(side, 3), data.partition(":")
    if name == "celeb_a" and rest:
        splits = _celeb_a(files.existing(rest), pixels)
    elif files.stem(Path(data).name) == celeb_a.ALIGNED and _partitions_beside(Path(data)):
        splits = _celeb_a(files.existing(data), pixels)
    elif name == "tfds" or (data == "celeb_a" and not Path(data).exists()):
        builder = tfds.prepared(data.removeprefix("tfds:"))
        own = {layouts.WORDS[n]: [n] for n in builder.info.splits if n in layouts.WORDS}
        own = own if len(own) == len(SPLITS) else {"": list(builder.info.splits)}
        splits = {s: tfds.images(builder, n, pixels, labelled=False) for s, n in own.items()}
    else:
        splits = _own_splits(files.existing(data), pixels, labelled=False)
    if "" not in splits:
        return {split: found.images for split, found in splits.items()}
    images = splits[""].images
    if len(images) < len(SPLITS):
        raise ValueError(f"{data} has {len(images)} images, and three splits need at least 3")
    held_out = max(len(images) // 10, 1)
    parts = np.split(
        np.random.default_rng(seed).permutation(len(images)), [-2 * held_out, -held_out]
    )
    return {split: images[np.sort(part)] for split, part in zip(SPLITS, parts, strict=True)}


def folder_entries(path: Path, labelled: bool = True) -> list[Entry]:
    """Lists the images of a folder or an archive, each labelled by its class's folder."""
    return layouts.entries(files.opened(files.existing(path)), labelled)[0]


def _needed(convert: Converter | None, data: object) -> Converter:
    if convert is None:
        raise ValueError(f"{data} holds images, not embeddings: name a model, as in hf:NAME")
    return convert


def _benchmark(benchmark: Benchmark, path: str, convert: Converter) -> Splits:
    if isinstance(convert, Pixels):
        convert = Pixels(convert.side or benchmark.side, convert.channels or benchmark.channels)
    if path:
        root = files.existing(path)
        found = cache.stored(
            (root.resolve(), benchmark),
            files.fingerprint(root),
            lambda: benchmark.entries(files.opened(root)),
            convert,
        )
    elif benchmark.tfds:
        found = tfds.images(tfds.prepared(benchmark.tfds), benchmark.parts, convert, benchmark)
    else:
        raise ValueError(f"TFDS lacks {benchmark.name}: give --data={benchmark.name}:PATH")
    present, splits = {*found.names}, {}
    for split, names in benchmark.splits.items():
        missing = [name for name in names if name not in present]
        if not missing:
            splits[split] = _keep(found, {name: name for name in names})
        elif len(missing) < len(names):
            raise ValueError(
                f"{benchmark.name}'s {split} class {missing[0]!r} has no images: add them, "
                f"or give --data={Path(path).absolute()} to read the data as your own"
            )
    return splits


def _namesake(benchmark: Benchmark, convert: Converter) -> Splits | None:
    """Reads a folder that has a benchmark's name as that benchmark, unless it is something else."""
    name = benchmark.name
    if len(layouts.splits(files.opened(Path(name)))) == len(SPLITS):
        own = _own_splits(Path(name), convert, labelled=True)
        for split, standard in benchmark.splits.items():
            if {*map(benchmark.class_of, own[split].names)} - {None, *standard}:
                raise ValueError(
                    f"the folder {name} has other splits than the benchmark of that name: give "
                    f"--data={name}:{name} for the standard ones, or --data=./{name} for its own"
                )
        return None
    try:
        return _benchmark(benchmark, name, convert)
    except NotTheBenchmark:
        _log.warning("The folder %s is not the benchmark of that name: reading it as yours", name)
        return None


def _partitions_beside(path: Path) -> list[Path]:
    parent = path.expanduser().resolve().parent
    return [parent / name for name in celeb_a.PARTITIONS if (parent / name).is_file()]


def _celeb_a(path: Path, convert: Converter) -> Splits:
    beside = _partitions_beside(path)

    def entries() -> list[Entry]:
        found = list(files.walk(files.opened(path)))
        inside = [file for _, file in found if file.name in celeb_a.PARTITIONS]
        if not (lists := inside or [files.on_disk(str(p)) for p in beside]):
            raise ValueError(f"CelebA's splits need {celeb_a.PARTITIONS[0]}: put it in {path}")
        return celeb_a.entries(found, lists[0])

    state = [files.fingerprint(part) for part in [path, *beside]]
    return _divided(cache.stored((path.resolve(), "celeb_a"), state, entries, convert))


def _own_splits(path: Path, convert: Converter | None, labelled: bool) -> Splits:
    """Returns the splits in a folder, an archive or an `.npz` file, or all of it under ''."""
    if _is_npz(path):
        found = _read_npz(path, convert, labelled)
        if all(name.partition("/")[0].lower() in SPLITS and "/" in name for name in found.names):
            return _divided(found)
        layouts.check_classes(found.names, path)
        return {"": found}

    # An archive is not even opened if the cache has it.
    parts = functools.cache(lambda: layouts.splits(files.opened(path), labelled))
    paths = {split: Path(part.location) for split, part in parts().items()} if path.is_dir() else {}
    splits = {s: _read_npz(part, convert, labelled) for s, part in paths.items() if _is_npz(part)}
    _check_numbering(splits, paths)

    def entries() -> list[Entry]:
        if not labelled and "" in parts():
            found = list(files.walk(parts()[""]))  # type: ignore[arg-type]
            if lists := [file for _, file in found if file.name in celeb_a.PARTITIONS]:
                return celeb_a.entries(found, lists[0])
        rest = {split: part for split, part in parts().items() if split not in splits}
        return layouts.split_entries(rest, labelled, path)

    if rest := [part for split, part in (paths or {"": path}).items() if split not in splits]:
        state = [files.fingerprint(part, documents=not labelled) for part in rest]
        source = path.resolve(), labelled
        splits |= _divided(cache.stored(source, state, entries, _needed(convert, path)))
    if len(shapes := {found.images.shape[1:] for found in splits.values()}) > 1:
        if not isinstance(convert, Pixels):
            raise ValueError(f"the splits of {path} differ in width, {shapes}: embed them alike")
        alike = Pixels(convert.side or cache.DEFAULT_SIDE, convert.channels or 3)
        return _own_splits(path, alike, labelled)
    return {split: splits[split] for split in ("", *SPLITS) if split in splits}


def _is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz" and not path.is_dir()


def _check_numbering(splits: Splits, paths: Mapping[str, Path]) -> None:
    """Refuses the usual pair of files that hold other images of the same numbered classes."""
    numbers = {s: [n.removeprefix(paths[s].name) for n in splits[s].names] for s in splits}
    if (
        "train" in numbers
        and numbers["train"] == numbers.get("test")
        and numbers["train"][0][:1] == ":"
    ):
        raise ValueError(
            f"{paths['train']} and {paths['test']} have the same labels, which may be the same "
            "classes: if they are not, give each file its `class_names`"
        )


def _read_npz(path: Path, convert: Converter | None, labelled: bool) -> ImageSet:
    held = npz.keys(path)
    if not isinstance(convert, Pixels) and "images" not in held:
        return arrays.embeddings(path)
    if convert is None and {*arrays.EMBEDDINGS} & {*held}:
        return arrays.embeddings(path)
    convert, found = _needed(convert, path), arrays.images(path, labelled)
    if isinstance(convert, Pixels):
        height, width, depth = found.images.shape[1:]
        convert = Pixels(convert.side, convert.channels or (1 if depth == 1 else 3))
        if height == width == (convert.side or width) and depth == convert.channels:
            return found

    def entries() -> list[Entry]:
        read = found.images.__getitem__
        return [
            Entry(found.names[label], f"{path}[{i:09}]", functools.partial(read, i))
            for i, label in enumerate(found.labels)
        ]

    return cache.stored((path.resolve(), labelled), files.fingerprint(path), entries, convert)


def _divided(found: ImageSet) -> Splits:
    """Separates the splits of images that are labelled `SPLIT/CLASS`."""
    renamed: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name in found.names:
        split, _, rest = name.partition("/")
        renamed[split.lower()][name] = rest
    return {split: _keep(found, renamed[split]) for split in ("", *SPLITS) if split in renamed}


def _keep(found: ImageSet, renamed: Mapping[str, str]) -> ImageSet:
    """Keeps some classes. A large set stays in its memory map, with the other images unlabelled."""
    number = {name: i for i, name in enumerate(renamed)}
    labels = np.array([number.get(name, -1) for name in found.names])[found.labels]
    kept = np.flatnonzero(labels >= 0)
    rows: slice | np.ndarray = kept
    if kept[-1] - kept[0] + 1 == len(kept):
        rows = slice(kept[0], kept[-1] + 1)
    elif len(kept) * found.images[0].nbytes > RESIDENT_BYTES:
        rows = slice(None)
    return ImageSet(found.images[rows], labels[rows], list(renamed.values()), found.digests[rows])
