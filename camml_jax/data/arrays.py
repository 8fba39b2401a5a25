"""Reads labelled images or embeddings from an `.npz` file."""

import logging
from pathlib import Path

import numpy as np

from camml_jax.data import cache, check_distinct, npz
from camml_jax.data.cache import ImageSet

EMBEDDINGS = ("features", "embeddings")  # the names that their array may have
_log = logging.getLogger(__name__)


def images(path: Path, labelled: bool = True) -> ImageSet:
    """Reads `images` and, if they are `labelled`, `labels` and any `class_names`.

    Raises:
        ValueError: If an array is missing, or has the wrong shape or type.
    """
    stored = npz.read(path, ["images", "labels"] if labelled else ["images"], ["class_names"])
    rows = stored["images"][..., None] if stored["images"].ndim == 3 else stored["images"]
    if rows.dtype != np.uint8 or rows.ndim != 4 or rows.shape[3] > 4 or not rows.size:
        raise ValueError(
            f"{path}: `images` must be uint8 [n, h, w, channels], not {rows.dtype} {rows.shape}"
        )
    if not labelled:
        return ImageSet(rows, np.zeros(len(rows), int), [""], cache.digests(rows))
    return _labelled(path, rows, stored)


def embeddings(path: Path) -> ImageSet:
    """Reads `features` or `embeddings`, `labels` and any `class_names`.

    Raises:
        ValueError: If an array is missing, or has the wrong shape or type.
    """
    name = next((name for name in EMBEDDINGS if name in npz.keys(path)), EMBEDDINGS[0])
    stored = npz.read(path, [name, "labels"], ["class_names"])
    if (rows := stored[name]).dtype.kind not in "fiub" or rows.ndim != 2 or not rows.size:
        raise ValueError(
            f"{path}: `{name}` must be numbers [n, width], not {rows.dtype} {rows.shape}"
        )
    with np.errstate(over="ignore"):
        rows = rows.astype(np.float32)
    if not (finite := np.isfinite(rows).all(1)).all():
        raise ValueError(f"{path}: row {finite.argmin()} of `{name}` is not finite: remove it")
    return _labelled(path, rows, stored)


def _labelled(path: Path, rows: np.ndarray, stored: dict[str, np.ndarray]) -> ImageSet:
    if (labels := stored["labels"]).shape != rows.shape[:1]:
        raise ValueError(f"{path} has {len(rows)} rows, but `labels` has shape {labels.shape}")
    numbered = labels.dtype.kind in "iuf"
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8", "replace")
    known = (labels != -1) & ~np.isnan(labels) if numbered else labels.astype(str) != ""
    if not known.any():
        raise ValueError(f"{path}: `labels` gives no row a class")
    if not known.all():
        _log.warning("%s: skipping %d rows that have no class", path, (~known).sum())
        rows, labels = rows[known], labels[known]

    values, indices = np.unique(labels, return_inverse=True)
    if (given := stored.get("class_names")) is None:
        # Numbers may start again in each split, so they say nothing of overlap.
        names = [f"{path.name}:{value}" if numbered else str(value) for value in values]
    elif labels.dtype.kind not in "iu" or values[0] < 0 or values[-1] >= given.size:
        raise ValueError(f"{path}: `labels` must be indices into the {given.size} `class_names`")
    else:
        used = given.ravel()[values].tolist()
        names = [n.decode("utf-8", "replace") if isinstance(n, bytes) else str(n) for n in used]
    check_distinct(names, path)
    return ImageSet(rows, indices, names, cache.digests(rows))
