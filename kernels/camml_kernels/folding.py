"""Folds any broadcast pattern to the one that the GPU kernel handles."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from camml_kernels.program import Shape


class Folding(NamedTuple):
    """A batch seen as `[groups, repeats, factors]`, such as `[tasks, pixels, factors]`.

    An operand is *shared* if it is the same for all repeats, as curvatures and base points are.
    Rows are cut into periods, a whole number of both blocks and factors, so that each thread
    meets one factor only: it loads shared values once and sums their gradients in registers.
    """

    batch: Shape
    start: int  # the repeats are batch[start:stop]
    stop: int
    period: int

    @property
    def groups(self) -> int:
        return math.prod(self.batch[: self.start])

    @property
    def factors(self) -> int:
        return math.prod(self.batch[self.stop :])

    @property
    def rows(self) -> int:
        """Rows in a group, with padding if it is shorter than a period."""
        return max(math.prod(self.batch[self.start :]), self.period)

    @property
    def periods(self) -> int:
        return -(-self.rows // self.period)

    def shares(self, shape: Shape) -> bool:
        repeats = slice(self.start, self.stop)
        padded = self.rows > math.prod(self.batch[self.start :])  # padding must not enter a sum
        return math.prod(shape[repeats]) == 1 and not padded

    def expands(self, shapes: Sequence[Shape]) -> bool:
        """Whether any of these operands would have to be broadcast in memory."""
        return not all(self.shares(s) or s[: len(self.batch)] == self.batch for s in shapes)

    def _once(self) -> Shape:
        return (
            *self.batch[: self.start],
            *[1] * (self.stop - self.start),
            *self.batch[self.stop :],
        )

    def fold(self, array: Array) -> Array:
        """Returns `[groups, period, ...]` for a shared operand, else `[groups, rows, ...]`."""
        row, shared = array.shape[len(self.batch) :], self.shares(array.shape)
        array = jnp.broadcast_to(array, (self._once() if shared else self.batch) + row)
        array = array.reshape(self.groups, -1, *row)
        if shared:
            return jnp.tile(array, (1, self.period // self.factors, *[1] * len(row)))
        return jnp.pad(array, [(0, 0), (0, self.rows - array.shape[1]), *[(0, 0)] * len(row)])

    def unfold(self, array: Array, shared: bool) -> Array:
        """Undoes `fold`. A shared result comes as `[groups, parts, ...]`, and is summed."""
        row = array.shape[2:]
        if shared:
            total = array.reshape(self.groups, -1, self.factors, *row).sum(1)
            return total.reshape(self._once() + row)
        return array[:, : math.prod(self.batch[self.start :])].reshape(self.batch + row)


def plan(batch: Shape, shapes: Sequence[Shape], block: int) -> Folding:
    """Chooses the repeats that leave the fewest elements to be broadcast in memory."""

    def traffic(folding: Folding) -> float:
        return folding.groups * sum(
            math.prod(shape[len(batch) :])
            * (folding.period if folding.shares(shape) else folding.rows)
            for shape in shapes
        )

    choices = [Folding(batch, 0, len(batch), block)]
    for start, stop in itertools.combinations(range(len(batch) + 1), 2):
        choices.append(Folding(batch, start, stop, math.lcm(math.prod(batch[stop:]), block)))
    return min(choices, key=traffic)
