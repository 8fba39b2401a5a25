"""Reads a folder of graphs, and hashes them so that a run knows them again."""

import collections
import logging
import zlib
from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from camml_jax.data import edges
from camml_jax.data.edges import Edges

_log = logging.getLogger(__name__)
_ROUNDS = 4  # of mixing each node's hash with its neighbours'


def read(
    root: Path, splits: tuple[str, ...], header: bool | None = None, lengths: str | bool = True
) -> dict[str, dict[str, Edges]]:
    """Returns the largest connected part of each edge list in `root/split`, by split and name.

    `header` and `lengths` are those of `edges.read`.
    """
    files = {split: _files(root / split) for split in splits}
    stems = collections.Counter(path.stem for paths in files.values() for path in paths)

    def name(path: Path) -> str:
        return path.stem if stems[path.stem] == 1 else f"{path.parent.name}/{path.name}"

    def graph(path: Path) -> Edges:
        return _connected(edges.read(path, header=header, lengths=lengths), path)

    return {split: {name(path): graph(path) for path in paths} for split, paths in files.items()}


def _files(folder: Path) -> list[Path]:
    paths = [
        path
        for path in sorted(folder.glob("[!.]*"))
        if path.is_file() and path.stem.lower() not in ("readme", "license", "licence")
    ]
    if not paths:
        raise FileNotFoundError(
            f"there are no edge lists in {folder}: --data needs the folders train, val and test, "
            "with a file for each graph"
        )
    return paths


def _connected(graph: Edges, path: Path) -> Edges:
    names, lengths = graph.undirected()
    parts = csgraph.connected_components(lengths, directed=False)[1]
    kept = np.flatnonzero(parts == np.bincount(parts).argmax())
    if len(kept) < len(names):
        _log.warning("%s: using the %d of %d nodes that are connected", path, len(kept), len(names))
    # By name, so that the order of the file's lines does not change the tasks.
    kept = np.array(sorted(kept, key=names.__getitem__))
    return Edges([names[node] for node in kept], sparse.csr_array(lengths[kept][:, kept]))


def digests(graph: Edges) -> np.ndarray:
    """Returns two hashes for each edge, so that half survive either kind of change to a copy.

    One is of the edge's length, and its ends' names and degrees. Most of those survive an edit. The
    other is of the whole graph, whatever its nodes are called.
    """
    links = graph.lengths.tocoo()
    scaled = (links.data / links.data.max()).astype(np.float32)
    lengths = _mixed(scaled.view(np.uint32).astype(np.uint64))
    degrees = np.bincount(links.row).astype(np.uint64)
    names = np.array([zlib.crc32(name.encode()) for name in graph.names], np.uint64)
    ends = _mixed(_mixed(names) + degrees)
    local = _mixed(ends[links.row] + ends[links.col] + lengths)[links.row < links.col]

    colours = _mixed(degrees)
    for _ in range(_ROUNDS):
        np.add.at(colours, links.row, _mixed(colours[links.col] + lengths))
    whole = _mixed(colours).sum(keepdims=True)
    return np.r_[local, _mixed(whole + np.arange(len(local), dtype=np.uint64))]


def _mixed(numbers: np.ndarray) -> np.ndarray:
    """Scatters `uint64` numbers, in arithmetic that wraps round."""
    for _ in range(2):
        numbers = (numbers ^ (numbers >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    return numbers
