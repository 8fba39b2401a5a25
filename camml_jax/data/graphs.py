"""Reads a graph with node features and labels, from an `.npz` file or two CSV files."""

import array
import csv
import io
import math
import re
import unicodedata
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse


class Graph(NamedTuple):
    adjacency: sparse.csr_array  # symmetric, without self-loops or repeated edges
    features: sparse.csr_array
    labels: np.ndarray  # indices into names, or -1
    names: list[str]


def undirected(senders: np.ndarray, receivers: np.ndarray, nodes: int) -> sparse.csr_array:
    ends = np.stack([senders, receivers])[:, senders != receivers]
    rows, columns = np.concatenate([ends, ends[::-1]], axis=1)
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=(nodes, nodes))


def load(data: str) -> Graph:
    path = Path(data).expanduser()
    if not data or not path.exists():
        raise FileNotFoundError(
            f"{data} does not exist" if data else "no data was given: set --data"
        )
    return _read_tables(path) if path.is_dir() else _read_npz(path)


def _read_npz(path: Path) -> Graph:
    try:
        with np.load(path, allow_pickle=False) as stored:
            parts = tuple(stored[f"features_{part}"] for part in ("data", "indices", "indptr"))
            features = sparse.csr_array(
                parts, shape=tuple(stored["features_shape"]), dtype=np.float32
            )
            features.check_format()
            adjacency = undirected(stored["senders"], stored["receivers"], features.shape[0])
            labels = stored["labels"].astype(int, casting="same_kind").clip(-1)
            names = stored.get("class_names", np.arange(labels.max() + 1)).astype(str).tolist()
    except (KeyError, TypeError, ValueError, OSError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not an .npz graph: {error}") from None
    if labels.shape != features.shape[:1] or labels.max() >= len(names):
        raise ValueError(f"{path}: `labels` must give each node an index into `class_names`, or -1")
    if not np.isfinite(features.data).all():
        raise ValueError(f"{path} has features that are not finite")
    return Graph(adjacency, features, labels, names)


def _rows(path: Path, *leading: str) -> Iterator[tuple[str, list[str]]]:
    """Yields each row's place and cells: the `leading` columns, then the others in order."""
    try:
        text = unicodedata.normalize("NFC", path.read_text("utf-8-sig")).replace("\xa0", " ")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8: save it as CSV UTF-8") from None
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = ([cell.strip() for cell in row] for row in reader)
        try:
            header = next(
                (h for h in ([c.lower() for c in row] for row in rows) if {*leading} <= {*h}), None
            )
            if header:
                yield from _body(path, header, leading, ((reader.line_num, row) for row in rows))
                return
        except csv.Error as error:
            raise ValueError(f"{path}, row {reader.line_num}: {error}") from None
    raise ValueError(f"{path} has no header row with the columns {' and '.join(leading)}")


def _body(
    path: Path, header: list[str], leading: tuple, rows: Iterator
) -> Iterator[tuple[str, list[str]]]:
    if twice := [name for name in leading if header.count(name) > 1]:
        raise ValueError(f"{path} has two columns called {twice[0]}")
    order = [
        *map(header.index, leading),
        *(i for i, n in enumerate(header) if n and n not in leading),
    ]
    for line, row in rows:
        if any(row[len(header) :]):
            raise ValueError(
                f"{path}, row {line} has {len(row)} cells, but the header has {len(header)}"
            )
        if any(row) and [cell.lower() for cell in row] != header:
            yield f"{path}, row {line}", [row[i] if i < len(row) else "" for i in order]


def read_edges(path: Path) -> Iterator[tuple[str, str, str]]:
    """Yields each edge's place in the file, source and target."""
    for place, (source, target, *_) in _rows(path, "source", "target"):
        if not (source and target):
            raise ValueError(f"{place}: an edge needs both a source and a target")
        yield place, source, target


def _number(cell: str, place: str) -> float:
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell):
        raise ValueError(
            f"{place}: {cell!r} may be a decimal or thousands; write numbers with a point"
        )
    try:
        if math.isfinite(number := float(cell.replace(",", "."))):
            return number
    except ValueError:
        pass
    raise ValueError(f"{place}: the feature {cell!r} is not a number")


def _read_tables(folder: Path) -> Graph:
    files = {path.name.lower(): path for path in folder.iterdir()}
    if missing := [name for name in ("nodes.csv", "edges.csv") if name not in files]:
        raise FileNotFoundError(f"{folder} has no {missing[0]}")
    nodes: dict[str, int] = {}
    classes, values, columns, starts, width = [], array.array("f"), array.array("i"), [0], 0
    for place, (name, label, *cells) in _rows(files["nodes.csv"], "id", "label"):
        if not name or name in nodes:
            raise ValueError(f"{place}: the id {name!r} is {'repeated' if name else 'missing'}")
        nodes[name], width = len(nodes), len(cells)
        classes.append(label)
        for column, cell in enumerate(cells):
            if cell != "0" and (value := _number(cell, place)):
                values.append(value)
                columns.append(column)
        starts.append(len(values))
    if not width:
        raise ValueError(
            f"{files['nodes.csv']} needs nodes, and a column of features after id and label"
        )

    ends = array.array("i")
    for place, *pair in read_edges(files["edges.csv"]):
        if unknown := [name for name in pair if name not in nodes]:
            raise ValueError(f"{place}: the node {unknown[0]!r} is not in nodes.csv")
        ends.extend(nodes[name] for name in pair)
    names = sorted({*classes} - {"", "NA", "N/A", "#N/A", "NaN", "nan"})
    number = {name: i for i, name in enumerate(names)}
    return Graph(
        undirected(np.array(ends[::2]), np.array(ends[1::2]), len(nodes)),
        sparse.csr_array((np.array(values), np.array(columns), starts), shape=(len(nodes), width)),
        np.array([number.get(label, -1) for label in classes]),
        names,
    )
