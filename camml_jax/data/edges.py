"""Reads a graph from a list of edges, as people save them."""

import dataclasses
import logging
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from camml_jax.data import tables
from camml_jax.data.tables import Table

# What headers call the two ends of an edge, in lower case without spaces or punctuation.
_FIRST = re.compile(
    r"(source|src|from|sender|start|origin|child|hyponym)(node)?(id|name)?|(node|id)[1a]|u"
)
_SECOND = re.compile(
    r"(target|dst|dest|destination|to|receiver|end|parent|ancestor|hypernym)(node)?(id|name)?"
    r"|(node|id)[2b]|v"
)
_LENGTH = re.compile(r"(length|distance|dist|weight|cost)s?(km|m|miles)?")
_TITLE_ROWS = 10
_log = logging.getLogger(__name__)


class Edges(NamedTuple):
    """A graph whose nodes have names.

    Attributes:
        names: The nodes, in the order in which they first appear.
        lengths: A sparse `[n, n]` matrix, with each edge's positive length at `[first, second]`.
            Edges that have no length have 1. A repeated edge has its shortest length, and there
            are no self-loops.
    """

    names: list[str]
    lengths: sparse.csr_array

    def undirected(self) -> "Edges":
        """Returns the graph with every edge both ways, at the shorter of its two lengths."""
        given = self.lengths.tocoo()
        ends = np.c_[np.r_[given.row, given.col], np.r_[given.col, given.row]]
        return Edges(self.names, _matrix(ends, np.tile(given.data, 2), len(self.names)))


def read(
    path: str | os.PathLike, *, header: bool | None = None, lengths: str | bool = True
) -> Edges:
    """Reads an edge list: CSV, TSV or space-separated text, gzipped or not, with any text as ids.

    An edge's ends are the first two columns, unless the header has names such as `source` and
    `target`, or `child` and `parent`. Comments and self-loops are skipped, and logged.

    Args:
        path: The file.
        header: Whether the first row names the columns. By default this is found out.
        lengths: The name of the column of lengths, or of the key in NetworkX's `{'weight': 2}`.
            `True` looks for a name such as `length` or `weight`, or takes the third column of a
            file without a header. `False` gives every edge the length 1.

    Raises:
        ValueError: If a row is no edge, a length is not a positive number, or the header or the
            column of lengths is in doubt.
    """
    table = tables.read_rows(path)
    start = _header_row(table, header)
    if start is None:
        _check_widths(table)
        columns = [0, 1]
    else:
        if start:
            _log.warning("%s: skipping the lines above line %d", path, table.lines[start])
        table = dataclasses.replace(table, codes=table.codes[start:], lines=table.lines[start:])
        table = table.headed()
        columns = _named_ends(table.names) or _unnamed_ends(table)
    if len(table.names) < 2 or not len(table):
        raise ValueError(f"{path} has no edges: give each a line with the names of its two ends")
    ends, names = table.distinct(columns)
    if (lacking := (ends < 0).any(1)).any():
        place = table.place(int(lacking.argmax()))
        raise ValueError(f"{place}: an edge needs both of its ends; fill the row in, or remove it")
    values = _lengths(table, columns, lengths, start is not None) if lengths else None
    return _graph(names, ends, values, table.place)


def from_pairs(pairs: Iterable[Sequence[Any]]) -> Edges:
    """Makes a graph from `(first, second)` or `(first, second, length)` tuples.

    A node's name is `str(node)`. Self-loops are skipped.

    Raises:
        ValueError: If the tuples differ in size, or a length is not a positive number.
    """
    rows = [(row,) if isinstance(row, str) else tuple(row) for row in pairs]
    if {len(row) for row in rows} not in ({2}, {3}):
        raise ValueError("edges must be all (first, second), or all (first, second, length)")
    numbers: dict[str, int] = {}
    ends = [[numbers.setdefault(str(end), len(numbers)) for end in row[:2]] for row in rows]
    try:
        values = np.array([row[2] for row in rows], float) if len(rows[0]) == 3 else None
    except (TypeError, ValueError):
        raise ValueError("an edge's third item must be a number, its length") from None
    return _graph(list(numbers), np.array(ends), values, lambda row: f"edge {row}")


def _matching(pattern: re.Pattern, cells: Sequence[str]) -> list[int]:
    words = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
    return [i for i, word in enumerate(words) if pattern.fullmatch(word)]


def _named_ends(cells: Sequence[str]) -> list[int] | None:
    """One named end will do if only one column can be the other, as in `parent,name`."""
    first, second = _matching(_FIRST, cells), _matching(_SECOND, cells)
    rest = {i for i, cell in enumerate(cells) if cell} - {
        *first,
        *second,
        *_matching(_LENGTH, cells),
    }
    if len(rest) == 1 and bool(first) != bool(second):
        first, second = first or [*rest], second or [*rest]
    return [first[0], second[0]] if first and second else None


def _unnamed_ends(table: Table) -> list[int]:
    names = table.names
    if (
        {*_matching(_FIRST, names)} - {0}
        or {*_matching(_SECOND, names)} - {1}
        or _matching(_LENGTH, names[:2])
    ):
        raise ValueError(
            f"{table.path} has the columns {', '.join(names)[:200]}, and which are an edge's ends "
            "is unclear: call them source and target, or child and parent"
        )
    return [0, 1]


