"""What is done to a graph before it is embedded. Nothing here is quadratic in its nodes."""

import logging

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from camml_jax.data.edges import Edges

_MOST_PAIRS = 2**26
_MOST_LEVELS = 1000
_log = logging.getLogger(__name__)


def largest_component(graph: Edges) -> Edges:
    _, component = csgraph.connected_components(graph.lengths, directed=False)
    kept = np.flatnonzero(component == np.bincount(component).argmax())
    _log.info("The largest component has %d of the %d nodes.", len(kept), len(component))
    return Edges([graph.names[i] for i in kept], graph.lengths[kept][:, kept])


def require_connected(graph: Edges) -> None:
    count, component = csgraph.connected_components(graph.lengths, directed=False)
    if count > 1:
        apart = graph.names[(component != component[0]).argmax()]
        raise ValueError(
            f"the graph is disconnected, in {count} components, so {graph.names[0]!r} and "
            f"{apart!r} have no distance: pass --largest_component to embed the "
            f"{np.bincount(component).max()} nodes of the largest"
        )


def require_acyclic(graph: Edges) -> None:
    count, component = csgraph.connected_components(graph.lengths, connection="strong")
    if count < len(component):
        first, second = np.flatnonzero(component == np.bincount(component).argmax())[:2]
        raise ValueError(
            f"the hierarchy has a cycle, in which {graph.names[first]!r} and "
            f"{graph.names[second]!r} are each other's ancestors: remove one of its links, or "
            "embed it as a graph with --loss=distortion"
        )


def closure(links: sparse.csr_array) -> sparse.csr_array | None:
    """Links each node to all of its ancestors. Returns `None` if there are too many."""
    reached = newest = parents = links.astype(bool)
    counts = np.diff(parents.indptr).astype(np.int64)
    for _ in range(_MOST_LEVELS):
        if reached.nnz > _MOST_PAIRS or counts[newest.indices].sum() > 4 * _MOST_PAIRS:
            return None
        newest = (newest @ parents) > reached
        if not newest.nnz:
            return reached
        reached = reached + newest
    return None


def require_closure(links: sparse.csr_array) -> sparse.csr_array:
    if (closed := closure(links)) is None:
        raise ValueError(
            f"the transitive closure exceeds {_MOST_PAIRS:,} pairs or {_MOST_LEVELS:,} levels: "
            "embed the links as they are, without --closure or --hold_out"
        )
    return closed


def lowest_ancestors(links: sparse.csr_array) -> np.ndarray:
    """Returns, for each node, the linked ancestor that has most ancestors itself, or -1."""
    counts = np.diff(links.indptr).astype(np.int64)
    ranked = counts[links.indices] * len(counts) + links.indices
    lowest = np.full(len(counts), -1)
    lowest[counts > 0] = np.maximum.reduceat(ranked, links.indptr[:-1][counts > 0]) % len(counts)
    return lowest


def hold_out(links: sparse.csr_array, share: float, seed: int, directed: bool) -> sparse.csr_array:
    """Returns a mask of a random share of the links, without which no component falls apart."""
    rng = np.random.default_rng(seed)
    once = sparse.csr_array(links if directed else sparse.triu(links), dtype=float)
    once.sort_indices()
    once.data = 1 + rng.random(once.nnz)
    forest = sparse.csr_array(csgraph.minimum_spanning_tree(once)).astype(bool)
    spare, count = (once.astype(bool) > forest + forest.T).tocoo(), max(round(share * once.nnz), 1)
    if spare.nnz < count:
        raise ValueError(
            f"--hold_out={share} asks for {count} links, but only {spare.nnz} can go without "
            f"cutting nodes off: lower it{', or pass --closure' if directed else ''}"
        )
    chosen = rng.choice(spare.nnz, count, replace=False)
    ends = spare.row[chosen], spare.col[chosen]
    held = sparse.csr_array((np.ones(count, bool), ends), links.shape)
    return held if directed else held + held.T


def distances(lengths: sparse.csr_array, sources: np.ndarray) -> np.ndarray:
    """Returns shortest paths `[sources, nodes]` in a symmetric graph, in float32."""
    table = np.empty((len(sources), lengths.shape[0]), np.float32)
    block = max(2**22 // lengths.shape[0], 1)
    for start in range(0, len(sources), block):
        table[start : start + block] = csgraph.dijkstra(
            lengths, indices=sources[start : start + block]
        )
    return table
