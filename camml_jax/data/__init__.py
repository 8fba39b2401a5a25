"""Readers of users' images and graphs, and of the standard benchmarks."""

RESIDENT_BYTES = 2**31  # larger sets of images stay on disk, and are read ahead of the step
