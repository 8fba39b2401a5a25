"""Reads images through tensorflow-datasets, preparing them first if need be."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from camml_jax.data import cache, pictures
from camml_jax.data.benchmarks import Benchmark


@contextlib.contextmanager
def _needs_extra() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"reading through TFDS needs {error.name or error}: install camml-jax[tfds]"
        ) from None


def prepared(name: str) -> Any:
    """Returns a builder whose data is in TFDS's data folder, in a form with random access."""
    with _needs_extra():
        import tensorflow_datasets as tfds

        try:
            builder = tfds.builder(name, file_format="array_record")
        except tfds.core.registered.DatasetNotFoundError:
            raise ValueError(f"TFDS has no data set called {name!r}") from None
        except (ValueError, RuntimeError) as error:
            if "File format is already set" not in str(error):
                raise
            raise ValueError(
                f"TFDS has prepared {name!r} in a format without random access: "
                "set TFDS_DATA_DIR to a new folder, in which it will be prepared again"
            ) from None
        if "image" not in builder.info.features:
            raise ValueError(f"the TFDS data set {name!r} has no feature called image")
        try:
            builder.download_and_prepare()
        except tfds.download.DownloadError as error:
            raise OSError(
                f"TFDS could not download {name!r}, so fetch it yourself and give its path in "
                f"--data: {error}"
            ) from None
    return builder


def _class_name(builder: Any, example: dict) -> str:
    if example.get("label", -1) < 0:
        return ""
    name = builder.info.features["label"].int2str(int(example["label"]))
    if "alphabet_char_id" in example:  # Omniglot's characters, which TFDS numbers from 0
        return f"{name.rpartition('_')[0]}/character{int(example['alphabet_char_id']) + 1:02}"
    return example["label_name"].decode() if "label_name" in example else name


def images(
    builder: Any,
    splits: Sequence[str],
    convert: cache.Converter,
    benchmark: Benchmark | None = None,
    labelled: bool = True,
) -> cache.ImageSet:
    """Returns the images of some of TFDS's splits, through the cache.

    Args:
        builder: From `prepared`.
        splits: TFDS's names for them.
        convert: Makes the rows that are stored.
        benchmark: If given, only its classes are kept, under their standard names.
        labelled: Whether to leave out the images that have no class.
    """

    def entries() -> list[pictures.Entry]:
        import tensorflow_datasets as tfds

        found = []
        for split in splits:
            source = builder.as_data_source(split, decoders={"image": tfds.decode.SkipDecoding()})
            for index, example in enumerate(source):
                label, box = _class_name(builder, example), None
                if labelled and not label:
                    continue
                if benchmark and benchmark.cropped:
                    top, left, bottom, right = map(float, example["bbox"])
                    width, height = pictures.size(example["image"], label)
                    box = left * width, top * height, right * width, bottom * height
                read = functools.partial(lambda source, i: source[i]["image"], source, index)
                if kept := benchmark.class_of(label) if benchmark else label or split:
                    found.append(
                        pictures.Entry(kept, f"{builder.name} {split} {index:09}", read, box)
                    )
        return found

    source = builder.data_dir, tuple(splits), benchmark, labelled
    state = [builder.info.splits[split].num_bytes for split in splits]
    return cache.stored(source, state, entries, convert)
