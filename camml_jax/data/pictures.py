"""Decodes one image, however it was saved, to `uint8` pixels of a given shape."""

import contextlib
import functools
import io
import math
import os
import struct
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

Picture = bytes | np.ndarray | Image.Image
Box = tuple[float, float, float, float]  # left, top, right and bottom, in pixels

_OVERSAMPLING = 4  # decoded pixels that remain for each one of the result, along a side
_TURNS: dict[object, Image.Transpose] = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Entry(NamedTuple):
    """An image that has not been read yet.

    Attributes:
        label: Its class.
        name: Orders the images of a class, and appears in messages.
        read: Returns a file's bytes, or pixels.
        box: The part of the image to keep.
    """

    label: str
    name: str
    read: Callable[[], Picture]
    box: Box | None = None


Source = Entry | str | os.PathLike | np.ndarray | Image.Image


@functools.cache
def _register_heif() -> None:
    import pillow_heif  # slow to import

    pillow_heif.register_heif_opener()


@contextlib.contextmanager
def _opened(picture: Picture, name: str) -> Iterator[Image.Image]:
    _register_heif()
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            if isinstance(picture, bytes):
                image: Image.Image = Image.open(io.BytesIO(picture))
            elif isinstance(picture, Image.Image):
                image = picture.copy()
            else:
                image = Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture)
        yield image
    except Image.DecompressionBombError as error:
        raise ValueError(f"{name} is too large: {error}") from None
    except Image.UnidentifiedImageError:
        raise ValueError(
            f"{name} is not an image in a format that Pillow reads: remove it"
        ) from None
    except (
        OSError,
        SyntaxError,
        TypeError,
        ValueError,
        EOFError,
        RuntimeError,
        struct.error,
    ) as error:
        raise ValueError(f"{name} is a broken image: {error}") from None


def size(picture: Picture, name: str) -> tuple[int, int]:
    """Returns an image's width and height as stored, without decoding it."""
    with _opened(picture, name) as image:
        return image.size


def _in_bytes(image: Image.Image) -> Image.Image:
    """Scales deeper pixels to 8 bits, which Pillow would clip, from the range that holds them."""
    values = np.asarray(image)
    low, high = values.min(), values.max()
    if values.dtype.kind == "f":
        # Resampling leaves floats a little outside their range. Any far below its top is unclear.
        fits = [top for top in (1, 255, 65535) if high <= 1.05 * top and low >= -0.05 * high]
        fits = [top for top in fits if top == 1 or high > 0.02 * top]
    else:
        fits = [top for top in (255, 65535) if low >= 0 and high <= top]
    if not fits:
        raise ValueError(f"its values run from {low} to {high}, so save it with 8 or 16 bits")
    return Image.fromarray((values / (fits[0] / 255)).round().clip(0, 255).astype(np.uint8))


def upright(picture: Picture, name: str, least: int = 0) -> Image.Image:
    """Decodes an image as it is meant to be seen: upright, on white, and with 8 bits.

    Args:
        picture: A file's bytes, or `uint8` pixels.
        name: For messages.
        least: If given, a JPEG may shrink as it is decoded, to no fewer pixels along a side.

    Raises:
        ValueError: If it is not a sound image.
    """
    with _opened(picture, name) as image:
        if least:
            # A JPEG decodes much faster at up to an eighth of its size. A divisor that left a
            # remainder would stretch it.
            divisor = math.gcd(*image.size, 8)
            width, height = (max(side // divisor, least) for side in image.size)
            image.draft(None, (width, height))
        image.load()
        # ImageOps.exif_transpose would write the other tags back, and fail on a mistyped one.
        if (turn := _TURNS.get(image.getexif().get(ExifTags.Base.Orientation))) is not None:
            image = image.transpose(turn)
        if image.mode.startswith(("I", "F")):
            image = _in_bytes(image)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image if image.mode in ("L", "RGB") else image.convert("RGB")


def decode(
    picture: Picture, name: str, shape: tuple[int, ...], box: Box | None = None
) -> np.ndarray:
    """Returns pixels `[height, width, channels]`: upright, on white, and stretched to fit."""
    if box:
        image = upright(picture, name).crop(box)
    else:
        image = upright(picture, name, _OVERSAMPLING * max(shape[:2]))
    image = image.convert("L" if shape[2] == 1 else "RGB")
    return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.LANCZOS)).reshape(shape)


def entry(image: Source) -> Entry:
    """Wraps a path or an array of bytes, without reading it yet."""
    if isinstance(image, Entry):
        return image
    if isinstance(image, str | os.PathLike):
        return Entry("", str(image), Path(image).expanduser().read_bytes)
    if isinstance(image, Image.Image):
        return Entry("", "an image", lambda: image)
    if (array := np.asarray(image)).dtype != np.uint8:
        raise ValueError(f"images must be paths or uint8 arrays, not {array.dtype} arrays")
    return Entry("", "an array", lambda: array)


def read(image: Source, shape: tuple[int, ...]) -> np.ndarray:
    """Decodes a file, or fits an array of bytes to the shape."""
    found = entry(image)
    return decode(found.read(), found.name, shape, found.box)
