"""Products of constant-curvature spaces of unequal dimensions."""

import dataclasses
import functools
import inspect
import re
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from camml_jax.geometry import chart, maps, metric, mobius
from camml_jax.geometry.operation import Operation, Scalar, widen
from camml_jax.geometry.scalars import root

_SIGNS = {"H": -1.0, "E": 0.0, "S": 1.0}
_SCALARS = {"r", "t", "weights"}  # arguments that are the same for all factors
_MOST_DIMENSIONS = 2**20


@dataclasses.dataclass(frozen=True)
class Product:
    """A product such as `Product.parse("H8 x S4 x E2")`.

    Points are `[..., dim]`, the factors' coordinates side by side, and `k` is `[..., factors]`.
    Factors of equal dimension are computed together, wherever they stand.
    """

    dims: tuple[int, ...]
    curvatures: tuple[float, ...]  # -1, 0 or 1: a starting point, as every method takes `k`

    @classmethod
    def parse(cls, signature: str) -> "Product":
        """Reads factors joined by `x`. `H2^8` stands for eight hyperbolic planes."""
        dims: list[int] = []
        signs: list[float] = []
        for term in re.split(r"[X×*]", signature.upper()):
            match = re.fullmatch(r"\s*([HSE])([1-9]\d*)(?:\^([1-9]\d*))?\s*", term)
            if not match:
                raise ValueError(
                    f"cannot read {term.strip()!r} in the signature {signature!r}: "
                    "expected H, S or E and a dimension, as in 'H8 x S4 x E2' or 'H2^8'"
                )
            dim, count = int(match[2]), int(match[3] or 1)
            if sum(dims) + dim * count > _MOST_DIMENSIONS:
                raise ValueError(
                    f"the signature {signature!r} exceeds {_MOST_DIMENSIONS} dimensions"
                )
            dims += [dim] * count
            signs += [_SIGNS[match[1]]] * count
        return cls(tuple(dims), tuple(signs))

    @property
    def dim(self) -> int:
        return sum(self.dims)

    @property
    def k(self) -> Array:
        return jnp.array(self.curvatures)

    def apply(self, operation: Operation, *args: ArrayLike, **options: Any) -> Array:
        """Applies an operation of this library to each factor.

        Points and vectors come back as `[..., dim]`, and a `Scalar` result as `[..., factors]`.
        """
        signature = inspect.signature(operation)
        named, per_factor = signature.bind(*args).arguments, signature.return_annotation == Scalar
        dims, starts = np.array(self.dims), np.cumsum((0, *self.dims))
        pieces, order = [], []
        for dim in dict.fromkeys(self.dims):
            factors = np.flatnonzero(dims == dim)
            columns = starts[factors, None] + np.arange(dim)
            parts = [self._part(name, value, factors, columns) for name, value in named.items()]
            result = operation(*parts, **options)
            if per_factor:
                pieces.append(result)
                order.append(factors)
            else:
                pieces.append(result.reshape(*result.shape[:-2], columns.size))
                order.append(columns.ravel())
        return _take(jnp.concatenate(pieces, axis=-1), np.argsort(np.concatenate(order)))

    def _part(self, name: str, value: Any, factors: np.ndarray, columns: np.ndarray) -> Any:
        if value is None or name == "key" or np.ndim(value) == 0:
            return value
        array, curvature = jnp.asarray(value), name.startswith("k")
        if name in _SCALARS:
            return array[..., None]
        size = len(self.dims) if curvature else self.dim
        if array.shape[-1:] != (size,):
            raise ValueError(f"`{name}` must have shape [..., {size}], not {array.shape}")
        return _take(array, factors if curvature else columns)

    def _total(self, operation: Operation, *args: ArrayLike) -> Array:
        return self.apply(operation, *args).sum(-1)

    def _length(self, operation: Operation, *args: ArrayLike) -> Array:
        squares = self.apply(operation, *args)
        return root(widen(squares).sum(-1)).astype(squares.dtype)

    def norm(self, x: ArrayLike, u: ArrayLike, k: ArrayLike) -> Array:
        return self._length(metric.inner, x, u, u, k)

    def is_on_manifold(self, x: ArrayLike, k: ArrayLike) -> Array:
        return self.apply(chart.is_on_manifold, x, k).all(-1)

    dist = functools.partialmethod(_length, metric.dist2)
    dist0 = functools.partialmethod(_length, metric.dist2_0)
    pairwise_dist = functools.partialmethod(_length, metric.pairwise_dist2)
    dist2 = functools.partialmethod(_total, metric.dist2)
    inner = functools.partialmethod(_total, metric.inner)
    expmap = functools.partialmethod(apply, maps.expmap)
    expmap0 = functools.partialmethod(apply, maps.expmap0)
    logmap = functools.partialmethod(apply, maps.logmap)
    logmap0 = functools.partialmethod(apply, maps.logmap0)
    rebase = functools.partialmethod(apply, maps.rebase)
    geodesic = functools.partialmethod(apply, maps.geodesic)
    parallel_transport = functools.partialmethod(apply, maps.parallel_transport)
    mobius_add = functools.partialmethod(apply, mobius.mobius_add)
    project = functools.partialmethod(apply, chart.project)


def _take(array: Array, indices: np.ndarray) -> Array:
    """Indexes the last axis, by a slice where that will do."""
    first = indices.flat[0]
    if np.array_equal(indices.ravel(), first + np.arange(indices.size)):
        return array[..., first : first + indices.size].reshape(*array.shape[:-1], *indices.shape)
    return array[..., indices]
