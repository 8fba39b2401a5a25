"""Tasks made of images: few-shot classification, plain batches, and completing one picture."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from camml_jax.data import RESIDENT_BYTES
from camml_jax.meta import Task
from camml_jax.tasks.classes import ClassSampler, distinct
from camml_jax.tasks.episodes import Episodes, Examples

_STAGED_IMAGES = 4096
_JITTER = 0.4


def to_float(images: Array) -> Array:
    """Maps bytes to `[-1, 1]`."""
    return images / 127.5 - 1


class _OnDisk:
    """Holds a memory map as a static field, which JAX needs to be hashable."""

    def __init__(self, images: np.ndarray) -> None:
        self.images = images


class ImageSource(Episodes):
    """Keeps `uint8` images on the device if they fit. Its plans are `(image numbers, rest)`."""

    resident: Array | None
    on_disk: _OnDisk | None = struct.field(pytree_node=False)

    @classmethod
    def of(cls, images: np.ndarray, *args: Any, **fields: Any) -> Any:
        """Makes the source from `uint8` images `[n, h, w, channels]` and its other fields."""
        if images.nbytes <= RESIDENT_BYTES:
            return cls(jnp.asarray(images), None, *args, **fields)
        return cls(None, _OnDisk(images), *args, **fields)

    @property
    def lookahead(self) -> int:
        return max(_STAGED_IMAGES // self.images_a_task, 1)

    @property
    def images_a_task(self) -> int:
        return jax.eval_shape(self.plan, jax.random.key(0))[0].size

    def stage(self, keys: Array) -> Any:
        numbers, rest = super().stage(keys)
        return (self.on_disk.images[np.asarray(numbers)] if self.on_disk else numbers), rest

    def fetch(self, staged: Array) -> Array:
        return staged if self.resident is None else self.resident[staged]


def _augmentations(
    key: Array, count: int, flip: bool, crop: bool, jitter: bool
) -> dict[str, Array]:
    draws = jax.random.uniform(key, (3, count))
    how = ({"flip": draws[0] < 0.5} if flip else {}) | ({"shift": draws[1:].T} if crop else {})
    if jitter:
        limits = 1 - _JITTER, 1 + _JITTER
        how["colour"] = jax.random.uniform(jax.random.fold_in(key, 1), (count, 3), float, *limits)
    return how


def _recoloured(image: Array, saturation: Array, contrast: Array, brightness: Array) -> Array:
    grey, level = image.mean(-1, keepdims=True), image.mean()
    image = level + (grey + (image - grey) * saturation - level) * contrast
    return jnp.clip(image * brightness, 0, 255)


def _augmented(image: Array, how: dict[str, Array]) -> Array:
    """Applies quarter turns, a mirror image, a shift by up to an eighth, and new colours."""
    if "turns" in how:
        image = jax.lax.select_n(how["turns"], *(jnp.rot90(image, n) for n in range(4)))
    if "flip" in how:
        image = jnp.where(how["flip"], image[:, ::-1], image)
    if "shift" in how:
        margin = len(image) // 8
        top, left = (how["shift"] * (2 * margin + 1)).astype(jnp.int32)
        padded = jnp.pad(image, [(margin, margin), (margin, margin), (0, 0)], mode="edge")
        image = jax.lax.dynamic_slice(padded, (top, left, jnp.int32(0)), image.shape)
    return to_float(_recoloured(image, *how["colour"]) if "colour" in how else image)


class ImageEpisodes(ImageSource):
    """Few-shot classification of images `[examples, h, w, channels]` in `[-1, 1]`.

    Make it by `ImageEpisodes.of(images, sampler)`, from `uint8` images.

    Attributes:
        sampler: Chooses the images. With four variants, it makes each rotation a class.
        flip: Mirror images at random.
        crop: Shift images at random, by up to an eighth of their side.
        jitter: Change their saturation, contrast and brightness at random, by up to 40%.
    """

    sampler: ClassSampler
    flip: bool = struct.field(pytree_node=False, default=False)
    crop: bool = struct.field(pytree_node=False, default=False)
    jitter: bool = struct.field(pytree_node=False, default=False)

    @property
    def images_a_task(self) -> int:
        return self.sampler.ways * (self.sampler.shots + self.sampler.queries)

    def plan(self, key: Array) -> Any:
        choice_key, augment_key = jax.random.split(key)
        numbers, turns = self.sampler.choose(choice_key)
        how = _augmentations(augment_key, len(numbers), self.flip, self.crop, self.jitter)
        return numbers, how | ({"turns": turns} if self.sampler.variants > 1 else {})

    def draw(self, staged: Any) -> Task:
        return self.sampler.task(jax.vmap(_augmented)(self.fetch(staged[0]), staged[1]))


class ImageBatches(ImageSource):
    """Batches for supervised pre-training, as tasks with no support set and integer labels.

    Make it by `ImageBatches.of(images, members, labels, size)`, from `uint8` images.

    Attributes:
        members: The numbers of the images to draw from, `[members]`.
        labels: Their classes, `[members]`.
        size: Images in a batch.
        flip: Mirror images at random.
        crop: Shift images at random, by up to an eighth of their side.
        jitter: Change their saturation, contrast and brightness at random, by up to 40%.
        rotations: Turn images at random, and label them `4 · class + quarter turns`.
    """

    members: Array
    labels: Array
    size: int = struct.field(pytree_node=False)
    flip: bool = struct.field(pytree_node=False, default=False)
    crop: bool = struct.field(pytree_node=False, default=False)
    jitter: bool = struct.field(pytree_node=False, default=False)
    rotations: bool = struct.field(pytree_node=False, default=False)

    def plan(self, key: Array) -> Any:
        choice_key, augment_key = jax.random.split(key)
        picks = jax.random.randint(choice_key, (self.size,), 0, len(self.members))
        how = _augmentations(augment_key, self.size, self.flip, self.crop, self.jitter)
        labels = self.labels[picks]
        if self.rotations:
            how["turns"] = jax.random.randint(
                jax.random.fold_in(augment_key, 2), (self.size,), 0, 4
            )
            labels = 4 * labels + how["turns"]
        return self.members[picks], (how, labels)

    def draw(self, staged: Any) -> Task:
        how, labels = staged[1]
        return Task(None, Examples(jax.vmap(_augmented)(self.fetch(staged[0]), how), labels))


class PixelEpisodes(ImageSource):
    """Image completion: predict colours in `[0, 1]` from coordinates in `[0, 1)`.

    Inputs are `[pixels, 2]` and targets `[pixels, channels]`. Make it from `uint8` images, by
    `PixelEpisodes.of(images, count, side, shots, queries)`.

    Attributes:
        count: The number of images.
        side: Their height and width.
        shots: Pixels in the support set.
        queries: Query pixels, drawn from the whole picture, the support included.
        ordered: Take the first pixels in reading order as the support, instead of random ones.
    """

    count: int = struct.field(pytree_node=False)
    side: int = struct.field(pytree_node=False)
    shots: int = struct.field(pytree_node=False)
    queries: int = struct.field(pytree_node=False)
    ordered: bool = struct.field(pytree_node=False, default=False)

    def plan(self, key: Array) -> Any:
        image_key, support_key, query_key = jax.random.split(key, 3)
        pixels = self.side**2
        support = (
            jnp.arange(self.shots) if self.ordered else distinct(support_key, self.shots, pixels)
        )
        query = (
            jnp.arange(pixels)
            if self.queries >= pixels
            else distinct(query_key, self.queries, pixels)
        )
        return jax.random.randint(image_key, (), 0, self.count), (support, query)

    def draw(self, staged: Any) -> Task:
        colours = self.fetch(staged[0]).reshape(self.side**2, -1) / 255
        return Task(
            *(
                Examples(jnp.stack(jnp.divmod(pixels, self.side), -1) / self.side, colours[pixels])
                for pixels in staged[1]
            )
        )
