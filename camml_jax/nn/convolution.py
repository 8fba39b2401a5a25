"""Same-size convolution whose derivatives are fast on every platform.

A convolution and its kernel gradient are bilinear, and each one's transposes are made of the two
again. As primitives they stay recognisable to any order, so the form that suits a platform is
chosen here, once. XLA's own kernel gradient is ten times slower on a CPU.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

_PIXELS_IN_CACHE = 2048
_FEW_CHANNELS = 8


def convolve(images: Array, kernel: Array) -> Array:
    """Convolves `[n, h, w, in]` with an odd square `[size, size, in, out]`, padding with zeros."""
    chex.assert_rank(images, 4)
    chex.assert_shape(kernel, (len(kernel), len(kernel), images.shape[-1], None))
    return _convolve(images[None], kernel.astype(images.dtype)[None], size=len(kernel))[0]


def _convolution(images: Array, kernel: Array, size: int) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(images, kernel, (1, 1), "SAME", dimension_numbers=layout)


def _kernel_gradient(images: Array, errors: Array, size: int) -> Array:
    kernel = jax.ShapeDtypeStruct((size, size, images.shape[-1], errors.shape[-1]), images.dtype)
    return jax.linear_transpose(lambda k: _convolution(images, k, size), kernel)(errors)[0]


def _in_blocks(images: Array) -> Array:
    """Groups images so that one group's shifted copies stay in cache."""
    count, height, width, _ = images.shape
    fitting = max(_PIXELS_IN_CACHE // (height * width), 1)
    block = max(n for n in range(1, fitting + 1) if count % n == 0)
    return images.reshape(-1, block, *images.shape[1:])


def _shifts(images: Array, down: int, across: int) -> list[Array]:
    """The view from each position of a window, in reading order."""
    _, height, width, _ = images.shape
    padded = jnp.pad(images, [(0, 0), (down // 2,) * 2, (across // 2,) * 2, (0, 0)])
    return [padded[:, i : i + height, j : j + width] for i in range(down) for j in range(across)]


def _convolution_by_product(images: Array, kernel: Array, size: int) -> Array:
    """Shifting the images across and the products down makes 2·size copies instead of size²."""
    if min(kernel.shape[2:]) < _FEW_CHANNELS:
        return _convolution(images, kernel, size)
    matrix = kernel.reshape(size, -1, kernel.shape[-1]).swapaxes(0, 1)

    def convolve_block(block: Array) -> Array:
        rows = lax.collapse(jnp.concatenate(_shifts(block, 1, size), -1), 0, 3)
        products = (rows @ lax.collapse(matrix, 1)).reshape(*block.shape[:3], -1)
        parts = (jnp.split(p, size, -1)[i] for i, p in enumerate(_shifts(products, size, 1)))
        return functools.reduce(jnp.add, parts)

    return lax.collapse(lax.map(convolve_block, _in_blocks(images)), 0, 2)


def _kernel_gradient_by_product(images: Array, errors: Array, size: int) -> Array:
    channels = images.shape[-1]
    # With few channels, as in a first layer, it is cheaper to leave the errors unshifted.
    error_rows = size if channels >= _FEW_CHANNELS else 1
    image_rows = size // error_rows

    def add_block(total: Array, pair: tuple) -> tuple[Array, None]:
        x = jnp.concatenate(_shifts(pair[0], image_rows, size), -1)
        e = jnp.concatenate(_shifts(pair[1], error_rows, 1)[::-1], -1)
        return total + jnp.einsum("nhwi,nhwo->io", x, e), None

    shape = image_rows * size * channels, error_rows * errors.shape[-1]
    zeros = jnp.zeros(shape, jnp.promote_types(images.dtype, "float32"))
    total, _ = lax.scan(add_block, zeros, (_in_blocks(images), _in_blocks(errors)))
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
