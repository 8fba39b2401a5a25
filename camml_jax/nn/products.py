"""A convolution and its kernel gradient as the matrix products that a CPU runs fastest.

Products add up in float32. In bfloat16 they would otherwise be slower than in float32.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from camml_jax.nn import winograd

_PIXELS_IN_CACHE = 2048
_FEW_CHANNELS = 8
# Winograd's additions pay from the first of these widths down many images, and from the second both
# ways in any. Past the third, transforming the kernel costs more than is saved.
_NARROW, _WIDE, _WIDEST = 32, 128, 512


class Form(NamedTuple):
    """A kernel's side, and the dtype that a product's factors are rounded to."""

    size: int
    dtype: np.dtype


def by_xla(images: Array, kernel: Array, form: Form) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(images, kernel, (1, 1), "SAME", dimension_numbers=layout)


def _shift(images: Array, down: int, across: int) -> Array:
    edges = [(0, 0, 0), (down, -down, 0), (across, -across, 0), (0, 0, 0)]
    return lax.pad(images, jnp.zeros((), images.dtype), edges)


def patches(images: Array, height: int, width: int, sign: int = 1) -> Array:
    """Puts each pixel's window along the channels, in reading order or, by `sign`, its reverse."""
    views = [
        _shift(images, sign * (height // 2 - i), sign * (width // 2 - j))
        for i, j in np.ndindex(height, width)
    ]
    return jnp.concatenate(views, -1)


def _rows(images: Array) -> Array:
    return lax.collapse(images, 0, 3)


def _times(images: Array, matrix: Array) -> Array:
    rows = _rows(images).astype(matrix.dtype)
    product = jnp.matmul(rows, matrix, preferred_element_type=images.dtype)
    return product.reshape(*images.shape[:3], -1)


def _in_blocks(images: Array, step: Callable, total: Any) -> Any:
    """Folds `step(total, start, count)` over groups of images whose patches stay in cache.

    A slice from the last `start` may be moved back to fit, and so repeat some images.
    """
    fitting = max(_PIXELS_IN_CACHE // math.prod(images.shape[1:3]), 1)
    if len(images) <= fitting:
        return step(total, 0, len(images))
    count = min(range(fitting, fitting // 2, -1), key=lambda n: -len(images) % n)
    blocks = -(-len(images) // count)
    return lax.fori_loop(0, blocks, lambda i, total: step(total, i * count, count), total)


def _mapped(function: Callable, images: Array, channels: int) -> Array:
    def fill(result: Array, start: Array, count: int) -> Array:
        block = function(lax.dynamic_slice_in_dim(images, start, count))
        return lax.dynamic_update_slice_in_dim(result, block, start, 0)

    return _in_blocks(images, fill, jnp.zeros((*images.shape[:3], channels), images.dtype))


def _summed(function: Callable, images: Array, errors: Array) -> Any:
    def add(total: Any, start: Array, count: int) -> Any:
        x, e = (lax.dynamic_slice_in_dim(a, start, count) for a in (images, errors))
        if len(images) % count:
            repeated = jnp.arange(count) < start + count - len(images)
            x = jnp.where(repeated[:, None, None, None], 0, x)
        return jax.tree.map(jnp.add, total, function(x, e))

    shapes = jax.eval_shape(function, images, errors)
    return _in_blocks(images, add, jax.tree.map(jnp.zeros_like, shapes))


def convolution(images: Array, kernel: Array, form: Form) -> Array:
    """Convolves `[n, h, w, in]` with `[size, size, in, out]`."""
    _, size, inputs, outputs = kernel.shape
    least, most = sorted((inputs, outputs))
    if least < _FEW_CHANNELS:
        return by_xla(images, kernel, form)
    across, is_large = most >= _WIDE, math.prod(images.shape[:3]) > _PIXELS_IN_CACHE
    if size == 3 and least >= _NARROW and most <= _WIDEST and (across or is_large):
        filters = [f.astype(form.dtype) for f in winograd.filters(kernel, across)]

        def by_winograd(block: Array) -> Array:
            tiles = winograd.tiles(block, across)
            return winograd.pixels([*map(_times, tiles, filters)], *block.shape[1:3])

        return _mapped(by_winograd, images, outputs)

    # Shifting the images across and the products down makes 2·size copies instead of size².
    down = 1 if outputs >= size * inputs else size
    matrix = lax.collapse(kernel.reshape(down, -1, outputs).swapaxes(0, 1), 1).astype(form.dtype)

    def by_shifts(block: Array) -> Array:
        parts = jnp.split(_times(patches(block, size // down, size), matrix), down, -1)
        return functools.reduce(jnp.add, (_shift(p, down // 2 - i, 0) for i, p in enumerate(parts)))

    return _mapped(by_shifts, images, outputs)


def kernel_gradient(images: Array, errors: Array, form: Form) -> Array:
    """Returns `[size, size, in, out]`, for images `[n, h, w, in]` and errors `[n, h, w, out]`."""
    size, inputs, outputs = form.size, images.shape[-1], errors.shape[-1]
    is_wide = min(inputs, outputs) >= _WIDE and math.prod(images.shape[:3]) >= max(inputs, outputs)
    if size == 3 and is_wide and images.dtype == form.dtype:
        return _gradient_by_winograd(images, errors)
    # With many more outputs than inputs, it is cheaper to leave the errors unshifted.
    down = 1 if inputs < _FEW_CHANNELS or outputs >= size * inputs else size

    def by_shifts(x: Array, e: Array) -> Array:
        x, e = patches(x, size // down, size), patches(e, down, 1, sign=-1)
        if inputs < _FEW_CHANNELS:  # XLA reads this form in place, with a slower routine
            return _rows(x).T @ _rows(e)
        x, e = x.astype(form.dtype), e.astype(form.dtype)
        return jnp.einsum("nhwi,nhwo->io", x, e, preferred_element_type=images.dtype)

    total = _summed(by_shifts, images, errors)
    by_row = total.reshape(len(total), down, -1).swapaxes(0, 1)
    return by_row.reshape(size, size, inputs, outputs)


def _gradient_by_winograd(images: Array, errors: Array) -> Array:
    def of_filters(x: Array, e: Array) -> list[Array]:
        tiles = winograd.tiles(x, True)
        like = [jax.ShapeDtypeStruct((*t.shape[:3], e.shape[-1]), e.dtype) for t in tiles]
        (parts,) = jax.linear_transpose(lambda p: winograd.pixels(p, *e.shape[1:3]), like)(e)
        return [_rows(tile).T @ _rows(part) for tile, part in zip(tiles, parts, strict=True)]

    kernel = jax.ShapeDtypeStruct((3, 3, images.shape[-1], errors.shape[-1]), images.dtype)
    backwards = jax.linear_transpose(lambda k: winograd.filters(k, True), kernel)
    return backwards(_summed(of_filters, images, errors))[0]
