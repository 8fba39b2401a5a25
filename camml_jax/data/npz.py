"""Reads the arrays of an `.npz` file, and never a pickle."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np


def keys(path: Path) -> list[str]:
    """Returns the names of a file's arrays, without reading them.

    Raises:
        ValueError: If it is not an `.npz` file.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]
    except zipfile.BadZipFile:
        raise ValueError(
            f"{path} is not an .npz file, or is cut short: "
            "write it with numpy.savez, which names each array, and not with numpy.save"
        ) from None


def read(path: Path, needed: Sequence[str], optional: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """Returns the `needed` arrays, and those of the `optional` ones that the file has.

    Raises:
        ValueError: If an array is missing or broken, or holds Python objects.
    """
    if not {*needed} <= {*(held := keys(path))}:
        raise ValueError(
            f"{path} needs the arrays {', '.join(needed)}, but has {', '.join(held[:12]) or 'none'}"
        )
    try:
        with np.load(path, allow_pickle=False) as stored:
            return {name: np.asarray(stored[name]) for name in [*needed, *optional] if name in held}
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"{path} is not an .npz file of plain numbers and strings, so save it again: {error}"
        ) from None
