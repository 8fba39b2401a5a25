"""A user's own finite list of tasks, which may differ in size."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from camml_jax.meta import Task
from camml_jax.meta.trees import PyTree
from camml_jax.tasks.episodes import Episodes, Padded


def pad(sets: Sequence[tuple[PyTree, Any]]) -> Padded:
    """Stacks sets of examples of unequal sizes.

    Args:
        sets: Pairs of inputs `[examples, ...]`, which may be a dict of such arrays, and targets
            `[examples, ...]`.

    Returns:
        Arrays `[sets, most examples, ...]`. The padding repeats real examples, so that a model is
        finite on it, and the mask is 0 there.
    """
    sizes = []
    for number, pair in enumerate(sets):
        lengths = {len(array) for array in jax.tree.leaves(pair, is_leaf=_is_array)}
        if len(pair) != 2 or len(lengths) != 1 or 0 in lengths:
            raise ValueError(
                f"set {number} must be inputs and targets with the same number of examples, and "
                f"at least one, but its arrays have lengths {sorted(lengths)}"
            )
        sizes.append(lengths.pop())
    places = np.arange(max(sizes))

    def stacked(*arrays: Any) -> np.ndarray:
        if len(shapes := {np.shape(array)[1:] for array in arrays}) > 1:
            raise ValueError(f"examples must all have one shape, not {sorted(shapes)}")
        return np.stack([np.asarray(array)[places % len(array)] for array in arrays])

    inputs, targets = jax.tree.map(stacked, *map(tuple, sets), is_leaf=_is_array)
    return Padded(inputs, targets, np.float32(places < np.array(sizes)[:, None]))


def _is_array(node: Any) -> bool:
    return not isinstance(node, tuple | dict)


class TaskList(Episodes):
    """Tasks that were made beforehand. Training draws among them, and a test takes each one once.

    Attributes:
        tasks: The support sets and the queries, as `Padded` arrays `[tasks, most examples, ...]`.
    """

    tasks: Task

    @classmethod
    def of(cls, tasks: Sequence[tuple[tuple[PyTree, Any], tuple[PyTree, Any]]]) -> "TaskList":
        """Pads and stacks tasks.

        Args:
            tasks: Pairs of a support set and queries, each a pair of inputs and targets as `pad`
                takes them.
        """
        if len(tasks) < 2:
            raise ValueError(f"a split needs at least 2 tasks, not {len(tasks)}")
        supports, queries = zip(*tasks, strict=True)
        return cls(jax.device_put(Task(pad(supports), pad(queries))))

    @property
    def total(self) -> int:
        return len(self.tasks.support.mask)

    def plan(self, key: Array) -> Array:
        return jax.random.randint(key, (), 0, self.total)

    def stage_held_out(self, keys: Array, numbers: np.ndarray) -> np.ndarray:
        return numbers % self.total

    def draw(self, staged: Array) -> Task:
        return jax.tree.map(lambda array: array[staged], self.tasks)
