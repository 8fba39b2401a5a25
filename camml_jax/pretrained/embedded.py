"""Embeds the images of a data set once, into the cache."""

import contextlib
import dataclasses
import sqlite3
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tqdm

from camml_jax.data import cache, images
from camml_jax.data.pictures import Entry
from camml_jax.pretrained import backbone

_VERSION = 1  # of the features; raising it invalidates every cache


class FeatureSet(NamedTuple):
    """The embedded images of one split.

    Attributes:
        features: `float32 [n, width]`.
        labels: `[n]` indices into `names`.
        names: The classes.
        digests: `uint64 [n]`, a hash of the pixels that the model saw, or of a given embedding.
    """

    features: np.ndarray
    labels: np.ndarray
    names: list[str]
    digests: np.ndarray


class Embedded(NamedTuple):
    """An embedded data set.

    Attributes:
        splits: By the names `train`, `val` and `test`, of those that the data has.
        revision: The model's, or `None` if no model was named.
    """

    splits: dict[str, FeatureSet]
    revision: str | None


@dataclasses.dataclass(frozen=True, repr=False)
class _Embedder:
    """A `cache.Converter` that also keeps each image's features under its digest.

    So an interrupted launch resumes, and a changed or renamed data set costs only its new images.
    """

    model: backbone.Backbone

    def __repr__(self) -> str:
        dtype = np.dtype(self.model.network.dtype).name
        return repr(
            (self.model.snapshot.revision, tuple(self.model.preprocessing), dtype, _VERSION)
        )

    def __call__(self, entries: Sequence[Entry]) -> Iterator[cache.Batch]:
        path = cache.place(self) / "features.sqlite"
        progress = tqdm.tqdm(total=len(entries), desc="Embedding", delay=2, disable=None)
        try:
            with progress, contextlib.closing(sqlite3.connect(path, timeout=600)) as known:
                known.execute(
                    "CREATE TABLE IF NOT EXISTS features (digest INTEGER PRIMARY KEY, row)"
                )
                for pixels in self.model.batches(entries):
                    digests = cache.digests(pixels)
                    yield self._features(known, pixels, digests.view("<i8").tolist()), digests
                    progress.update(len(pixels))
        except sqlite3.Error as error:
            raise OSError(
                f"{path} cannot be used, so delete it or set CAMML_CACHE: {error}"
            ) from None

    def _features(
        self, known: sqlite3.Connection, pixels: np.ndarray, keys: list[int]
    ) -> np.ndarray:
        query = f"SELECT digest, row FROM features WHERE digest IN ({', '.join('?' * len(keys))})"
        rows = dict(known.execute(query, keys).fetchall())
        if new := [i for i, key in enumerate(keys) if key not in rows]:
            features = self.model.embed_pixels(pixels[new])
            fresh = {keys[i]: row.tobytes() for i, row in zip(new, features, strict=True)}
            with known:
                known.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", fresh.items())
            rows |= fresh
        return np.stack([np.frombuffer(rows[key], np.float32) for key in keys])


def embed_classes(
    data: str,
    model: str | None = backbone.DEFAULT,
    side: int = 0,
    *,
    seed: int = 0,
    ways: int = 5,
    border: bool = False,
) -> Embedded:
    """Returns the features of a data set, split as `images.load_classes` splits its images.

    Each image is embedded once, and a later call reads the cache without loading the weights.

    Args:
        data: Whatever `--data` takes. An `.npz` file may hold `features` (or `embeddings`) of
            shape `[n, width]` in place of `images`, and these are returned as they are.
        model: What `load` takes, or `None` if the data is embedded already.
        side: The side of the images that the model sees. 0 is its own.
        seed: Decides the split of data that has none.
        ways: The fewest classes that each of those splits may have.
        border: As for `load`.

    Raises:
        OSError: If the data or the model cannot be found.
        ValueError: If either cannot be read.
    """
    opened = backbone.load(model, side, border=border) if model else None
    found = images.load_converted(data, _Embedder(opened) if opened else None, seed=seed, ways=ways)
    splits = {}
    for split, (features, labels, names, digests) in found.items():
        own = labels >= 0
        splits[split] = FeatureSet(np.asarray(features[own]), labels[own], names, digests[own])
    return Embedded(splits, opened.snapshot.revision if opened else None)
