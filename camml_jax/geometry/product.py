"""Products of constant-curvature spaces of unequal dimensions."""

import dataclasses
import functools
import inspect
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from camml_jax.geometry import chart, maps, means, metric, mobius, neighbours
from camml_jax.geometry.neighbours import Neighbours
from camml_jax.geometry.operation import Operation, Scalar, widen
from camml_jax.geometry.scalars import root
from camml_kernels import Implementation

_SIGNS = {"H": -1.0, "E": 0.0, "S": 1.0}
_SCALARS = {"r", "t", "weights"}  # arguments that are the same for all factors
_UNSPLITTABLE = {"hyperplane_logits", "inv_sproj", "mobius_matvec", "nearest_neighbours", "sproj"}
_MOST_DIMENSIONS = 2**20


@dataclasses.dataclass(frozen=True)
class Product:
    """A product of spaces of constant curvature, such as `Product.parse("H8 x S4 x E2")`.

    Points are `[..., dim]`, the factors' coordinates side by side, and `k` is `[..., factors]`.
    Factors of equal dimension are computed together, wherever they stand.

    Attributes:
        dims: Each factor's dimension.
        curvatures: Each factor's suggested curvature. Every method takes `k`, so it can be learned.
    """

    dims: tuple[int, ...]
    curvatures: tuple[float, ...]

    @classmethod
    def parse(cls, signature: str) -> "Product":
        """Reads a signature.

        Args:
            signature: Factors joined by `x`, each a letter and a dimension, as in `"H8 x S4 x E2"`.
                H is hyperbolic, S spherical and E flat. `H2^8` stands for eight hyperbolic planes.

        Returns:
            The product, with the suggested curvatures -1 for H, 0 for E and 1 for S.

        Raises:
            ValueError: If a term cannot be read, or there are over 2²⁰ dimensions in all.
        """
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
        """The number of coordinates in a point."""
        return sum(self.dims)

    @property
    def k(self) -> Array:
        """The suggested curvatures, as an array `[factors]`."""
        return jnp.array(self.curvatures)

    def apply(self, operation: Operation, *args: Any, **kwargs: Any) -> Array:
        """Applies a function of `camml_jax.geometry` to each factor.

        Args:
            operation: The function, such as `geometry.frechet_mean`.
            *args: Its arguments, with points and vectors `[..., dim]` and `k[..., factors]`.
            **kwargs: Further arguments by name, and its options.

        Returns:
            Points or vectors `[..., dim]`, or a number for each factor, `[..., factors]`.

        Raises:
            ValueError: For an operation that mixes a factor's coordinates with other axes or
                changes their number, such as `mobius_matvec`.
        """
        if (name := getattr(operation, "__name__", None)) in _UNSPLITTABLE:
            raise ValueError(f"`{name}` cannot be split by factor: call it on each factor yourself")
        signature = inspect.signature(operation)
        bound, per_factor = signature.bind(*args, **kwargs), signature.return_annotation == Scalar
        named = dict(zip(signature.parameters, bound.args, strict=False))
        dims, starts = np.array(self.dims), np.cumsum((0, *self.dims))
        pieces, order = [], []
        for dim in dict.fromkeys(self.dims):
            factors = np.flatnonzero(dims == dim)
            columns = starts[factors, None] + np.arange(dim)
            parts = [self._part(name, value, factors, columns) for name, value in named.items()]
            result = operation(*parts, **bound.kwargs)
            if per_factor:
                pieces.append(result)
                order.append(factors)
            else:
                pieces.append(result.reshape(*result.shape[:-2], columns.size))
                order.append(columns.ravel())
        return _take(jnp.concatenate(pieces, axis=-1), np.argsort(np.concatenate(order)))

    def _part(self, name: str, value: Any, factors: np.ndarray, columns: np.ndarray) -> Any:
        if name == "key":  # with one key, factors of unequal dimension would share their noise
            return jax.random.fold_in(value, factors[0]) if factors[0] else value
        if value is None or np.ndim(value) == 0:
            return value
        array, curvature = jnp.asarray(value), name.startswith("k")
        if name in _SCALARS:
            return array[..., None]
        size = len(self.dims) if curvature else self.dim
        if array.shape[-1:] != (size,):
            raise ValueError(f"`{name}` must have shape [..., {size}], not {array.shape}")
        return _take(array, factors if curvature else columns)

    def _total(
        self, operation: Operation, *vectors: ArrayLike, k: ArrayLike, squared: bool = True
    ) -> Array:
        """Sums over factors, and takes the root unless `squared`, before any rounding."""
        arrays = [jnp.asarray(vector) for vector in vectors]
        dtype = jnp.result_type(*arrays, float)
        total = self.apply(operation, *(widen(a.astype(dtype)) for a in arrays), k).sum(-1)
        return (total if squared else root(total)).astype(dtype)

    def dist(self, x: ArrayLike, y: ArrayLike, k: ArrayLike) -> Array:
        """Returns the geodesic distance.

        Args:
            x: Points `[..., dim]`.
            y: Points `[..., dim]`.
            k: Each factor's curvature, `[..., factors]`.

        Returns:
            `√Σ dist²`, summed over the factors, as `[...]`.
        """
        return self._total(metric.dist2, x, y, k=k, squared=False)

    def dist2(self, x: ArrayLike, y: ArrayLike, k: ArrayLike) -> Array:
        """Returns the squared distance, which is smooth where the points coincide.

        Args:
            x: Points `[..., dim]`.
            y: Points `[..., dim]`.
            k: Each factor's curvature, `[..., factors]`.

        Returns:
            `Σ dist²`, summed over the factors, as `[...]`.
        """
        return self._total(metric.dist2, x, y, k=k)

    def dist0(self, x: ArrayLike, k: ArrayLike) -> Array:
        """Returns the distance from the origin.

        Args:
            x: Points `[..., dim]`.
            k: Each factor's curvature, `[..., factors]`.

        Returns:
            `√Σ dist0²`, summed over the factors, as `[...]`.
        """
        return self._total(metric.dist2_0, x, k=k, squared=False)

    def pairwise_dist(self, x: ArrayLike, y: ArrayLike, k: ArrayLike) -> Array:
        """Returns the distance between every point of one set and every point of another.

        Args:
            x: Points `[n, ..., dim]`.
            y: Points `[m, ..., dim]`.
            k: Each factor's curvature, `[..., factors]`.

        Returns:
            Distances `[n, m, ...]`.
        """
        return self._total(metric.pairwise_dist2, x, y, k=k, squared=False)

    def pairwise_dist2(self, x: ArrayLike, y: ArrayLike, k: ArrayLike) -> Array:
        """Returns the squares of `pairwise_dist`, which are smooth where points coincide.

        Args:
            x: Points `[n, ..., dim]`.
            y: Points `[m, ..., dim]`.
            k: Each factor's curvature, `[..., factors]`.

        Returns:
            Squared distances `[n, m, ...]`.
        """
        return self._total(metric.pairwise_dist2, x, y, k=k)

    def inner(self, x: ArrayLike, u: ArrayLike, v: ArrayLike, k: ArrayLike) -> Array:
        """Returns the inner product of two tangent vectors.

        Args:
            x: Points `[..., dim]`.
            u: Tangent vectors at `x`, `[..., dim]`.
            v: Tangent vectors at `x`, `[..., dim]`.
            k: Each factor's curvature, `[..., factors]`.

        Returns:
            `Σ λx² ⟨u, v⟩`, summed over the factors, as `[...]`.
        """
        return self._total(metric.inner, x, u, v, k=k)

    def norm(self, x: ArrayLike, u: ArrayLike, k: ArrayLike) -> Array:
        """Returns the length of a tangent vector.

        Args:
            x: Points `[..., dim]`.
            u: Tangent vectors at `x`, `[..., dim]`.
            k: Each factor's curvature, `[..., factors]`.

        Returns:
            `√inner(x, u, u)`, as `[...]`.
        """
        return self._total(metric.inner, x, u, u, k=k, squared=False)

    def nearest_neighbours(
        self, queries: ArrayLike, rows: ArrayLike, k: ArrayLike, *, count: int = 1
    ) -> Neighbours:
        """Finds the rows that are nearest to each query, as `geometry.nearest_neighbours` does.

        Args:
            queries: Points `[n, dim]`.
            rows: The points to search, `[m, dim]`.
            k: Each factor's curvature, `[factors]`.
            count: How many neighbours to return.

        Returns:
            Distances and indices, each `[n, count]`, nearest first.

        Raises:
            ValueError: If `count` is not between 1 and `m`.
        """
        return _nearest_neighbours(self, queries, rows, k, count)

    def expmap(
        self, x: ArrayLike, v: ArrayLike, k: ArrayLike, *, implementation: Implementation = "auto"
    ) -> Array:
        """Follows the geodesic from `x` with velocity `v` for unit time.

        Args:
            x: Points `[..., dim]`.
            v: Tangent vectors at `x`, `[..., dim]`.
            k: Each factor's curvature, `[..., factors]`.
            implementation: `"auto"` picks the faster of `"xla"` and the `"pallas"` kernel.

        Returns:
            Points `[..., dim]`, from `geometry.expmap` on each factor.
        """
        return self.apply(maps.expmap, x, v, k, implementation=implementation)

    def expmap0(
        self, v: ArrayLike, k: ArrayLike, *, implementation: Implementation = "auto"
    ) -> Array:
        """Follows the geodesic from the origin with velocity `v` for unit time.

        Args:
            v: Tangent vectors at the origin, `[..., dim]`.
            k: Each factor's curvature, `[..., factors]`.
            implementation: `"auto"` picks the faster of `"xla"` and the `"pallas"` kernel.

        Returns:
            Points `[..., dim]`, from `geometry.expmap0` on each factor.
        """
        return self.apply(maps.expmap0, v, k, implementation=implementation)

    def logmap(
        self, x: ArrayLike, y: ArrayLike, k: ArrayLike, *, implementation: Implementation = "auto"
    ) -> Array:
        """Returns the velocity at `x` that reaches `y` in unit time, by the shortest way.

        Args:
            x: Points `[..., dim]`.
            y: Points `[..., dim]`.
            k: Each factor's curvature, `[..., factors]`.
            implementation: `"auto"` picks the faster of `"xla"` and the `"pallas"` kernel.

        Returns:
            Tangent vectors at `x`, `[..., dim]`, from `geometry.logmap` on each factor.
        """
        return self.apply(maps.logmap, x, y, k, implementation=implementation)

    def logmap0(
        self, y: ArrayLike, k: ArrayLike, *, implementation: Implementation = "auto"
    ) -> Array:
        """Returns the velocity at the origin that reaches `y` in unit time.

        Args:
            y: Points `[..., dim]`.
            k: Each factor's curvature, `[..., factors]`.
            implementation: `"auto"` picks the faster of `"xla"` and the `"pallas"` kernel.

        Returns:
            Tangent vectors at the origin, `[..., dim]`, from `geometry.logmap0` on each factor.
        """
        return self.apply(maps.logmap0, y, k, implementation=implementation)

    def rebase(
        self,
        x: ArrayLike,
        y: ArrayLike,
        v: ArrayLike,
        k: ArrayLike,
        *,
        implementation: Implementation = "auto",
    ) -> Array:
        """Returns `logmap(y, expmap(x, v, k), k)` in one pass.

        Args:
            x: Points `[..., dim]`.
            y: Points `[..., dim]`.
            v: Tangent vectors at `x`, `[..., dim]`.
            k: Each factor's curvature, `[..., factors]`.
            implementation: `"auto"` picks the faster of `"xla"` and the `"pallas"` kernel.

        Returns:
            Tangent vectors at `y`, `[..., dim]`, from `geometry.rebase` on each factor.
        """
        return self.apply(maps.rebase, x, y, v, k, implementation=implementation)

    def geodesic(self, t: ArrayLike, x: ArrayLike, y: ArrayLike, k: ArrayLike) -> Array:
        """Returns the point a fraction `t` of the way from `x` to `y`.

        Args:
            t: Fractions `[...]`, which may lie outside 0 to 1.
            x: Points `[..., dim]`.
            y: Points `[..., dim]`.
            k: Each factor's curvature, `[..., factors]`.

        Returns:
            Points `[..., dim]`, from `geometry.geodesic` on each factor.
        """
        return self.apply(maps.geodesic, t, x, y, k)

    def parallel_transport(self, x: ArrayLike, y: ArrayLike, v: ArrayLike, k: ArrayLike) -> Array:
        """Carries a tangent vector from `x` to `y` along the shortest geodesic.

        Args:
            x: Points `[..., dim]`.
            y: Points `[..., dim]`.
            v: Tangent vectors at `x`, `[..., dim]`.
            k: Each factor's curvature, `[..., factors]`.

        Returns:
            Tangent vectors at `y`, `[..., dim]`, from `geometry.parallel_transport` on each factor.
        """
        return self.apply(maps.parallel_transport, x, y, v, k)

    def mobius_add(self, x: ArrayLike, y: ArrayLike, k: ArrayLike) -> Array:
        """Returns the Möbius sum `x ⊕ y`.

        Args:
            x: Points `[..., dim]`.
            y: Points `[..., dim]`.
            k: Each factor's curvature, `[..., factors]`.

        Returns:
            Points `[..., dim]`, from `geometry.mobius_add` on each factor.
        """
        return self.apply(mobius.mobius_add, x, y, k)

    def weighted_midpoint(self, xs: ArrayLike, weights: ArrayLike | None, k: ArrayLike) -> Array:
        """Returns an average of a set of points, in closed form.

        Args:
            xs: Points `[n, ..., dim]`.
            weights: `None` for equal weights, or `[n]` or `[n, ...]`, and not negative. If all are
                zero, the result is the origin.
            k: Each factor's curvature, `[..., factors]`.

        Returns:
            Points `[..., dim]`, from `geometry.weighted_midpoint` on each factor.
        """
        return self.apply(means.weighted_midpoint, xs, weights, k)

    def project(self, x: ArrayLike, k: ArrayLike, *, margin: ArrayLike | None = None) -> Array:
        """Pulls points that are too near a ball's edge, or beyond it, towards the origin.

        Args:
            x: Vectors `[..., dim]`.
            k: Each factor's curvature, `[..., factors]`.
            margin: The least value of `1 + k|x|²` to allow. By default it is the least that the
                dtype resolves.

        Returns:
            Points `[..., dim]`, from `geometry.project` on each factor.
        """
        return self.apply(chart.project, x, k, margin=margin)

    def is_on_manifold(self, x: ArrayLike, k: ArrayLike) -> Array:
        """Tests whether points lie on the product.

        Args:
            x: Vectors `[..., dim]`.
            k: Each factor's curvature, `[..., factors]`.

        Returns:
            Booleans `[...]`: whether `x` is finite, and strictly inside every hyperbolic factor's
            ball.
        """
        return self.apply(chart.is_on_manifold, x, k).all(-1)


@functools.partial(jax.jit, static_argnames=("space", "count"))
def _nearest_neighbours(
    space: Product, queries: ArrayLike, rows: ArrayLike, k: ArrayLike, count: int
) -> Neighbours:
    queries, rows, k = jnp.asarray(queries), jnp.asarray(rows), jnp.asarray(k)
    if queries.shape[1:] != (space.dim,) or rows.shape[1:] != (space.dim,) or k.ndim > 1:
        raise ValueError(
            f"`queries`, `rows` and `k` must be [n, {space.dim}], [m, {space.dim}] and "
            f"[{len(space.dims)}], not {queries.shape}, {rows.shape} and {k.shape}"
        )
    return neighbours.search(lambda x, y: space.dist2(x, y, k), queries, rows, count)


def _take(array: Array, indices: np.ndarray) -> Array:
    """Indexes the last axis, by a slice where that will do."""
    first = indices.flat[0]
    if np.array_equal(indices.ravel(), first + np.arange(indices.size)):
        return array[..., first : first + indices.size].reshape(*array.shape[:-1], *indices.shape)
    return array[..., indices]
