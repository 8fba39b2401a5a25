"""The arithmetic behind `hyperboloid`, on the space coordinates of points and vectors.

The Lorentz product subtracts two numbers of size `cosh² r` at a distance `r` from the origin, and
would leave no digits in float32 by `r = 9`. The forms here add positive terms instead.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from camml_jax.geometry import trig
from camml_jax.geometry.operation import Operation, Scalar, Vector, rowwise
from camml_jax.geometry.scalars import at_least, dot, eps


class Ambient(NamedTuple):
    """A point or a tangent vector, with its time coordinate apart."""

    time: Scalar
    space: Vector


def check_curvature(k: ArrayLike) -> None:
    """Refuses a curvature that is known not to be negative."""
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(k))
    if not traced and (np.asarray(k) >= 0).any():
        raise ValueError(
            f"a hyperboloid needs a negative `k`, not {np.max(k)}: the usual one has k = -1, "
            "and camml_jax.geometry serves either sign"
        )


def negative(k: Scalar) -> Scalar:
    """Turns a curvature that escaped `check_curvature` into NaN."""
    return jnp.where(k < 0, k, jnp.nan)


def on_space_coordinates(formula: Callable[..., Array | Ambient]) -> Operation:
    """Like `rowwise`, for a formula that sees vectors with zero for their time coordinate."""
    signature = inspect.signature(formula)
    vectors = [name for name, p in signature.parameters.items() if p.annotation == Vector]
    curvatures = [name for name in signature.parameters if name.startswith("k")]

    # A mask costs less than slicing the time coordinate off and joining it on again.
    @functools.wraps(formula)
    def masked(*args: Array) -> Array:
        is_time, named = args[-1] > 0, dict(zip(signature.parameters, args[:-1], strict=True))
        named |= {name: jnp.where(is_time, 0, named[name]) for name in vectors}
        named |= {name: negative(named[name]) for name in curvatures}
        result = formula(**named)
        return jnp.where(is_time, *result) if isinstance(result, Ambient) else result

    mask = inspect.Parameter("is_time", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=Vector)
    masked.__signature__ = signature.replace(parameters=[*signature.parameters.values(), mask])  # type: ignore[attr-defined]
    masked.__name__ = f"hyperboloid_{formula.__name__.strip('_')}"
    on_rows = rowwise(masked)

    @jax.jit
    @functools.wraps(formula)
    def compiled(*args: ArrayLike, **kwargs: ArrayLike) -> Array:
        named = signature.bind(*args, **kwargs).arguments
        shape = jnp.asarray(named[vectors[0]]).shape
        if not shape or shape[-1] < 2:
            raise ValueError(f"`{vectors[0]}` must be [..., 1 + dim], time first, not {shape}")
        return on_rows(**named, is_time=np.arange(shape[-1]) == 0)

    @functools.wraps(formula)
    def operation(*args: ArrayLike, **kwargs: ArrayLike) -> Array:
        for name, value in (*zip(signature.parameters, args, strict=False), *kwargs.items()):
            if name in curvatures:
                check_curvature(value)
        return compiled(*args, **kwargs)

    if signature.return_annotation is Ambient:
        operation.__signature__ = signature.replace(return_annotation=Vector)  # type: ignore[attr-defined]
    return operation


def height(x: Vector, k: Scalar) -> Scalar:
    """The time coordinate in units of the radius, which is `cosh r`."""
    return jnp.sqrt(1 - k * dot(x, x))


def point(x: Vector, k: Scalar) -> Ambient:
    """Completes a point."""
    return Ambient(jnp.sqrt(dot(x, x) - 1 / k), x)


def tangent(x: Vector, v: Vector, k: Scalar) -> Ambient:
    """Completes a tangent vector at `x`."""
    return Ambient(dot(x, v) * lax.rsqrt(dot(x, x) - 1 / k), v)


def stretched_point(x: Vector, factor: Scalar, log_factor: Scalar, k: Scalar) -> Ambient:
    """Completes `x · factor · exp(log_factor)`, stopping short of where its square overflows."""
    xx, limit = dot(x, x), math.sqrt(jnp.finfo(x.dtype).max) / 100
    wanted = factor * jnp.exp(jnp.minimum(log_factor, math.log(limit)))
    room = limit * lax.rsqrt(at_least(lax.stop_gradient(xx), 1 / limit))
    scale = jnp.where(wanted > room, room, wanted)
    return Ambient(jnp.sqrt(scale * xx * scale - 1 / k), scale * x)


def sinh_ratio(t: Scalar) -> Scalar:
    """`sinh θ / θ` given `t = -θ²`, which stops growing before it overflows."""
    most = math.log(jnp.finfo(t.dtype).max) - 20
    return trig.cos_sinc(t)[1] * jnp.exp(jnp.minimum(trig.overshoot(t), most))


def across(x: Vector, v: Vector, k: Scalar) -> Vector:
    """`v`, less its part along `x` if `x` is far out. That leaves `x ∧ v` as it was."""
    far = k * dot(x, x) < -1
    return jnp.where(far, v - _shadow(x, v) * x, v)


def _shadow(x: Vector, v: Vector) -> Scalar:
    return lax.stop_gradient(dot(x, v) / at_least(dot(x, x), eps(x) ** 4))


def wedges(x: Vector, p: Vector, q: Vector, scale: Scalar) -> Scalar:
    """`scale · ⟨x ∧ p, x ∧ q⟩`, which does not cancel for vectors from `across`."""
    return (scale * dot(x, x)) * dot(p, q) - (scale * dot(x, p)) * dot(x, q)


def metric(x: Vector, u: Vector, v: Vector, k: Scalar) -> Scalar:
    """The Lorentz product of tangent vectors: `(⟨u, v⟩ - k⟨x ∧ u, x ∧ v⟩) / cosh² r`."""
    scale = 1 / (1 - k * dot(x, x))
    p = across(x, u, k)
    q = p if v is u else across(x, v, k)
    return scale * dot(u, v) + wedges(x, p, q, -k * scale)


def sideways(x: Vector, y: Vector, k: Scalar) -> Vector:
    """`y`, less its part along `x` if `x` is far out, and otherwise `y - x`."""
    shadow = jnp.where(k * dot(x, x) < -1, _shadow(x, y), 1)
    return jnp.where(shadow > 0.5, (y - x) - (shadow - 1) * x, y - shadow * x)


def half_chord(x: Vector, y: Vector, k: Scalar) -> Scalar:
    """Half the squared Lorentz length of `y - x`, which is `(cosh θ - 1) / -k`."""
    d, p, kxy, heights = y - x, sideways(x, y, k), k * dot(x, y), height(x, k) * height(y, k)
    # cosh θ - 1 = heights - (1 - kxy), and the difference of their squares is a sum of squares.
    scale = 1 / (heights + jnp.abs(1 - kxy))
    same_side = scale * dot(d, d) + wedges(x, p, p, -k * scale)
    return jnp.where(kxy < 1, same_side, (heights + kxy - 1) / -k)
