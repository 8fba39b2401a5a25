"""Reads the bounding boxes and classes that come beside CUB's and Stanford Cars' photographs."""

import io
from collections.abc import Mapping

from camml_jax.data.files import File
from camml_jax.data.pictures import Box

# By the names of an image's folder and file: its class as the makers spell it, and its box.
Annotations = dict[tuple[str, str], tuple[str, Box]]


def cub(documents: Mapping[str, File]) -> Annotations:
    """Reads `images.txt` and `bounding_boxes.txt`, if they are among the documents."""
    if "bounding_boxes.txt" not in documents:
        return {}
    found = {}
    try:
        paths, boxes = (
            dict(line.split(maxsplit=1) for line in text.splitlines() if line.strip())
            for text in (documents[n].read().decode() for n in ("images.txt", "bounding_boxes.txt"))
        )
        for number, box in boxes.items():
            left, top, width, height = map(float, box.split())
            folder, name = paths[number].strip().split("/")
            found[folder, name] = folder, (left, top, left + width, top + height)
    except (KeyError, ValueError):
        raise ValueError(
            f"{documents['bounding_boxes.txt'].location} and the images.txt beside it must both "
            "be as CUB distributes them: unpack them again"
        ) from None
    return found


def cars(documents: Mapping[str, File]) -> Annotations:
    """Reads the training images' annotations, from the devkit or from `cars_annos.mat`."""
    choices = ["cars_train_annos.mat", "cars_meta.mat"], ["cars_annos.mat"]
    names = next((names for names in choices if {*names} <= {*documents}), None)
    if names is None:
        return {}
    from scipy.io import matlab  # slow to import

    found: Annotations = {}
    stored: dict = {}
    try:
        for name in names:
            stored |= matlab.loadmat(io.BytesIO(documents[name].read()), simplify_cells=True)
        for row in stored["annotations"]:
            if not row.get("test"):
                path = row.get("relative_im_path") or f"cars_train/{row['fname']}"
                left, top, right, bottom = (int(row[f"bbox_{c}"]) for c in ("x1", "y1", "x2", "y2"))
                folder, name = path.split("/")
                label = str(stored["class_names"][int(row["class"]) - 1])
                found[folder, name] = label, (left - 1, top - 1, right, bottom)  # counted from 1
    except (matlab.MatReadError, LookupError, ValueError, TypeError, OSError):
        raise ValueError(
            f"{documents[names[0]].location} is not Stanford Cars' own file: unpack it again"
        ) from None
    return found