def _header_row(table: Table, header: bool | None) -> int | None:
    """A header's cells are known words, or text above numbers, and are no nodes' names."""
    if header is False or len(table.names) < 2:
        return None

    def is_apart(row: int, columns: list[int]) -> bool:
        others = (table.codes != table.codes[row]).any(1)
        return not np.isin(table.codes[others][:, columns], table.codes[row, columns]).any()

    for row in range(min(len(table), _TITLE_ROWS)):
        ends = _named_ends([table.cell(row, column) for column in range(len(table.names))])
        if ends and is_apart(row, ends):
            return row
        if row == 0 and not is_apart(0, [0, 1]) and table.codes[0, :2].all():
            break
    if header or not table.codes[0, 0]:
        return 0
    numeric = np.stack([table.is_numeric(column) for column in range(len(table.names))], 1)
    if len(table) == 1 or numeric[0].any() or not table.codes[0, 1] or not is_apart(0, [0, 1]):
        return None
    if numeric[1:].all(0).any():
        return 0
    raise ValueError(
        f"{table.place(0)}: {table.cell(0, 0)[:40]!r} and {table.cell(0, 1)[:40]!r} appear nowhere "
        "else, so they may be a header or a disconnected edge; pass --header or --noheader"
    )


def _check_widths(table: Table) -> None:
    """Without a header, a row of another width is a title, a lost cell or a name with a space."""
    widths = (table.codes > 0).sum(1)
    usual = np.bincount(widths).argmax()
    if (odd := widths != usual).any():
        row = int(odd.argmax())
        raise ValueError(
            f"{table.place(row)} has {widths[row]} cells where other rows have {usual}: mend it, "
            "begin it with # if it is no edge, or put quotes around a name with a separator"
        )


def _lengths(
    table: Table, ends: list[int], wanted: str | bool, has_header: bool
) -> np.ndarray | None:
    others = [column for column in range(len(table.names)) if column not in ends]
    if others and table.cell(0, others[0]).startswith("{"):
        return _attribute(table, others[0], wanted)
    if isinstance(wanted, str):
        return table.numbers([wanted])[:, 0]
    named = [column for column in _matching(_LENGTH, table.names) if column in others]
    if len(named) == 1:
        return table.numbers(named)[:, 0]
    if not has_header and others:
        if not table.is_numeric(others[0]).any():
            raise ValueError(
                f"{table.place(0)}: {table.cell(0, others[0])[:40]!r} is no length; to leave the "
                "third column out, pass --lengths=none"
            )
        return table.numbers(others[:1])[:, 0]
    if doubtful := named or [column for column in others if table.is_numeric(column).any()]:
        raise ValueError(
            f"{table.path}: the column {table.names[doubtful[0]]} may hold lengths; pass "
            f"--lengths={table.names[doubtful[0]]}, or --lengths=none"
        )
    return None


def _attribute(table: Table, column: int, wanted: str | bool) -> np.ndarray | None:
    """Reads lengths from NetworkX's dicts, in which a number may be `np.float64(2.0)`."""
    key = re.escape(wanted) if isinstance(wanted, str) else _LENGTH.pattern
    pattern = re.compile(rf"""['"](?P<key>{key})['"]: *(np\.\w+\()?['"]?(?P<value>[^,)}}'"]*)""")
    indices, texts = table.distinct([column])
    found = [list(pattern.finditer(text)) for text in texts]
    keys = sorted({match["key"] for matches in found for match in matches})
    if len(keys) > 1:
        raise ValueError(f"{table.path} has both {keys[0]} and {keys[1]}: choose by --lengths")
    if not keys and wanted is True:
        return None
    values = [_number(matches[0]["value"]) if matches else np.nan for matches in found]
    return np.array([*values, np.nan])[indices[:, 0]]


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return np.nan


def _graph(
    names: list[str], ends: np.ndarray, lengths: np.ndarray | None, place: Callable[[int], str]
) -> Edges:
    lengths = np.ones(len(ends)) if lengths is None else lengths
    loops = ends[:, 0] == ends[:, 1]
    if (bad := ~loops & ~(np.isfinite(lengths) & (lengths > 0))).any():
        row = int(bad.argmax())
        raise ValueError(
            f"{place(row)}: a length must be a positive number, not {lengths[row]:g}; correct it, "
            "or pass --lengths=none to count hops"
        )
    if loops.all():
        raise ValueError(f"{place(0)}: every edge is a self-loop, so there is no graph")
    if loops.any():
        _log.warning("Skipping %d self-loops (%s)", loops.sum(), place(int(loops.argmax())))
    return Edges(names, _matrix(ends[~loops], lengths[~loops], len(names)))


def _matrix(ends: np.ndarray, lengths: np.ndarray, nodes: int) -> sparse.csr_array:
    """SciPy would add up the lengths of a repeated edge."""
    keys = ends[:, 0].astype(np.int64) * nodes + ends[:, 1]
    order = np.argsort(keys)
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    first, second = ends[order[starts]].astype(np.int32).T
    shortest = np.minimum.reduceat(lengths[order], starts)
    return sparse.csr_array((shortest, (first, second)), shape=(nodes, nodes))
