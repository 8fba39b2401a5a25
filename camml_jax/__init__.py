"""Curvature-adaptive meta-learning in JAX, on a fused geometry library."""
