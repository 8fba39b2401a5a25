"""Tasks: some nodes of one graph, with a share of their distances known."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import threadpoolctl
from flax import struct
from jax import Array
from scipy import sparse
from scipy.sparse import csgraph

from camml_jax.data.edges import Edges
from camml_jax.distances import support
from camml_jax.meta import Task
from camml_jax.tasks import Episodes

POOL = 400
"""A graph's tasks come from this many of its nodes, or from twice a task's if that is more."""

_TRIES = 200
_BLAS = threadpoolctl.ThreadpoolController()


class Queries(NamedTuple):
    """The unknown distances of a task, in the unit of its support set.

    Attributes:
        pairs: `[2, m]` indices of objects.
        distances: `[m]`.
        estimates: `[m]`, the first estimates from which the starting layout was made.
    """

    pairs: Any
    distances: Any
    estimates: Any


class DistanceEpisodes(Episodes):
    """Tasks whose known pairs are drawn at random, until they connect all the nodes.

    Held-out tasks go through the graphs in turn, so that each counts equally.

    Attributes:
        tables: For each graph, the lengths of the shortest paths among a pool of its nodes.
        names: The graphs.
        nodes: Nodes in a task.
        known: Pairs in a support set.
        dim: The dimension of the starting layout.
    """

    tables: tuple[np.ndarray, ...]
    names: tuple[str, ...] = struct.field(pytree_node=False)
    nodes: int = struct.field(pytree_node=False)
    known: int = struct.field(pytree_node=False)
    dim: int = struct.field(pytree_node=False)

    @classmethod
    def create(
        cls, graphs: Mapping[str, Edges], nodes: int, known: int, dim: int
    ) -> "DistanceEpisodes":
        """Takes connected, undirected graphs by name."""
        tables = []
        for name, (_, graph) in graphs.items():
            if (size := graph.shape[0]) < nodes:
                raise ValueError(
                    f"the graph {name} has {size} connected nodes, and a task needs {nodes}: "
                    "lower --nodes, or leave the graph out"
                )
            pool = np.random.default_rng(0).permutation(size)[: max(POOL, 2 * nodes)]
            # A few sources at a time, because each gives a row as long as the graph.
            parts = np.array_split(pool, -(-len(pool) // 32))
            table = np.vstack([csgraph.dijkstra(graph, indices=part)[:, pool] for part in parts])
            tables.append((table / table.mean()).astype(np.float32))
        return cls(tuple(tables), tuple(graphs), nodes, known, dim)

    @property
    def lookahead(self) -> int:
        return int(np.clip(2**18 // self.nodes**2, 1, 16))

    def stage(self, keys: Array) -> Task:
        return self._tasks(keys, [None] * len(keys))

    def stage_held_out(self, keys: Array, numbers: np.ndarray) -> Task:
        return self._tasks(keys, numbers % len(self.tables))

    def _tasks(self, keys: Array, graphs: Any) -> Task:
        seeds = np.asarray(jax.random.key_data(keys))
        with _BLAS.limit(limits=1):  # its threads would only spin, on the cores that XLA needs
            tasks = [self._task(*one) for one in zip(seeds, graphs, strict=True)]
        return jax.tree.map(lambda *arrays: np.stack(arrays), *tasks)

    def _task(self, seed: np.ndarray, graph: int | None) -> Task:
        rng = np.random.default_rng(seed)
        table = self.tables[rng.integers(len(self.tables)) if graph is None else graph]
        chosen = rng.choice(len(table), self.nodes, replace=False)
        truth, known = table[np.ix_(chosen, chosen)], self._known(rng)
        matrix = np.where(known, np.fmax(truth, truth.T), np.nan).astype(float)
        measured, filled, unit = support.prepare(matrix, self.dim)
        pairs = np.nonzero(np.triu(~known, 1))
        unknown = (
            np.array(pairs, np.int32),
            np.float32(truth[pairs] / unit),
            np.float32(filled[pairs]),
        )
        return Task(measured, Queries(*unknown))

    def _known(self, rng: np.random.Generator) -> np.ndarray:
        pairs = np.array(np.triu_indices(self.nodes, 1))
        for _ in range(_TRIES):
            known = np.zeros((self.nodes, self.nodes), bool)
            known[*rng.choice(pairs, self.known, replace=False, axis=1)] = True
            if csgraph.connected_components(sparse.csr_array(known), directed=False)[0] == 1:
                return known | known.T
        raise ValueError(
            f"{self.known} known pairs seldom connect {self.nodes} nodes: raise --known"
        )
