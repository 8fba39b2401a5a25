"""What every source of few-shot tasks offers."""

from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike


class Examples(NamedTuple):
    """A support set or a set of queries.

    Attributes:
        inputs: `[examples, ...]`, or a pytree of such arrays.
        targets: Regression targets `[examples, outputs]`, or one-hot labels `[examples, classes]`
            in which a row of zeros marks padding.
    """

    inputs: Any
    targets: Array


class Padded(NamedTuple):
    """`Examples` of which only some are real, as `pad` makes them.

    Attributes:
        inputs: `[examples, ...]`, or a pytree of such arrays.
        targets: `[examples, ...]`.
        mask: `[examples]`, 1 for a real example and 0 for padding.
    """

    inputs: Any
    targets: Array
    mask: Any


class Episodes(struct.PyTreeNode):
    """A distribution of tasks, as a pytree. One key gives one task.

    A subclass declares its arrays as fields, and needs only `plan`. Sampling has two halves:
    `stage` runs ahead of training, on many keys at once, and may read from disk. `draw` runs inside
    the compiled step, and turns one staged entry into a task.
    """

    @property
    def lookahead(self) -> int:
        """How many tasks are worth staging at once."""
        return 4096

    @property
    def total(self) -> int | None:
        """How many different tasks there are, or `None` if there is no practical limit."""
        return None

    def plan(self, key: Array) -> Any:
        """Makes one task's random choices. Unless `draw` is overridden, it returns the task."""
        raise NotImplementedError

    def stage(self, keys: Array) -> Any:
        """Returns the plans for `keys[tasks]`, stacked."""
        return _plan_all(self, keys)

    def stage_held_out(self, keys: Array, numbers: np.ndarray) -> Any:
        """Stages the validation or test tasks with these `keys[tasks]` and `numbers[tasks]`."""
        return self.stage(keys)

    def draw(self, staged: Any) -> Any:
        """Turns one staged entry into a task."""
        return staged

    def sample(self, keys: Array) -> Any:
        """Returns a batch of tasks `[tasks, ...]`, one for each of `keys[tasks]`."""
        return jax.vmap(self.draw)(self.stage(keys))


@jax.jit
def task_keys(key: Array, numbers: ArrayLike) -> Array:
    """Returns a key for each task's number."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, numbers)


@jax.jit
def _plan_all(episodes: Episodes, keys: Array) -> Any:
    return jax.vmap(episodes.plan)(keys)
