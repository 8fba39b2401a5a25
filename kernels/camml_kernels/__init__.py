"""Turns a function of one row into fused code for many rows, differentiable to any order.

`trace` makes a `Program` of the function, and `map_rows` applies it to whole arrays, through XLA or
a Pallas kernel. `implementation_of` says which of the two a compiled function holds.
"""

from camml_kernels.dispatch import IMPLEMENTATIONS, Implementation, implementation_of
from camml_kernels.primitive import map_rows
from camml_kernels.program import Program, trace

__all__ = ["IMPLEMENTATIONS", "Implementation", "Program", "implementation_of", "map_rows", "trace"]
