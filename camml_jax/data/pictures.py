"""Decodes one image, however it was saved, to `uint8` pixels of a given shape."""

import contextlib
import io
import math
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

Picture = bytes | np.ndarray
Box = tuple[float, float, float, float]  # left, top, right and bottom, in pixels

_OVERSAMPLING = 4  # decoded pixels that remain for each one of the result, along a side


class Entry(NamedTuple):
    """An image that has not been read yet."""

    label: str
    name: str  # orders the images of a class, and appears in messages
    read: Callable[[], Picture]
    box: Box | None = None


@contextlib.contextmanager
def _opened(picture: Picture, name: str) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            if isinstance(picture, bytes):
                image: Image.Image = Image.open(io.BytesIO(picture))
            else:
                image = Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture)
        yield image
    except Image.DecompressionBombError as error:
        raise ValueError(f"{name} is too large: {error}") from None
    except Image.UnidentifiedImageError:
        raise ValueError(f"{name} is not an image in a format that Pillow reads") from None
    except (OSError, SyntaxError, TypeError, ValueError) as error:
        raise ValueError(f"{name} is a broken image: {error}") from None


def size(picture: Picture, name: str) -> tuple[int, int]:
    with _opened(picture, name) as image:
        return image.size


def decode(
    picture: Picture, name: str, shape: tuple[int, ...], box: Box | None = None
) -> np.ndarray:
    """Returns pixels `[height, width, channels]`: upright, on white, and stretched to fit."""
    with _opened(picture, name) as opened:
        if box is None:
            # A JPEG decodes much faster at up to an eighth of its size. A divisor that left a
            # remainder would stretch it.
            divisor, least = math.gcd(*opened.size, 8), _OVERSAMPLING * max(shape[:2])
            width, height = (max(side // divisor, least) for side in opened.size)
            opened.draft(None, (width, height))
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, not scale them
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        image = (image.crop(box) if box else image).convert("L" if shape[2] == 1 else "RGB")
        return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.LANCZOS)).reshape(
            shape
        )


def read(image: Entry | str | os.PathLike | np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Decodes a file, or fits an array of bytes to the shape."""
    if isinstance(image, Entry):
        return decode(image.read(), image.name, shape, image.box)
    if isinstance(image, str | os.PathLike):
        return decode(Path(image).read_bytes(), str(image), shape)
    if (array := np.asarray(image)).dtype != np.uint8:
        raise ValueError(f"images must be paths or uint8 arrays, not {array.dtype} arrays")
    return decode(array, "an array", shape)
