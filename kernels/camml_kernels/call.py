"""What one application of a program computes, whichever back end runs it."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from camml_kernels.program import Program, Shape


@dataclasses.dataclass(frozen=True)
class Call:
    """A program applied to every row of `batch`.

    Each argument and result has as many leading axes as `batch`. Where one of those has size 1,
    an argument is broadcast and a result is summed. Derivatives, transposes and `vmap` of a call
    are then calls again.
    """

    program: Program
    batch: Shape
    leading: tuple[Shape, ...]  # of each result
    dtypes: tuple[np.dtype, ...]  # of each result

    @property
    def shapes(self) -> list[Shape]:
        return [lead + row for lead, row in zip(self.leading, self.program.outputs, strict=True)]

    @property
    def rows(self) -> int:
        return math.prod(self.batch)

    def finish(self, results: Sequence[Array]) -> list[Array]:
        """Sums per-row results to the call's shapes, and rounds them to its dtypes."""
        return [
            sum_to(jnp.broadcast_to(result, self.batch + row), shape).astype(dtype)
            for result, row, shape, dtype in zip(
                results, self.program.outputs, self.shapes, self.dtypes, strict=True
            )
        ]


def sum_to(array: Array, shape: Shape) -> Array:
    axes = [axis for axis, size in enumerate(shape) if size != array.shape[axis]]
    return array.sum(axes, keepdims=True) if axes else array
