"""Turns a function of one row into fused code for many rows, differentiable to any order."""

from camml_kernels.dispatch import IMPLEMENTATIONS, Implementation
from camml_kernels.primitive import map_rows
from camml_kernels.program import Program, trace

__all__ = ["IMPLEMENTATIONS", "Implementation", "Program", "map_rows", "trace"]
