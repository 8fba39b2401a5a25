"""Winograd's F(2, 3), which gives two outputs of a three-tap filter by four products, not six.

A 3x3 convolution becomes a few matrix products, between three linear maps. It is applied down the
image and, if `across`, along its rows too. That saves more products, and costs more additions.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax


def _from_pixels(d: Sequence[Array]) -> list[Array]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _from_taps(g: Sequence[Array]) -> list[Array]:
    return [g[0], (g[0] + g[1] + g[2]) / 2, (g[0] - g[1] + g[2]) / 2, g[2]]


def _to_pixels(m: Sequence[Array]) -> list[Array]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


def _down(transform: Callable, grid: Sequence[Sequence[Array]]) -> list[Sequence[Array]]:
    return [*zip(*map(transform, zip(*grid, strict=True)), strict=True)]


def tiles(images: Array, across: bool) -> list[Array]:
    """Returns the left factors `[n, tiles down, tiles across, k]`, for `[n, h, w, in]`."""
    _, height, width, _ = images.shape
    padded = jnp.pad(images, [(0, 0), (1, 1 + height % 2), (1, 1 + width % 2), (0, 0)])
    if across:
        grid = [
            _from_pixels([padded[:, i : i + height : 2, j : j + width : 2] for j in range(4)])
            for i in range(4)
        ]
    else:
        rows = jnp.concatenate([padded[:, :, j : j + width] for j in range(3)], -1)
        grid = [[rows[:, i : i + height : 2]] for i in range(4)]
    return [tile for row in _down(_from_pixels, grid) for tile in row]


def filters(kernel: Array, across: bool) -> list[Array]:
    """Returns the right factors `[k, out]`, for a kernel `[3, 3, in, out]`."""
    rows = jnp.unstack(kernel)
    grid = [_from_taps(jnp.unstack(row)) if across else [lax.collapse(row, 0, 2)] for row in rows]
    return [part for row in _down(_from_taps, grid) for part in row]


def pixels(products: Sequence[Array], height: int, width: int) -> Array:
    """Returns the convolution `[n, height, width, out]`, from the products of those factors."""
    if len(products) == 4:
        return lax.collapse(jnp.stack(_to_pixels(products), 2), 1, 3)[:, :height]
    grid = [_to_pixels(products[i : i + 4]) for i in range(0, 16, 4)]
    rows = [lax.collapse(jnp.stack(row, 3), 2, 4) for row in _down(_to_pixels, grid)]
    return lax.collapse(jnp.stack(rows, 2), 1, 3)[:, :height, :width]
