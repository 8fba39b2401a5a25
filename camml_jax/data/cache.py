"""Decodes a set of images once, into a memory-mapped file."""

import dataclasses
import functools
import hashlib
import itertools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np
import tqdm

from camml_jax.data import files, pictures
from camml_jax.data.pictures import Entry

_VERSION = 4  # of the decoding; raising it invalidates every cache
DEFAULT_SIDE = 84
_DECODED_AT_ONCE = 64


class ImageSet(NamedTuple):
    """Decoded images and their classes.

    Attributes:
        images: `uint8 [n, height, width, channels]`, or `float32 [n, width]` once embedded.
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


Batch = tuple[np.ndarray, np.ndarray]  # rows, and the digests of their images
# Turns images into rows, in order. Its `repr` must tell it from any that gives other rows.
Converter = Callable[[Sequence[Entry]], Iterator[Batch]]


@dataclasses.dataclass(frozen=True)
class Pixels:
    """The converter that gives square images.

    Attributes:
        side: In pixels. 0 keeps the images' size if they are all one small square.
        channels: 1 or 3. 0 leaves the choice to the data, and is otherwise 3.
    """

    side: int = 0
    channels: int = 0

    def __call__(self, entries: Sequence[Entry]) -> Iterator[Batch]:
        side = self.side or _common_side(entries)
        shape = side, side, self.channels or 3
        decode = functools.partial(pictures.read, shape=shape)
        with tqdm.tqdm(total=len(entries), desc="Decoding", delay=2, disable=None) as progress:
            for batch in decoded(entries, decode, _DECODED_AT_ONCE):
                yield batch, digests(batch)
                progress.update(len(batch))


def decoded(
    entries: Iterable[Entry], decode: Callable[[Entry], np.ndarray], size: int
) -> Iterator[np.ndarray]:
    """Yields images in batches of `size`, decoded by as many threads as there are cores."""
    remaining = iter(entries)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        # Reading stays in one thread and in order, which a compressed tar needs.
        while batch := [_read_now(entry) for entry in itertools.islice(remaining, size)]:
            yield np.stack(list(pool.map(decode, batch)))


def folder() -> Path:
    """Returns the cache's folder: `$CAMML_CACHE`, or else `camml-jax` in the user's cache."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("CAMML_CACHE") or home / "camml-jax").expanduser()


def place(key: object) -> Path:
    """Returns a folder in the cache for whatever `key` describes."""
    home = folder() / "images" / _hash(key)
    home.mkdir(parents=True, exist_ok=True)
    (home.parent / files.MARKER).touch()  # in case the cache lies inside the data
    return home


def stored(
    source: object, state: object, entries: Callable[[], Sequence[Entry]], convert: Converter
) -> ImageSet:
    """Returns a source's converted images, sorted by label and then by name.

    Args:
        source: Tells these images from all others, by its `repr`.
        state: The images are converted again only if its `repr` has changed.
        entries: Lists them, if they are needed.
        convert: Makes their rows.
    """
    home = place((source, convert))
    current = home / _hash((state, _VERSION))
    with filelock.FileLock(home / "lock"):
        if not current.exists():
            for stale in filter(Path.is_dir, home.iterdir()):
                shutil.rmtree(stale)
            (home / "partial").mkdir()
            _write(home / "partial", entries(), convert)
            (home / "partial").rename(current)
        with np.load(current / "labels.npz") as notes:
            images = np.load(current / "images.npy", mmap_mode="r")
            return ImageSet(images, notes["labels"], notes["names"].tolist(), notes["digests"])


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:20]


def _read_now(entry: Entry) -> Entry:
    picture = entry.read()
    return entry._replace(read=lambda: picture)


def _common_side(entries: Sequence[Entry]) -> int:
    sizes = (pictures.size(entry.read(), entry.name) for entry in entries)
    width, height = next(sizes)
    alike = width == height <= DEFAULT_SIDE and all(size == (width, height) for size in sizes)
    return width if alike else DEFAULT_SIDE


def _write(target: Path, entries: Sequence[Entry], convert: Converter) -> None:
    # Rows are sorted, so that a folder and any archive of it give the same episodes.
    order = sorted(range(len(entries)), key=lambda i: entries[i][:2])
    places, hashes, done = np.argsort(order), np.zeros(len(entries), np.uint64), 0
    batches = convert(entries)
    example, _ = first = next(batches)
    if (needed := len(entries) * example[0].nbytes) > shutil.disk_usage(target).free:
        raise OSError(f"the image cache needs {needed:,} bytes in {folder()}: set CAMML_CACHE")
    shape = len(entries), *example.shape[1:]
    images = np.lib.format.open_memmap(target / "images.npy", "w+", example.dtype, shape)
    for rows, row_hashes in itertools.chain([first], batches):
        chosen, done = places[done : done + len(rows)], done + len(rows)
        images[chosen], hashes[chosen] = rows, row_hashes
    images.flush()
    names, labels = np.unique([entries[i].label for i in order], return_inverse=True)
    np.savez(target / "labels.npz", labels=labels, names=names, digests=hashes)
