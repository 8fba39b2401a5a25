"""Decodes a set of images once, into a memory-mapped file."""

import hashlib
import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np
import tqdm

from camml_jax.data import pictures
from camml_jax.data.pictures import Entry

_VERSION = 3  # of the decoding; raising it invalidates every cache
DEFAULT_SIDE = 84
_DECODED_AT_ONCE = 64


class ImageSet(NamedTuple):
    """Decoded images and their classes.

    Attributes:
        images: `uint8 [n, height, width, channels]`.
        labels: `[n]` indices into `names`, or -1 for an image that belongs to another split.
        names: The classes.
        digests: `uint64 [n]`, a hash of each image's decoded pixels.
    """

    images: np.ndarray
    labels: np.ndarray
    names: list[str]
    digests: np.ndarray


def digests(rows: np.ndarray) -> np.ndarray:
    """Returns a `uint64` hash of each row's bytes, the same on every machine."""
    hashes = (hashlib.sha256(np.ascontiguousarray(row).data).digest()[:8] for row in rows)
    return np.frombuffer(b"".join(hashes), "<u8")


def folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("CAMML_CACHE") or home / "camml-jax")


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:20]


def decoded(
    source: object, state: object, entries: Callable[[], Sequence[Entry]], side: int, channels: int
) -> ImageSet:
    """Returns a source's images, decoding them again only if its `state` has changed.

    A `side` of 0 keeps the images' size if they are all one small square.
    """
    home = folder() / "images" / _hash((source, side, channels))
    home.mkdir(parents=True, exist_ok=True)
    current = home / _hash((state, _VERSION))
    with filelock.FileLock(home / "lock"):
        if not current.exists():
            for stale in filter(Path.is_dir, home.iterdir()):
                shutil.rmtree(stale)
            (home / "partial").mkdir()
            _write(home / "partial", entries(), side, channels)
            (home / "partial").rename(current)
        with np.load(current / "labels.npz") as stored:
            images = np.load(current / "images.npy", mmap_mode="r")
            return ImageSet(images, stored["labels"], stored["names"].tolist(), stored["digests"])


def _common_side(entries: Sequence[Entry]) -> int:
    sizes = (pictures.size(entry.read(), entry.name) for entry in entries)
    width, height = next(sizes)
    alike = width == height <= DEFAULT_SIDE and all(size == (width, height) for size in sizes)
    return width if alike else DEFAULT_SIDE


def _write(target: Path, entries: Sequence[Entry], side: int, channels: int) -> None:
    shape = (side or _common_side(entries),) * 2 + (channels,)
    if (needed := len(entries) * np.prod(shape)) > shutil.disk_usage(target).free:
        raise OSError(f"the image cache needs {needed:,} bytes in {folder()}: set CAMML_CACHE")
    # Rows are sorted, so that a folder and any archive of it give the same episodes.
    order = sorted(range(len(entries)), key=lambda i: entries[i][:2])
    rows = np.argsort(order)
    images = np.lib.format.open_memmap(
        target / "images.npy", "w+", np.uint8, (len(entries), *shape)
    )

    def store(index: int, picture: pictures.Picture) -> None:
        images[rows[index]] = pictures.decode(
            picture, entries[index].name, shape, entries[index].box
        )

    with ThreadPoolExecutor() as pool:
        for start in tqdm.trange(
            0, len(entries), _DECODED_AT_ONCE, desc="Decoding", delay=2, disable=None
        ):
            indices = range(start, min(start + _DECODED_AT_ONCE, len(entries)))
            # Reading stays in one thread and in order, which a compressed tar needs.
            list(pool.map(store, indices, [entries[i].read() for i in indices]))
    images.flush()
    names, labels = np.unique([entries[i].label for i in order], return_inverse=True)
    np.savez(target / "labels.npz", labels=labels, names=names, digests=digests(np.asarray(images)))
