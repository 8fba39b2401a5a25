"""CelebA as it is distributed: one folder of faces, and a list that gives each one's split."""

import logging
import os
from collections.abc import Sequence

from camml_jax.data import SPLITS, files
from camml_jax.data.pictures import Entry

PARTITIONS = ("list_eval_partition.txt", "list_eval_partition.csv")
ALIGNED = "img_align_celeba"
_log = logging.getLogger(__name__)


def entries(found: Sequence[files.Found], partition: files.File) -> list[Entry]:
    """Returns the listed images, each labelled `SPLIT/`, and only the aligned ones if any are.

    Raises:
        ValueError: If the list is malformed, names none of the images, or names one of them twice.
    """
    splits = {}
    for number, line in enumerate(partition.read().decode("utf-8-sig", "replace").splitlines(), 1):
        match line.replace(",", " ").split():
            case [name, "0" | "1" | "2" as split]:
                splits[os.path.splitext(name)[0]] = SPLITS[int(split)]
            case cells if cells and number > 1:
                raise ValueError(
                    f"{partition.location}, line {number} must be an image's name, then 0, 1 or 2"
                )
    aligned = [file for folders, file in found if ALIGNED in folders]
    if not aligned and (packed := [f for _, f in found if f.name == f"{ALIGNED}.zip"]):
        aligned = [file for _, file in files.walk(files.unpacked(packed[0]))]
    listed: dict[str, Entry] = {}
    images = [file for file in aligned or [file for _, file in found] if not file.is_document]
    for file in sorted(images, key=lambda file: file.position):
        if (name := os.path.splitext(file.name)[0]) in listed:
            raise ValueError(f"{listed[name].name} and {file.location} are one image: remove one")
        if name in splits:
            listed[name] = Entry(f"{splits[name]}/", file.location, file.read)
    if not listed:
        raise ValueError(f"none of the images in {partition.location} is here: add {ALIGNED}")
    if len(listed) < len(images):
        _log.warning("Skipping %d files not in %s", len(images) - len(listed), partition.location)
    return list(listed.values())
