"""The counterparts of linear maps and linear classifiers."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from camml_jax.geometry.maps import expmap0, logmap0
from camml_jax.geometry.metric import lambda_x
from camml_jax.geometry.operation import Scalar, Vector, prepare, rowwise, widen
from camml_jax.geometry.scalars import arsin_ratio, artan_ratio, dot, gap, root

_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def mobius_fn_apply(fn: Callable[[Array], Array], x: ArrayLike, k: ArrayLike) -> Array:
    """Applies `fn` in the tangent space at the origin."""
    args, dtype = prepare({"x": x}, {"k": k})
    return expmap0(fn(logmap0(widen(args["x"]), k)), k).astype(dtype)


@rowwise
def _log_stretch(x: Vector, k: Scalar) -> Scalar:
    return artan_ratio(dot(x, x), k)


@rowwise
def _stretched_exp(stretch: Scalar, v: Vector, k: Scalar) -> Vector:
    return expmap0(stretch * v, k)


@jax.jit
def mobius_matvec(m: ArrayLike, x: ArrayLike, k: ArrayLike) -> Array:
    """Returns `expmap0(m @ logmap0(x))` for matrices `m[..., out, dim]`."""
    m = jnp.asarray(m)
    if m.ndim < 2:
        raise ValueError(f"`m` must have shape [..., out, dim], not {m.shape}")
    args, dtype = prepare({"x": x, "m": m[..., 0, :]}, {"k": k})
    x = widen(args["x"])
    product = _einsum("...oi,...i->...o", m.astype(x.dtype), x)
    return _stretched_exp(_log_stretch(x, k), product, k).astype(dtype)


def _plane_distance(
    offset: Array, offset_squared: Array, pa: Array, aa: Array, gaps: tuple[Array, Array], k: Array
) -> Array:
    """Signed distance, from `⟨x - p, a⟩`, `|x - p|²`, `⟨p, a⟩`, `|a|²` and the gaps of p and x."""
    length = jnp.where(aa > 0, root(aa), 1)
    sin = 2 * (gaps[0] * offset + k * offset_squared * pa) / (gaps[0] * gaps[1] * length)
    return sin * arsin_ratio(1 - k * sin * sin)


@rowwise
def _signed_dist2plane(x: Vector, p: Vector, a: Vector, k: Scalar) -> Scalar:
    d, gaps = x - p, (gap(dot(p, p), k), gap(dot(x, x), k))
    return _plane_distance(dot(d, a), dot(d, d), dot(p, a), dot(a, a), gaps, k)


@functools.partial(jax.jit, static_argnames="signed")
def dist2plane(
    x: ArrayLike, p: ArrayLike, a: ArrayLike, k: ArrayLike, *, signed: bool = False
) -> Scalar:
    """Returns the distance from `x` to the hyperplane through `p` with normal `a`.

    If `signed`, it is negative on the side that `a` points away from.
    """
    distance = _signed_dist2plane(x, p, a, k)
    return distance if signed else jnp.abs(distance)


@jax.jit
def hyperplane_logits(x: ArrayLike, p: ArrayLike, a: ArrayLike, k: ArrayLike) -> Array:
    """Returns logits `[..., classes]` for hyperplanes `p, a` of shape `[..., classes, dim]`.

    Each is the signed distance times the normal's length: `4⟨x - p, a⟩` at zero curvature.
    """
    if jnp.ndim(p) < 2:
        raise ValueError(f"`p` must have shape [..., classes, dim], not {jnp.shape(p)}")
    rows = {"x": jnp.atleast_1d(jnp.asarray(x))[..., None, :], "p": p, "a": a}
    args, dtype = prepare(rows, {"k": jnp.asarray(k)[..., None]})
    x, k = widen(args["x"])[..., 0, :], args["k"]
    p, a = jnp.broadcast_arrays(widen(args["p"]), widen(args["a"]))
    xx, pp, pa, aa = dot(x, x)[..., None], dot(p, p), dot(p, a), dot(a, a)
    xp, xa = (_einsum("...i,...ci->...c", x, other) for other in (p, a))
    distance = _plane_distance(xa - pa, xx - 2 * xp + pp, pa, aa, (gap(pp, k), gap(xx, k)), k)
    return (lambda_x(p, k) * root(aa) * distance).astype(dtype)
