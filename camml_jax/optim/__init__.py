"""Riemannian optimisers, as optax transformations."""

from camml_jax.optim.riemannian import OnProduct, riemannian_adam, riemannian_sgd

__all__ = ["OnProduct", "riemannian_adam", "riemannian_sgd"]
