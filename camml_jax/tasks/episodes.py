"""What every source of few-shot tasks offers."""

from typing import Any, NamedTuple

import jax
from flax import struct
from jax import Array


class Examples(NamedTuple):
    """Inputs with regression targets, or with one-hot labels whose zero rows mark padding."""

    inputs: Any
    targets: Array


class Episodes(struct.PyTreeNode):
    """A distribution of tasks, as a pytree. One key gives one task.

    Sampling has two halves. `stage` runs ahead of training, on many keys at once, and may read
    from disk. `draw` runs inside the compiled step, and turns one staged entry into a task.
    """

    @property
    def lookahead(self) -> int:
        """How many tasks are worth staging at once."""
        return 4096

    def plan(self, key: Array) -> Any:
        """Makes one task's random choices."""
        raise NotImplementedError

    def stage(self, keys: Array) -> Any:
        return _plan_all(self, keys)

    def draw(self, staged: Any) -> Any:
        return staged

    def sample(self, keys: Array) -> Any:
        """Returns a batch of tasks, one for each key."""
        return jax.vmap(self.draw)(self.stage(keys))


@jax.jit
def _plan_all(episodes: Episodes, keys: Array) -> Any:
    return jax.vmap(episodes.plan)(keys)
