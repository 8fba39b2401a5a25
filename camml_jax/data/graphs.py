"""Reads a graph with node features and labels, from an `.npz` file or two CSV files."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import sparse

from camml_jax.data import check_distinct, files, npz

if TYPE_CHECKING:
    from camml_jax.data.tables import Table

_SPARSE_PARTS = ["features_data", "features_indices", "features_indptr"]
_log = logging.getLogger(__name__)


class Graph(NamedTuple):
    """A graph whose nodes have features, and some of them classes.

    Attributes:
        adjacency: `bool [nodes, nodes]`, symmetric, without self-loops or repeated edges.
        features: `float32 [nodes, features]`.
        labels: `[nodes]` indices into `names`, or -1 for a node without a class.
        names: The classes.
        ids: Each node's name, or `None` if nodes go by their numbers.
    """

    adjacency: sparse.csr_array
    features: sparse.csr_array
    labels: np.ndarray
    names: list[str]
    ids: list[str] | None = None


def undirected(senders: np.ndarray, receivers: np.ndarray, nodes: int) -> sparse.csr_array:
    """Returns the symmetric adjacency matrix of some edges, without self-loops or repeats."""
    ends = np.stack([senders, receivers])[:, senders != receivers]
    rows, columns = np.concatenate([ends, ends[::-1]], axis=1)
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=(nodes, nodes))


def load(data: str) -> Graph:
    """Reads an `.npz` file, or a folder with `nodes.csv` and `edges.csv`.

    Raises:
        ValueError: If the files do not describe a graph. The message gives the place.
    """
    path = files.existing(data)
    return _read_tables(path) if path.is_dir() else _read_npz(path)


def _read_npz(path: Path) -> Graph:
    needed = ["senders", "receivers", "labels", *_SPARSE_PARTS, "features_shape"]
    stored = npz.read(path, needed, ["class_names"])
    try:
        parts = tuple(stored[part] for part in _SPARSE_PARTS)
        with np.errstate(over="ignore"):
            features = sparse.csr_array(parts, tuple(stored["features_shape"]), np.float32)
        features.check_format()
        senders, receivers, labels = (
            stored[name].astype(int, casting="same_kind") for name in needed[:3]
        )
        adjacency = undirected(senders, receivers, features.shape[0])
        names = stored.get("class_names", np.arange(labels.max() + 1)).astype(str).tolist()
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not an .npz graph: {error}") from None
    if labels.shape != features.shape[:1] or labels.max() >= len(names):
        raise ValueError(f"{path}: `labels` must give each node an index into `class_names`, or -1")
    if not np.isfinite(features.data).all():
        raise ValueError(f"{path} has features that are not finite in float32: scale or fill them")
    check_distinct(names, path)
    return Graph(adjacency, features, labels.clip(-1), names)


def _ends(edges: "Table") -> tuple[np.ndarray, list[str]]:
    ends, names = edges.distinct(["source", "target"])
    if (lacking := (ends < 0).any(1)).any():
        place = edges.place(int(lacking.argmax()))
        raise ValueError(f"{place}: an edge needs both a source and a target")
    return ends, names


def _node_numbers(nodes: "Table") -> dict[str, int]:
    number: dict[str, int] = {}
    for row, name in enumerate(nodes.text("id")):
        if not name or name in number:
            fault = "repeated" if name else "missing"
            raise ValueError(f"{nodes.place(row)}: the id {name!r} is {fault}; give each node one")
        number[name] = row
    return number


def _read_tables(folder: Path) -> Graph:
    from camml_jax.data import tables  # Arrow is slow to import, and an .npz graph needs none

    paths = {path.name.lower(): path for path in folder.iterdir()}
    if missing := [name for name in ("nodes.csv", "edges.csv") if name not in paths]:
        raise FileNotFoundError(f"{folder} has no {missing[0]}")
    nodes = tables.read(paths["nodes.csv"], ["id", "label"])
    columns = sorted({*range(len(nodes.names))} - {nodes.index("id"), nodes.index("label")})
    if not (len(nodes) and columns):
        raise ValueError(f"{nodes.path} needs nodes, and a column of features after id and label")
    number = _node_numbers(nodes)
    features = sparse.csr_array(nodes.numbers(columns, dtype=np.float32))
    labels, classes = nodes.categories("label", tables.GAPS | {"-1"})
    if unlabelled := (labels < 0).sum():
        _log.info("%s: %d of %d nodes have no label", nodes.path, unlabelled, len(nodes))

    ends, names = _ends(edges := tables.read(paths["edges.csv"], ["source", "target"]))
    if unknown := [name for name in names if name not in number]:
        place = edges.place(int((ends == names.index(unknown[0])).any(1).argmax()))
        raise ValueError(f"{place}: the node {unknown[0]!r} is not in nodes.csv")
    senders, receivers = np.array([number[name] for name in names], np.int32)[ends.T]
    return Graph(undirected(senders, receivers, len(nodes)), features, labels, classes, [*number])
