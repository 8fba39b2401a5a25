"""Chooses the members of an N-way, K-shot episode from labelled items of any kind."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from camml_jax.meta import Task
from camml_jax.tasks.episodes import Examples


def distinct(key: Array, count: int, available: Array | int) -> Array:
    """Draws `count` different integers below `available`, at a cost that does not depend on it."""

    def add(i: int, chosen: Array) -> Array:  # Floyd's algorithm
        last = available - count + i
        return chosen.at[i].set(jnp.where((chosen == picks[i]).any(), last, picks[i]))

    pick_key, order_key = jax.random.split(key)
    picks = jax.random.randint(pick_key, (count,), 0, available - count + 1 + jnp.arange(count))
    return jax.random.permutation(order_key, lax.fori_loop(0, count, add, jnp.full_like(picks, -1)))


class ClassSampler(struct.PyTreeNode):
    """Chooses the items of an episode. Make one with `create`.

    Support and query come from one draw without replacement, so they never overlap.

    Attributes:
        members: Item numbers `[items]`, grouped by class.
        starts: Where each class begins in `members`, `[classes]`.
        counts: The size of each class, `[classes]`.
        ways: Classes in an episode.
        shots: Support items for each class.
        queries: Query items for each class.
        variants: How many classes each one stands for, such as its four rotations.
    """

    members: Array
    starts: Array
    counts: Array
    ways: int = struct.field(pytree_node=False)
    shots: int = struct.field(pytree_node=False)
    queries: int = struct.field(pytree_node=False)
    variants: int = struct.field(pytree_node=False, default=1)

    @classmethod
    def create(
        cls, labels: np.ndarray, names: Sequence[str], split: str, **episode: int
    ) -> "ClassSampler":
        """Groups items by class, and checks that there are enough for an episode.

        Args:
            labels: `[items]`, indices into `names`. Items labelled -1 are never drawn.
            names: The classes' names.
            split: The split's name, for messages.
            **episode: `ways`, `shots`, `queries` and optionally `variants`.
        """
        sizes = np.bincount(labels + 1, minlength=len(names) + 1)
        members, starts, counts = (
            np.argsort(labels, kind="stable"),
            np.cumsum(sizes)[:-1],
            sizes[1:],
        )
        sampler = cls(jnp.asarray(members), jnp.asarray(starts), jnp.asarray(counts), **episode)
        if sampler.ways > len(names) * sampler.variants:
            raise ValueError(
                f"{sampler.ways}-way episodes need {sampler.ways} classes, "
                f"but the {split} split has {len(names)}"
            )
        if sampler.shots + sampler.queries > counts.min():
            raise ValueError(
                f"{sampler.shots} shots and {sampler.queries} queries need "
                f"{sampler.shots + sampler.queries} examples a class, "
                f"but {str(names[int(counts.argmin())])!r} in the {split} split has {counts.min()}"
            )
        return sampler

    def choose(self, key: Array) -> tuple[Array, Array]:
        """Returns item numbers and their variants, support first, each class in turn."""
        class_key, item_key = jax.random.split(key)
        chosen = distinct(class_key, self.ways, len(self.counts) * self.variants)
        classes, each = chosen // self.variants, self.shots + self.queries
        ranks = jax.vmap(distinct, (0, None, 0))(
            jax.random.split(item_key, self.ways), each, self.counts[classes]
        )
        return self.members[self.starts[classes] + ranks.T].ravel(), jnp.tile(
            chosen % self.variants, each
        )

    def task(self, inputs: Any) -> Task:
        """Splits inputs, in the order of `choose`, into a labelled task."""
        labels = jnp.tile(jnp.eye(self.ways), (self.shots + self.queries, 1))
        examples, cut = Examples(inputs, labels), self.ways * self.shots
        return Task(
            *(jax.tree.map(lambda x, p=part: x[p], examples) for part in (np.s_[:cut], np.s_[cut:]))
        )
