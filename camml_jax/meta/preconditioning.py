"""Geometry-adaptive preconditioning (GAP): learned scales for a gradient's singular values.

Kernels are `[..., out]`, as in Flax, and unfold to the matrix `G` of shape `[out, rest]`. The code
works on its transpose, which needs no copy.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from camml_jax.meta.linalg import unbatched
from camml_jax.meta.rules import Rule, only, stateless
from camml_jax.meta.trees import PyTree, Where

GAP_SCALES = "gap_scales"
"""Appears in the paths of GAP's learned scales, so that they can have their own outer rate."""

_UNIT = math.log(math.expm1(2)) / 2
_NEGLIGIBLE = 1e-24  # a squared gradient whose inverse still fits in float32
_SEPARATION = 1e-3  # of the largest singular value


def gap(where: Where = "kernel$", *, through_basis: bool = True) -> Rule:
    """Maps `G` to `G + U(M - I)UᵀG`, for its left singular vectors `U` and learned `M > 0`.

    Args:
        where: The paths of the kernels `[..., out]`, whose gradients unfold to `G[out, rest]`.
        through_basis: Let the meta-gradient flow through `U`. GAP's released code does not.

    Returns:
        A rule that learns `min(out, rest)` scales a kernel, starting at 1. Follow it by `sgd`.
    """

    def precondition(matrix: Array, scales: Array) -> Array:
        tall = len(matrix) < matrix.shape[1]
        long = matrix.T if tall else matrix
        gram = jnp.matmul(long.T, long, precision=lax.Precision.HIGHEST)
        # Dividing by a constant sets the scale of the thresholds, and leaves the vectors alone.
        gram /= lax.stop_gradient(jnp.diag(gram).max() + _NEGLIGIBLE)
        _, basis = _eigenvectors(gram if through_basis else lax.stop_gradient(gram))
        if tall and through_basis:  # the same function, as G V = U Σ
            return matrix + ((basis * (scales - 1)) @ basis.T) @ matrix
        if tall:
            basis = unbatched(lambda x: jnp.linalg.qr(x)[0])(lax.stop_gradient(long @ basis))
        return matrix + matrix @ ((basis * (scales - 1)) @ basis.T)

    return _scaling_rule(where, precondition)


def approximate_gap(where: Where = "kernel$") -> Rule:
    """Approximate GAP: `MG` for a learned diagonal `M > 0`, or `GM` if `G` is tall.

    Args:
        where: The paths of the kernels `[..., out]`, whose gradients unfold to `G[out, rest]`.

    Returns:
        A rule that needs no decomposition, and whose scales start at 1. Follow it by `sgd`.
    """

    def precondition(matrix: Array, scales: Array) -> Array:
        return matrix * (scales[:, None] if len(matrix) < matrix.shape[1] else scales)

    return _scaling_rule(where, precondition)


def _scaling_rule(where: Where, precondition: Callable[[Array, Array], Array]) -> Rule:
    def init(key: Array, kernels: dict[str, Array]) -> PyTree:
        if vectors := [path for path, kernel in kernels.items() if kernel.ndim < 2]:
            raise ValueError(f"GAP preconditions matrices and kernels, not {vectors}")
        ranks = {path: min(k.shape[-1], k.size // k.shape[-1]) for path, k in kernels.items()}
        return {GAP_SCALES: {path: jnp.zeros(rank) for path, rank in ranks.items()}}

    def apply(grad: Array, raw: Array) -> Array:
        scales = jax.nn.softplus(2 * (raw + _UNIT)) / 2
        return precondition(grad.reshape(-1, grad.shape[-1]), scales).reshape(grad.shape)

    return only(
        where, stateless(lambda own, grads: jax.tree.map(apply, grads, own[GAP_SCALES]), init)
    )


@jax.custom_jvp
def _eigenvectors(gram: Array) -> tuple[Array, Array]:
    """Eigenvalues and eigenvectors, largest first, with a derivative that is always finite."""
    values, vectors = unbatched(lambda x: tuple(jnp.linalg.eigh(x)))(gram)
    return values[::-1], vectors[:, ::-1]


@_eigenvectors.defjvp
def _eigenvectors_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple:
    values, vectors = _eigenvectors(primals[0])
    singular = jnp.sqrt(jnp.maximum(lax.stop_gradient(values), 0))
    resolution = _SEPARATION * jnp.maximum(singular[0], 1)
    closest = resolution * jnp.maximum(singular + singular[:, None], resolution)
    # Exactly 1 / gaps for separated singular values, and fading to 0 as they meet.
    gaps = values - values[:, None]
    coupling = gaps / jnp.maximum(gaps * gaps, closest * closest)
    rotated = vectors.T @ tangents[0] @ vectors
    return (values, vectors), (jnp.diag(rotated), vectors @ (coupling * rotated))
