"""Few-shot classification of nodes and of whole graphs.

Inputs are a `jraph.GraphsTuple` of equal-sized graphs stacked on a leading axis. Its `edges` are
weights, 0 for padding, and its `globals` weigh the nodes to pool.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jraph
import numpy as np
from flax import struct
from jax import Array
from scipy import sparse

from camml_jax.meta import Task
from camml_jax.tasks.classes import ClassSampler
from camml_jax.tasks.episodes import Episodes

_MOST_VALUES = 2**28  # of dense features in one episode


class Rows(struct.PyTreeNode):
    """A compressed sparse row matrix, with one spare entry so that it is never empty."""

    starts: Array
    columns: Array
    values: Array
    longest: int = struct.field(pytree_node=False)
    width: int = struct.field(pytree_node=False)

    @classmethod
    def of(cls, matrix: sparse.csr_array) -> "Rows":
        columns, values = np.append(matrix.indices, 0), np.append(matrix.data, 0).astype(np.float32)
        longest = max(int(np.diff(matrix.indptr).max()), 1)
        return cls(
            jnp.asarray(matrix.indptr),
            jnp.asarray(columns),
            jnp.asarray(values),
            longest,
            matrix.shape[1],
        )

    def dense(self, rows: Array) -> Array:
        entries = self.starts[rows, None] + jnp.arange(self.longest)
        values = jnp.where(entries < self.starts[rows + 1, None], self.values[entries], 0)
        zeros = jnp.zeros((len(rows), self.width), values.dtype)
        return zeros.at[jnp.arange(len(rows))[:, None], self.columns[entries]].add(values)

    def sample(self, key: Array, rows: Array, count: int) -> tuple[Array, Array]:
        """Draws `count` different columns of each row, evenly spaced from a random start.

        A row with fewer gives them all. Also returns which of the draws are real.
        """
        length, slots = (self.starts[rows + 1] - self.starts[rows])[:, None], jnp.arange(count)
        first = jax.random.randint(key, length.shape, 0, jnp.maximum(length, 1))
        offsets = (first + slots * jnp.maximum(length, count) // count) % jnp.maximum(length, 1)
        return self.columns[self.starts[rows, None] + offsets], slots < length


def unit_scaled(features: sparse.csr_array) -> sparse.csr_array:
    """Scales each feature to at most 1, then all of them so that rows have length near 1."""
    largest = abs(features).max(axis=0).toarray().ravel()
    scaled = sparse.csr_array(features.multiply(1 / np.where(largest > 0, largest, 1)))
    return scaled / (np.sqrt(np.square(scaled.data).sum() / scaled.shape[0]) or 1)


def stacked(
    nodes: Array, senders: Array, receivers: Array, edges: Array, pool: Array
) -> jraph.GraphsTuple:
    return jraph.GraphsTuple(nodes, edges, receivers, senders, pool, n_node=None, n_edge=None)


class NodeEpisodes(Episodes):
    """Each chosen node becomes a tree of sampled neighbours, `fanout` wide and `depth` deep.

    An episode's cost does not depend on the graph's size, and only its own features are made dense.
    """

    adjacency: Rows
    features: Rows
    sampler: ClassSampler
    fanout: int = struct.field(pytree_node=False)
    depth: int = struct.field(pytree_node=False)

    @property
    def lookahead(self) -> int:
        return 64

    @property
    def tree_size(self) -> int:
        return sum(self.fanout**hop for hop in range(self.depth + 1))

    def plan(self, key: Array) -> Any:
        roots, _ = self.sampler.choose(key)
        if (values := len(roots) * self.tree_size * self.features.width) > _MOST_VALUES:
            raise ValueError(
                f"an episode would hold {values:,} feature values, over the limit of "
                f"{_MOST_VALUES:,}: lower the fanout, depth or queries"
            )
        levels, real = [roots], []
        for hop in range(self.depth):
            nodes, present = self.adjacency.sample(
                jax.random.fold_in(key, hop + 2), levels[-1], self.fanout
            )
            levels.append(nodes.ravel())
            real.append(present)
        return [
            jnp.hstack([a.reshape(len(roots), -1) for a in arrays]) for arrays in (levels, real)
        ]

    def draw(self, staged: Any) -> Task:
        return Task(
            *(part._replace(inputs=self._trees(*part.inputs)) for part in self.sampler.task(staged))
        )

    def _trees(self, nodes: Array, real: Array) -> jraph.GraphsTuple:
        features = self.features.dense(nodes.ravel()).reshape(*nodes.shape, -1)
        children = jnp.broadcast_to(jnp.arange(1, self.tree_size), real.shape)
        roots = jnp.zeros(nodes.shape).at[:, 0].set(1)
        return stacked(
            features, children, (children - 1) // self.fanout, real.astype(roots.dtype), roots
        )


def stack_graphs(graphs: Sequence[jraph.GraphsTuple]) -> jraph.GraphsTuple:
    """Pads single graphs to one size, and stacks them."""

    def padded(arrays: list) -> Array:
        longest = max(map(len, arrays))
        return jnp.asarray(
            np.stack(
                [np.pad(a, [(0, longest - len(a))] + [(0, 0)] * (np.ndim(a) - 1)) for a in arrays]
            )
        )

    return stacked(
        padded([np.asarray(g.nodes, np.float32) for g in graphs]),
        padded([np.asarray(g.senders, np.int32) for g in graphs]),
        padded([np.asarray(g.receivers, np.int32) for g in graphs]),
        padded([np.ones(len(g.senders)) if g.edges is None else g.edges for g in graphs]),
        padded([np.ones(len(g.nodes)) for g in graphs]),
    )


class GraphEpisodes(Episodes):
    """Classification of whole graphs, from `stack_graphs`."""

    graphs: jraph.GraphsTuple
    sampler: ClassSampler

    def plan(self, key: Array) -> Array:
        return self.sampler.choose(key)[0]

    def draw(self, staged: Array) -> Task:
        return self.sampler.task(jax.tree.map(lambda x: x[staged], self.graphs))
