"""Readers of users' images and graphs, and of the standard benchmarks."""
