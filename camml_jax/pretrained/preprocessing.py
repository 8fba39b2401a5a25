"""Prepares images as a model's `preprocessor_config.json` says."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jax import Array
from PIL import Image

from camml_jax.data import pictures

_OVERSAMPLING = 2  # decoded pixels that remain of a JPEG for each resized one, along a side
_LONGEST_RATIO = 32  # of an image's sides. More would only be resized, and then cropped away.
# What `transformers` assumes where the file is silent.
_SHARED = {"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}
_VIT = {"size": 224, "resample": 2, "image_mean": 0.5, "image_std": 0.5, "do_center_crop": False}
_BIT = {
    "size": {"shortest_edge": 224},
    "resample": 3,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
    "do_center_crop": True,
    "crop_size": 224,
}


def _sides(size: int | Mapping) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    edge = size.get("shortest_edge")
    return (edge, edge) if edge else (size["height"], size["width"])


class Preprocessing(NamedTuple):
    """Resizes an image, crops its centre and normalises it.

    Attributes:
        resized: The `(height, width)` to resize to.
        keeps_shape: Whether the image keeps its proportions, and so only covers `resized`.
        size: The `(height, width)` of the crop.
        resample: Pillow's number for the filter.
        mean: Subtracted from each channel's bytes.
        deviation: Then divides them.
        exact: Whether a large JPEG is decoded at its full size, which is slower.
    """

    resized: tuple[int, int]
    keeps_shape: bool
    size: tuple[int, int]
    resample: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    exact: bool

    @classmethod
    def described(cls, config: Mapping, family: str, side: int, exact: bool) -> "Preprocessing":
        """Reads a `preprocessor_config.json`. A `side` other than 0 scales both of its sizes."""
        kind = config.get("image_processor_type") or ("ViT" if family == "vit" else "Bit")
        stretches = kind.startswith(("ViT", "DeiT"))
        given = {name: value for name, value in config.items() if value is not None}
        options: dict = _SHARED | (_VIT if stretches else _BIT) | given
        asked = options["size"]
        resized = _sides(asked)
        size = _sides(options["crop_size"]) if options["do_center_crop"] else resized
        if side:
            resized = round(resized[0] * side / size[0]), round(resized[1] * side / size[1])
            size = side, side
        unit = 1 / options["rescale_factor"] if options["do_rescale"] else 1
        moments = (
            (options["image_mean"], options["image_std"]) if options["do_normalize"] else (0, 1)
        )
        mean, deviation = (tuple((np.broadcast_to(m, 3) * unit).tolist()) for m in moments)
        keeps_shape = not stretches if isinstance(asked, int) else bool(asked.get("shortest_edge"))
        return cls(resized, keeps_shape, size, options["resample"], mean, deviation, exact)

    def pixels(self, entry: pictures.Entry) -> np.ndarray:
        """Decodes, resizes and crops an image, to `uint8 [height, width, 3]`."""
        least = 0 if self.exact or entry.box else _OVERSAMPLING * max(self.resized)
        image = pictures.upright(entry.read(), entry.name, least)
        image = (image.crop(entry.box) if entry.box else image).convert("RGB")
        height, width = self.resized
        if self.keeps_shape:
            short = min(image.size)
            if max(image.size) > _LONGEST_RATIO * short:
                image = _centre(image, *(min(s, _LONGEST_RATIO * short) for s in image.size))
            height, width = height * image.height // short, width * image.width // short
        return np.asarray(_centre(image.resize((width, height), self.resample), *self.size[::-1]))

    def normalised(self, pixels: Array) -> Array:
        """Returns the network's input for `uint8` pixels."""
        return (pixels - np.array(self.mean, np.float32)) / np.array(self.deviation, np.float32)


def _centre(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))
