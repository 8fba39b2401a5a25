"""Reads an optimiser's `curvature` argument: which leaves are points, and in what space."""

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from camml_jax import geometry
from camml_jax.geometry import hyperboloid


class OnProduct(NamedTuple):
    """The curvature of a leaf whose points lie on a product of unequal factors.

    Attributes:
        product: The factors. The leaf is `[..., product.dim]`.
        k: Their curvatures, `[..., factors]`.
    """

    product: geometry.Product
    k: ArrayLike


class OnHyperboloid(NamedTuple):
    """The curvature of a leaf whose points are in `geometry.hyperboloid`'s coordinates.

    Attributes:
        k: Negative curvatures, which broadcast against the leading axes of the leaf
            `[..., 1 + dim]`.
    """

    k: ArrayLike


Curvature = ArrayLike | OnProduct | OnHyperboloid


def widen(array: ArrayLike) -> Array:
    """Half precision overflows in a squared gradient, and cannot hold a slow average."""
    array = jnp.asarray(array)
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


@dataclasses.dataclass(frozen=True)
class Space:
    """What an optimiser needs of a space. Results broadcast against `x`."""

    k: Array
    product: geometry.Product | None = None
    model: ModuleType = geometry  # the models name their operations alike

    def at(self, k: Array) -> "Space":
        return dataclasses.replace(self, k=k)

    def is_shared_by_rows(self, ndim: int) -> bool:
        """Whether `k` stops short of the first axis of points with `ndim` axes."""
        return self.k.ndim < (ndim if self.product else ndim - 1)

    def _apply(self, operation: Callable, *args: Array) -> Array:
        if self.product is None:
            return operation(*args, self.k)
        return self.product.apply(operation, *args, self.k)

    def project(self, x: Array) -> Array:
        return self._apply(self.model.project, x)

    def gradient(self, x: Array, grad: Array) -> Array:
        return self._apply(self.model.egrad2rgrad, x, grad)

    def squared_norm(self, x: Array, u: Array) -> Array:
        """Has a last axis of 1, except on a product, where it repeats along each factor."""
        if self.product is None:
            return self.model.inner(x, u, u, self.k)[..., None]

        def squared_norm(x: Array, u: Array, k: Array) -> Array:
            return jnp.broadcast_to(self.model.inner(x, u, u, k)[..., None], x.shape)

        return self._apply(squared_norm, x, u)

    def expmap(self, x: Array, u: Array) -> Array:
        return self._apply(self.model.expmap, x, u)

    def transport(self, x: Array, y: Array, u: Array) -> Array:
        return self._apply(self.model.parallel_transport, x, y, u)

    def stays(self, x: Array, moving: Array) -> Array:
        """Marks the points that are on the manifold and have no `moving` coordinate."""

        def stays(x: Array, moving: Array, k: Array) -> Array:
            still = self.model.is_on_manifold(x, k) & ~moving.any(-1)
            return jnp.broadcast_to(still[..., None], x.shape)

        return self._apply(stays, x, moving)

    def follow(self, x: Array, k: Array) -> Array:
        """Moves points to the curvature `k`, at the same distance from the origin."""
        return self.at(k)._apply(self.model.change_curvature, x, self.k)

    def carry(self, x: Array, u: Array, k: Array) -> Array:
        """Takes tangent vectors along with `follow`."""
        at_origin = self._apply(self.model.parallel_transport0back, x, u)
        return self.at(k)._apply(self.model.parallel_transport0, self.follow(x, k), at_origin)


def space_of(curvature: Curvature) -> Space:
    if isinstance(curvature, OnProduct):
        return Space(widen(curvature.k), curvature.product)
    if isinstance(curvature, OnHyperboloid):
        return Space(widen(curvature.k), model=hyperboloid)
    return Space(widen(curvature))


def _is_hidden(node: Any) -> bool:
    return node is None or isinstance(node, optax.MaskedNode)


def _holds_masks(tree: Any) -> bool:
    return any(isinstance(node, optax.MaskedNode) for node in jax.tree.leaves(tree, _is_hidden))


_HIDDEN_CURVATURE = (
    "`curvature` reads a parameter that a mask or partition hides from this optimiser: give it "
    "that parameter too, and hold it still by putting optax.freeze(mask) earlier in the chain"
)


def _evaluate(curvature: Any, params: Any) -> Any:
    if not callable(curvature):
        return curvature
    # A None in the result would mean "Euclidean", so a filtered leaf must not look like one.
    params = jax.tree.map(
        lambda p: optax.MaskedNode() if p is None else p, params, is_leaf=_is_hidden
    )
    try:
        return curvature(params)
    except (TypeError, AttributeError, LookupError, ValueError) as error:
        if _holds_masks(params):
            raise ValueError(_HIDDEN_CURVATURE) from error
        raise


def _names(path: tuple) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def spaces_of(curvature: Any, params: Any) -> dict[int, Space]:
    """Returns the space of each leaf of points, by its index in `jax.tree.leaves(params)`."""
    paths = [_names(path) for path, _ in jax.tree.leaves_with_path(params)]
    hidden = [
        _names(path)
        for path, node in jax.tree.leaves_with_path(params, _is_hidden)
        if _is_hidden(node)
    ]
    spaces: dict[int, Space] = {}
    for path, k in jax.tree.leaves_with_path(
        _evaluate(curvature, params),
        lambda node: isinstance(node, OnProduct | OnHyperboloid | optax.MaskedNode),
    ):
        prefix = _names(path)
        below = [i for i, names in enumerate(paths) if names[: len(prefix)] == prefix]
        if below and _holds_masks(k):
            raise ValueError(_HIDDEN_CURVATURE)
        if not below and not any(names[: len(prefix)] == prefix[: len(names)] for names in hidden):
            raise ValueError(
                f"`curvature` names {'/'.join(prefix)!r}, which is not among the parameters"
            )
        spaces |= {i: space_of(k) for i in below}
    return spaces
