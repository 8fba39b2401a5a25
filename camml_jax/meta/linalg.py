"""Decompositions and solves that are safe to batch over tasks on a CPU.

There, jaxlib spreads a batched LAPACK call over XLA's own threads and waits for them. As many such
calls at once as there are cores wait for each other for ever, so these take one matrix at a time.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax


def unbatched(function: Callable) -> Callable:
    """Makes `vmap` loop over a function on a CPU. No derivative may pass through it."""
    is_cpu = jax.default_backend() == "cpu"
    return jax.custom_batching.sequential_vmap(function) if is_cpu else function


def solve_symmetric(matrix: Array, vector: Array) -> Array:
    """Returns `matrix⁻¹ vector`, with derivatives of any order."""
    return lax.custom_linear_solve(
        lambda x: jnp.matmul(matrix, x, precision="highest"),
        vector,
        lambda _, b: unbatched(jnp.linalg.solve)(lax.stop_gradient(matrix), b),
        symmetric=True,
    )
