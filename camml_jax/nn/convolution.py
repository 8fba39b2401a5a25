"""Same-size convolution whose derivatives are fast on every platform.

A convolution and its kernel gradient are bilinear, and each one's transposes are made of the two
again. As primitives they stay recognisable to any order, so the form that suits a platform is
chosen here, once. XLA's own kernel gradient is ten times slower on a CPU.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

_PIXELS_IN_CACHE = 2048
_FEW_CHANNELS = 8


def convolve(images: Array, kernel: Array) -> Array:
    """Convolves `[n, h, w, in]` with an odd square `[size, size, in, out]`, padding with zeros."""
    chex.assert_rank(images, 4)
    chex.assert_shape(kernel, (len(kernel), len(kernel), images.shape[-1], None))
    kernel, size = kernel.astype(images.dtype), len(kernel)
    if jax.default_backend() == "cpu" and math.prod(images.shape[:3]) <= kernel.shape[-1]:
        # The patches are smaller than the kernel, which this form never has to rearrange.
        return _patches(images, size, size) @ lax.collapse(kernel, 0, 3)
    return _convolve(images[None], kernel[None], size=size)[0]


def _convolution(images: Array, kernel: Array, size: int) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(images, kernel, (1, 1), "SAME", dimension_numbers=layout)


def _kernel_gradient(images: Array, errors: Array, size: int) -> Array:
    kernel = jax.ShapeDtypeStruct((size, size, images.shape[-1], errors.shape[-1]), images.dtype)
    return jax.linear_transpose(lambda k: _convolution(images, k, size), kernel)(errors)[0]


def _shift(images: Array, down: int, across: int) -> Array:
    edges = [(0, 0, 0), (down, -down, 0), (across, -across, 0), (0, 0, 0)]
    return lax.pad(images, jnp.zeros((), images.dtype), edges)


def _patches(images: Array, height: int, width: int, sign: int = 1) -> Array:
    """Puts each pixel's window along the channels, in reading order or, by `sign`, its reverse."""
    views = [
        _shift(images, sign * (height // 2 - i), sign * (width // 2 - j))
        for i, j in np.ndindex(height, width)
    ]
    return jnp.concatenate(views, -1)


def _in_blocks(images: Array, step: Callable, total: Array) -> Array:
    """Folds `step(total, start, count)` over groups of images whose patches stay in cache.

    A slice from the last `start` may be moved back to fit, and so repeat some images.
    """
    fitting = max(_PIXELS_IN_CACHE // math.prod(images.shape[1:3]), 1)
    if len(images) <= fitting:
        return step(total, 0, len(images))
    count = min(range(fitting, fitting // 2, -1), key=lambda n: -len(images) % n)
    blocks = -(-len(images) // count)
    return lax.fori_loop(0, blocks, lambda i, total: step(total, i * count, count), total)


def _convolution_by_product(images: Array, kernel: Array, size: int) -> Array:
    """Shifting the images across and the products down makes 2·size copies instead of size²."""
    if min(kernel.shape[2:]) < _FEW_CHANNELS:
        return _convolution(images, kernel, size)
    matrix = lax.collapse(kernel.reshape(size, -1, kernel.shape[-1]).swapaxes(0, 1), 1)

    def fill(result: Array, start: Array, count: int) -> Array:
        block = lax.dynamic_slice_in_dim(images, start, count)
        products = lax.collapse(_patches(block, 1, size), 0, 3) @ matrix
        parts = jnp.split(products.reshape(*block.shape[:3], -1), size, -1)
        shifted = (_shift(part, size // 2 - i, 0) for i, part in enumerate(parts))
        return lax.dynamic_update_slice_in_dim(result, functools.reduce(jnp.add, shifted), start, 0)

    return _in_blocks(images, fill, jnp.zeros((*images.shape[:3], kernel.shape[-1]), images.dtype))


def _kernel_gradient_by_product(images: Array, errors: Array, size: int) -> Array:
    channels = images.shape[-1]
    # With few channels, as in a first layer, it is cheaper to leave the errors unshifted.
    error_rows = size if channels >= _FEW_CHANNELS else 1
    image_rows = size // error_rows

    def add(total: Array, start: Array, count: int) -> Array:
        x, e = (lax.dynamic_slice_in_dim(a, start, count) for a in (images, errors))
        if len(images) % count:
            repeated = jnp.arange(count) < start + count - len(images)
            x = jnp.where(repeated[:, None, None, None], 0, x)
        x, e = _patches(x, image_rows, size), _patches(e, error_rows, 1, sign=-1)
        if channels < _FEW_CHANNELS:  # XLA reads this form in place, with a slower routine
            return total + lax.collapse(x, 0, 3).T @ lax.collapse(e, 0, 3)
        return total + jnp.einsum("nhwi,nhwo->io", x, e)

    shape = image_rows * size * channels, error_rows * errors.shape[-1]
    total = _in_blocks(images, add, jnp.zeros(shape, jnp.promote_types(images.dtype, "float32")))
    by_row = total.reshape(len(total), error_rows, -1).swapaxes(0, 1)
    return by_row.reshape(size, size, channels, -1).astype(images.dtype)


def _each_task(function: Callable) -> Callable:
    """Faster than one grouped convolution: twice on an H100, and ten times on a CPU."""
    return lambda a, b, size: jnp.stack([function(*pair, size) for pair in zip(a, b, strict=True)])


def _bilinear(name: str, function: Callable, on_cpu: Callable, *transposes: Callable) -> Callable:
    """Makes a primitive of two arrays that each have a leading axis of tasks."""
    primitive = core.Primitive(name)

    def abstract_eval(a: Any, b: Any, size: int) -> Any:
        shapes = (jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in (a, b))
        result = jax.eval_shape(functools.partial(function, size=size), *shapes)
        return a.update(shape=a.shape[:1] + result.shape, weak_type=False)

    def transpose(cotangent: Array, a: Any, b: Any, size: int) -> list:
        cotangent = ad.instantiate_zeros(cotangent)
        if ad.is_undefined_primal(a):
            return [transposes[0](cotangent, b, size), None]
        return [None, transposes[1](cotangent, a, size)]

    def batch(args: Sequence[Array], axes: Sequence, size: int) -> tuple[Array, int]:
        count = next(x.shape[i] for x, i in zip(args, axes, strict=True) if i is not None)
        stacked = (batching.bdim_at_front(x, i, count) for x, i in zip(args, axes, strict=True))
        result = primitive.bind(*(lax.collapse(x, 0, 2) for x in stacked), size=size)
        return result.reshape(count, -1, *result.shape[1:]), 0

    primitive.def_impl(_each_task(function))
    primitive.def_abstract_eval(abstract_eval)
    ad.defjvp(
        primitive,
        lambda t, a, b, size: primitive.bind(t, b, size=size),
        lambda t, a, b, size: primitive.bind(a, t, size=size),
    )
    ad.primitive_transposes[primitive] = transpose
    batching.primitive_batchers[primitive] = batch
    for platform, form in (None, _each_task(function)), ("cpu", _each_task(on_cpu)):
        mlir.register_lowering(primitive, mlir.lower_fun(form, multiple_results=False), platform)
    return primitive.bind


def _backwards(errors: Array, kernel: Array, size: int) -> Array:
    return _convolve(errors, jnp.flip(kernel, (1, 2)).swapaxes(3, 4), size=size)


_convolve: Callable = _bilinear(
    "convolve",
    _convolution,
    _convolution_by_product,
    _backwards,
    lambda errors, images, size: _correlate(images, errors, size=size),
)
_correlate: Callable = _bilinear(
    "correlate",
    _kernel_gradient,
    _kernel_gradient_by_product,
    lambda kernel, errors, size: _backwards(errors, kernel, size),
    lambda kernel, images, size: _convolve(images, kernel, size=size),
)
