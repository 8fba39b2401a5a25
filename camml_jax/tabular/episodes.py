"""Draws support sets and queries from tasks that have unequal numbers of rows."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from camml_jax.meta import Task
from camml_jax.tabular.mixed import Rows
from camml_jax.tasks import Episodes, Padded


class RowEpisodes(Episodes):
    """Each episode is a task's random rows: `shots` to adapt to, and up to `queries` others.

    Attributes:
        inputs: `[rows, width]`, task by task, and in random order within each.
        targets: `[rows, outputs]`.
        starts: `[tasks]`, each task's first row.
        sizes: `[tasks]`, its number of rows.
        shots: Support rows.
        queries: Query rows, with padding.
        once: Give each task only one held-out episode, so that their scores are independent.
    """

    inputs: Array
    targets: Array
    starts: Array
    sizes: Array
    shots: int = struct.field(pytree_node=False)
    queries: int = struct.field(pytree_node=False)
    once: bool = struct.field(pytree_node=False)

    @classmethod
    def of(cls, tasks: Sequence[Rows], shots: int, queries: int, once: bool) -> "RowEpisodes":
        """Joins tasks that each have more than `shots` rows."""
        sizes = np.array([len(inputs) for inputs, _ in tasks])
        inputs, targets = (np.concatenate(part) for part in zip(*tasks, strict=True))
        starts, queries = np.cumsum(sizes) - sizes, min(queries, int(sizes.max()) - shots)
        arrays = jax.device_put((inputs, targets, starts, sizes))
        return cls(*arrays, shots=shots, queries=queries, once=once)  # type: ignore[misc]

    @property
    def total(self) -> int | None:
        return len(self.sizes) if self.once else None

    def stage(self, keys: Array) -> tuple[np.ndarray, np.ndarray]:
        bits = np.asarray(jax.random.key_data(keys))
        return bits, (bits[:, 0] % len(self.sizes)).astype(np.int32)

    def stage_held_out(self, keys: Array, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(jax.random.key_data(keys)), (numbers % len(self.sizes)).astype(np.int32)

    def draw(self, staged: tuple[Array, Array]) -> Task:
        bits, task = staged
        size, count = self.sizes[task], self.shots + self.queries
        noise = jax.random.uniform(jax.random.wrap_key_data(bits), (count + 1,))
        is_real = jnp.arange(count) < size
        # Shuffling a random run of the rows costs the same however many a task has.
        order = jnp.argsort(jnp.where(is_real, noise[1:], 2))
        rows = self.starts[task] + (order + (noise[0] * size).astype(int)) % size
        drawn = self.inputs[rows], self.targets[rows], is_real.astype(float)
        return Task(
            Padded(*(part[: self.shots] for part in drawn)),
            Padded(*(part[self.shots :] for part in drawn)),
        )
