"""Riemannian optimisers: optax transformations for trees, and sparse steps for tables."""

from camml_jax.optim.riemannian import riemannian_adam, riemannian_sgd
from camml_jax.optim.spaces import OnHyperboloid, OnProduct
from camml_jax.optim.sparse import SparseOptimizer, sparse_riemannian_adam, sparse_riemannian_sgd

__all__ = [
    "OnHyperboloid",
    "OnProduct",
    "SparseOptimizer",
    "riemannian_adam",
    "riemannian_sgd",
    "sparse_riemannian_adam",
    "sparse_riemannian_sgd",
]
