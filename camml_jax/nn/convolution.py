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
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from camml_jax.nn import products


def convolve(images: Array, kernel: Array, dtype: Any = None) -> Array:
    """Convolves `[n, h, w, in]` with an odd square `[size, size, in, out]`, padding with zeros.

    Factors are rounded to `dtype`, if it is given. An accelerator keeps the result in it too. A CPU
    does not, because it would widen that again for every later operation.
    """
    chex.assert_rank(images, 4)
    chex.assert_shape(kernel, (len(kernel), len(kernel), images.shape[-1], None))
    is_cpu, dtype = jax.default_backend() == "cpu", jnp.dtype(dtype or images.dtype)
    stored, size = jnp.promote_types(images.dtype, "float32") if is_cpu else dtype, len(kernel)
    images, kernel = images.astype(stored), kernel.astype(stored)
    if is_cpu and math.prod(images.shape[:3]) <= kernel.shape[-1]:
        # The patches are smaller than the kernel, which this form never has to rearrange.
        return products.patches(images, size, size) @ lax.collapse(kernel, 0, 3)
    return _convolve(images[None], kernel[None], form=products.Form(size, dtype))[0]


def _kernel_gradient(images: Array, errors: Array, form: products.Form) -> Array:
    kernel = jax.ShapeDtypeStruct(
        (form.size, form.size, images.shape[-1], errors.shape[-1]), images.dtype
    )
    return jax.linear_transpose(lambda k: products.by_xla(images, k, form), kernel)(errors)[0]


def _each_task(function: Callable) -> Callable:
    """Faster than one grouped convolution: twice on an H100, and ten times on a CPU."""
    return lambda a, b, form: jnp.stack([function(*pair, form) for pair in zip(a, b, strict=True)])


def _bilinear(name: str, function: Callable, on_cpu: Callable, *transposes: Callable) -> Callable:
    """Makes a primitive of two arrays that each have a leading axis of tasks."""
    primitive = core.Primitive(name)

    def abstract_eval(a: Any, b: Any, form: products.Form) -> Any:
        shapes = (jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in (a, b))
        result = jax.eval_shape(functools.partial(function, form=form), *shapes)
        return a.update(shape=a.shape[:1] + result.shape, weak_type=False)

    def transpose(cotangent: Array, a: Any, b: Any, form: products.Form) -> list:
        cotangent = ad.instantiate_zeros(cotangent)
        if ad.is_undefined_primal(a):
            return [transposes[0](cotangent, b, form), None]
        return [None, transposes[1](cotangent, a, form)]

    def batch(args: Sequence[Array], axes: Sequence, form: products.Form) -> tuple[Array, int]:
        count = next(x.shape[i] for x, i in zip(args, axes, strict=True) if i is not None)
        stacked = (batching.bdim_at_front(x, i, count) for x, i in zip(args, axes, strict=True))
        result = primitive.bind(*(lax.collapse(x, 0, 2) for x in stacked), form=form)
        return result.reshape(count, -1, *result.shape[1:]), 0

    primitive.def_impl(_each_task(function))
    primitive.def_abstract_eval(abstract_eval)
    ad.defjvp(
        primitive,
        lambda t, a, b, form: primitive.bind(t, b, form=form),
        lambda t, a, b, form: primitive.bind(a, t, form=form),
    )
    ad.primitive_transposes[primitive] = transpose
    batching.primitive_batchers[primitive] = batch
    for platform, form in (None, _each_task(function)), ("cpu", _each_task(on_cpu)):
        mlir.register_lowering(primitive, mlir.lower_fun(form, multiple_results=False), platform)
    return primitive.bind


def _backwards(errors: Array, kernel: Array, form: products.Form) -> Array:
    return _convolve(errors, jnp.flip(kernel, (1, 2)).swapaxes(3, 4), form=form)


_convolve: Callable = _bilinear(
    "convolve",
    products.by_xla,
    products.convolution,
    _backwards,
    lambda errors, images, form: _correlate(images, errors, form=form),
)
_correlate: Callable = _bilinear(
    "correlate",
    _kernel_gradient,
    products.kernel_gradient,
    lambda kernel, errors, form: _backwards(errors, kernel, form),
    lambda kernel, images, form: _convolve(images, kernel, form=form),
)
