"""Random graphs of four geometries: trees, road-like graphs, flat meshes and spheres."""

import numpy as np
from scipy import sparse, spatial
from scipy.sparse import csgraph

from camml_jax.data.edges import Edges

_GRAPHS_OF_A_KIND = {"train": 6, "val": 1, "test": 1}
_NEIGHBOURS = 24  # enough that paths run close to great circles


def tree(rng: np.random.Generator, nodes: int) -> sparse.csr_array:
    """Each node hangs from an earlier one, by an edge of random length."""
    children = np.arange(1, nodes)
    return _graph(rng.uniform(0.5, 1.5, nodes - 1), children, rng.integers(children), nodes)


def mesh(rng: np.random.Generator, nodes: int) -> sparse.csr_array:
    """Points of a flat rectangle, each joined to its nearest neighbours."""
    return _nearest(rng.random((nodes, 2)) * [1, rng.uniform(1, 2)], _NEIGHBOURS)


def roads(rng: np.random.Generator, nodes: int) -> sparse.csr_array:
    """The shortest network that joins some towns, with a few more links that close loops."""
    links = mesh(rng, nodes)
    network = csgraph.minimum_spanning_tree(links)
    links.data *= rng.random(links.nnz) < rng.uniform(0.002, 0.01)
    one_way = sparse.csr_array(network.maximum(links))
    return one_way.maximum(one_way.T)


def sphere(rng: np.random.Generator, nodes: int) -> sparse.csr_array:
    """Points of a globe, each joined to its nearest neighbours."""
    points = rng.normal(size=(nodes, 3))
    return _nearest(points / np.linalg.norm(points, axis=1, keepdims=True), _NEIGHBOURS)


def _nearest(points: np.ndarray, count: int) -> sparse.csr_array:
    lengths, others = spatial.KDTree(points).query(points, range(2, count + 2))
    own = np.arange(len(points)).repeat(count)
    return _graph(lengths.ravel(), own, others.ravel(), len(points))


def _graph(
    lengths: np.ndarray, first: np.ndarray, second: np.ndarray, nodes: int
) -> sparse.csr_array:
    ends = first.astype(np.int32), second.astype(np.int32)
    one_way = sparse.csr_array((lengths, ends), shape=(nodes, nodes))
    return one_way.maximum(one_way.T)


def split(name: str, nodes: int) -> dict[str, Edges]:
    """Returns the graphs of `train`, `val` or `test` by their names, the same every time."""
    graphs = {}
    for kind in tree, roads, mesh, sphere:
        for number in range(_GRAPHS_OF_A_KIND[name]):
            label = kind.__name__ if name == "test" else f"{kind.__name__}-{name}-{number}"
            rng = np.random.default_rng([*f"{kind.__name__}{name}".encode(), number])
            graphs[label] = Edges([f"{label} {node}" for node in range(nodes)], kind(rng, nodes))
    return graphs
