"""A frozen network with its preprocessing, which turns images into features."""

import dataclasses
import functools
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from camml_jax.data import cache, pictures
from camml_jax.pretrained import hub, weights
from camml_jax.pretrained.preprocessing import Preprocessing
from camml_jax.pretrained.vit import ViT

DEFAULT = "hf:facebook/dinov2-with-registers-small"
_LARGEST_SIDE = 1024
_CPU_PATCHES = 512  # in one call, whose activations then stay in the cache
_ACCELERATOR_PATCHES = 8192
_MOST_AT_ONCE = 512
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Backbone:
    """A pretrained model. Get one from `load`.

    Attributes:
        snapshot: Its files and revision.
        network: The Flax module.
        preprocessing: How it takes its images.
    """

    snapshot: hub.Snapshot
    network: ViT
    preprocessing: Preprocessing

    @functools.cached_property
    def params(self) -> dict:
        """The variables of `network`, which are read when they are first needed."""
        return weights.load(self.snapshot, self.network, self.preprocessing.size)

    def tokens(self, params: dict, pixels: Array) -> Array:
        """Maps `uint8 [n, height, width, 3]` to the last layer, `[n, tokens, width]`."""
        return jnp.asarray(self.network.apply(params, self.preprocessing.normalised(pixels)))

    def features(self, params: dict, pixels: Array) -> Array:
        """Returns `[n, 2 * width]`: the class token, and then the mean of the patches' tokens."""
        tokens = self.tokens(params, pixels)
        return jnp.concatenate([tokens[:, 0], tokens[:, 1 + self.network.registers :].mean(1)], 1)

    def embed(self, images: Iterable[pictures.Source]) -> np.ndarray:
        """Returns the `features` of paths, Pillow images or `uint8` arrays, as `float32`."""
        parts = [self.embed_pixels(pixels) for pixels in self.batches(images)]
        return np.concatenate([np.zeros((0, 2 * self.network.width), np.float32), *parts])

    def batches(self, images: Iterable[pictures.Source]) -> Iterator[np.ndarray]:
        """Yields preprocessed images, `images_at_once` at a time."""
        entries = map(pictures.entry, images)
        return cache.decoded(entries, self.preprocessing.pixels, self.images_at_once)

    def embed_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Returns the `features` of one of `batches`."""
        calls, compiled, params = math.ceil(len(pixels) / self._batch), self._compiled, self.params
        padded = np.resize(pixels, (calls, self._batch, *pixels.shape[1:]))
        with ThreadPoolExecutor(_threads()) as pool:
            parts = list(pool.map(lambda part: np.asarray(compiled(params, part)), padded))
        return np.concatenate(parts)[: len(pixels)]

    @property
    def images_at_once(self) -> int:
        """How many images keep the device busy."""
        return min(8 * _threads() * self._batch, _MOST_AT_ONCE)

    @property
    def _batch(self) -> int:
        patches = math.prod(self.preprocessing.size) // self.network.patch**2
        return max((_CPU_PATCHES if _on_cpu() else _ACCELERATOR_PATCHES) // patches, 1)

    @functools.cached_property
    def _compiled(self) -> Callable:
        _log.info("Compiling the model")
        example = jax.ShapeDtypeStruct((self._batch, *self.preprocessing.size, 3), np.uint8)
        return jax.jit(self.features).lower(self.params, example).compile()


def load(
    name: str = DEFAULT, side: int = 0, *, exact: bool = False, border: bool = False
) -> Backbone:
    """Opens a DINOv2, with or without registers, or a plain ViT.

    Args:
        name: `hf:OWNER/MODEL`, optionally followed by `@REVISION`, or a folder.
        side: The side of the images that it sees, in pixels. 0 is the model's own.
        exact: Match `transformers` in float32. Otherwise matrices are multiplied in bfloat16
            where the hardware is faster at it, and a large JPEG shrinks as it is decoded.
        border: Keep the border that the model's own preprocessing crops away, so that only the
            longer side of an image is cut.

    Raises:
        OSError: If the model cannot be found or downloaded.
        ValueError: If it is of another family, or `side` is not a multiple of its patches'.
    """
    snapshot = hub.find(name)
    config = snapshot.settings(hub.CONFIG)
    network = weights.model(config, jnp.float32 if exact or not _has_bfloat16() else jnp.bfloat16)
    described = snapshot.settings(hub.PREPROCESSOR)
    preprocessing = Preprocessing.described(described, config["model_type"], side, exact)
    if border:
        preprocessing = preprocessing._replace(resized=preprocessing.size)
    if not all(0 < s <= _LARGEST_SIDE and s % network.patch == 0 for s in preprocessing.size):
        raise ValueError(
            f"{name} cannot take images of {preprocessing.size[0]} pixels: set --image_size to a "
            f"multiple of {network.patch}, up to {_LARGEST_SIDE}"
        )
    return Backbone(snapshot, network, preprocessing)


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _threads() -> int:
    """XLA spreads one small call badly over a CPU's cores, so each core gets calls of its own."""
    return min(os.cpu_count() or 1, 16) + 1 if _on_cpu() else 2


def _has_bfloat16() -> bool:
    if _on_cpu():
        described = Path("/proc/cpuinfo")
        return described.exists() and "avx512_bf16" in described.read_text()
    return float(getattr(jax.local_devices()[0], "compute_capability", 8)) >= 8
