"""Reads a table from CSV, TSV, space-separated text or Parquet, as people save them.

Every cell is text until it is asked for as a number or a category. Whatever is left out, other
than blank rows and columns, is logged.
"""

import csv
import dataclasses
import functools
import logging
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from camml_jax.data import class_key, delimited, files, numerals

_GAP_WORDS = r"? NA na N/A n/a #N/A <NA> NaN nan NAN NaT None none NONE Null null NULL \N"
GAPS = frozenset(["", *_GAP_WORDS.split()])
_DELIMITERS = "\t;,|"
_HEAD = 100  # lines in which the header and the delimiter are sought
_MOST_CELLS = 2**30
_ROW_NUMBERS = re.compile(r"Unnamed: 0(\.\d+)*|__index_level_0__")  # as pandas names them
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Table:
    """A table that stores each distinct cell once. Methods take a column's name or position.

    Attributes:
        path: The file.
        names: The columns. One without a name is called `column 3`, counting from 1.
        codes: `int32 [rows, columns]` indices into `texts`. Equal cells have equal codes.
        texts: The distinct cells, without spaces around them. The first is the empty cell.
        lines: `[rows]`, each row's line in the file, or its row in a Parquet file, from 1.
        delimiter: What separated the cells, or nothing for a Parquet file.
    """

    path: Path
    names: list[str]
    codes: np.ndarray
    texts: pa.Array
    lines: np.ndarray
    delimiter: str

    def __len__(self) -> int:
        return len(self.codes)

    def place(self, row: int) -> str:
        """Returns the file and line of a row, to begin a message with."""
        return f"{self.path}, {'line' if self.delimiter else 'row'} {self.lines[row]}"

    def index(self, column: str | int) -> int:
        """Returns a column's position. Case and spacing matter only to tell two names apart.

        Raises:
            ValueError: If no column has that name, or two do.
        """
        if not isinstance(column, str):
            return column
        found = [i for i, name in enumerate(self.names) if class_key(name) == class_key(column)]
        found = [i for i in found if self.names[i] == column] or found
        if len(found) > 1:
            raise ValueError(f"{self.path} has two columns called {column}: rename one")
        if not found:
            raise ValueError(f"{self.path} has no column {column}, only {_listed(self.names)}")
        return found[0]

    def cell(self, row: int, column: str | int) -> str:
        """Returns one cell's text."""
        return self.texts[self.codes[row, self.index(column)]].as_py()

    def text(self, column: str | int) -> list[str]:
        """Returns a column's cells."""
        return self.texts.take(self.codes[:, self.index(column)]).to_pylist()

    def gaps(self, column: str | int) -> np.ndarray:
        """Returns `bool [rows]`: which cells are empty, or spelled as one of `GAPS`."""
        return self._gaps[self.codes[:, self.index(column)]]

    def is_numeric(self, column: str | int) -> np.ndarray:
        """Returns `bool [rows]`: which cells are written as numbers, ambiguous ones included."""
        numbers, ambiguous = self._numbers
        codes = self.codes[:, self.index(column)]
        return ambiguous[codes] | ~np.isnan(numbers[codes])

    def numbers(
        self, columns: Sequence[str | int], *, gaps: bool = False, dtype: DTypeLike = np.float64
    ) -> np.ndarray:
        """Returns some columns as numbers, `[rows, len(columns)]`.

        Args:
            columns: The columns.
            gaps: Whether a gap becomes NaN. Otherwise it is an error.
            dtype: The result's type.

        Raises:
            ValueError: For the first cell that is not a number, could be read as two numbers, or
                is too large for `float32`.
        """
        indices = [self.index(column) for column in columns]
        (numbers, ambiguous), codes = self._numbers, self.codes[:, indices]
        sound = np.abs(numbers) <= np.finfo(np.float32).max
        accepted = (sound | self._gaps if gaps else sound)[codes]
        if accepted.all():
            return np.where(sound, numbers, np.nan).astype(dtype)[codes]
        row, i = divmod(int(accepted.argmin()), len(indices))
        if ambiguous[codes[row, i]]:
            fault = "may be a decimal or thousands; write numbers with a point, and ungrouped"
        elif np.isnan(numbers[codes[row, i]]):
            fault = "is not a number; correct it, or remove the column"
        else:
            fault = "is too large for float32; scale the column down"
        cell, name = self.cell(row, indices[i]), self.names[indices[i]]
        raise ValueError(f"{self.place(row)}: {cell[:80]!r} in the column {name} {fault}")

    def distinct(self, columns: Sequence[str | int]) -> tuple[np.ndarray, list[str]]:
        """Numbers the different cells of some columns together, as for the two ends of edges.

        Cells count exactly as written, so `007` and `7` differ, and `NA` is a name like any other.

        Returns:
            `int32 [rows, len(columns)]` indices, which are -1 for empty cells, and the texts that
            they index, in the order in which they first appear.
        """
        codes = self.codes[:, [self.index(column) for column in columns]]
        used = pc.unique(pa.array(codes.ravel())).to_numpy()
        used = used[used > 0]
        number = np.full(len(self.texts), -1, np.int32)
        number[used] = np.arange(len(used))
        return number[codes], self.texts.take(used).to_pylist()

    def categories(
        self, column: str | int, gaps: frozenset[str] = GAPS
    ) -> tuple[np.ndarray, list[str]]:
        """Reads a column of classes, in which `1` and `1.0` are one class.

        Args:
            column: The column.
            gaps: The cells that name no class.

        Returns:
            `[rows]` indices, which are -1 for gaps, and the sorted names that they index.

        Raises:
            ValueError: If two names differ only in case or spacing.
        """
        indices, texts = self.distinct([column])
        whole = {text: re.sub(r"^([-+]?\d+)[.,]0{1,2}$", r"\1", text) for text in texts}
        spelling: dict[str, str] = {}
        for text in sorted(text for text in texts if whole[text] not in gaps):
            other = spelling.setdefault(class_key(whole[text]), text)
            if whole[other] != whole[text]:
                raise ValueError(
                    f"{self.place(int((indices == texts.index(text)).argmax()))}: {text!r} and "
                    f"{other!r} may be one class or two; spell them alike, or further apart"
                )
        number = {whole[name]: i for i, name in enumerate(spelling.values())}
        numbers = np.array([*(number.get(whole[text], -1) for text in texts), -1])
        return numbers[indices[:, 0]], list(spelling.values())

    def headed(self) -> "Table":
        """Returns the table with its first row as the names of its columns."""
        names = self.texts.take(self.codes[0]).to_pylist()
        again = (self.codes == self.codes[0]).all(1)
        _report(self.path, "repeated headers", self.lines[again][1:])
        return _named(
            dataclasses.replace(self, codes=self.codes[~again], lines=self.lines[~again]), names
        )

    @functools.cached_property
    def _gaps(self) -> np.ndarray:
        return pc.is_in(self.texts, pa.array(GAPS)).to_numpy(zero_copy_only=False)

    @functools.cached_property
    def _numbers(self) -> tuple[np.ndarray, np.ndarray]:
        return numerals.parse(self.texts, expect_commas=self.delimiter == ";")


def read(path: str | os.PathLike, required: Sequence[str]) -> Table:
    """Reads a table that has a header.

    Args:
        path: A text file, gzipped if its name ends in `.gz`, or a `.parquet` file.
        required: Columns that it must have. The header is the first line with all of them, and
            any lines above it are a title.

    Raises:
        ValueError: If a column is missing, a quotation is not closed, or a row has more cells
            than the header or holds the totals of the others.
    """
    path = _existing(path)
    if path.suffix.lower() in (".parquet", ".pq"):
        table = _read_parquet(path)
    else:
        lines = delimited.read_lines(path)
        first, delimiter = _find_header(path, lines[:_HEAD].to_pylist(), required)
        _report(path, "lines above the header", np.flatnonzero(_filled(lines[:first])) + 1)
        table = _aligned(path, delimited.split(path, lines, delimiter, first), delimiter, True)
        table = table.headed()
    for name in required:
        table.index(name)
    _refuse_totals(table)
    return table


def read_rows(path: str | os.PathLike) -> Table:
    """Reads text that may have no header, such as a list of edges.

    Lines that begin with `#` or `%` are comments, unless they look like the other rows, as
    `#jax,#flax` does among rows of names. Rows shorter than the longest end in empty cells. If the
    first row turns out to be a header, call `Table.headed`.

    Args:
        path: A text file, gzipped if its name ends in `.gz`.

    Raises:
        ValueError: If the file has no rows, or a quotation is not closed.
    """
    lines = delimited.read_lines(path := _existing(path))
    comment = numerals.matches(lines, r"\s*[#%]([\s#%=*-].*)?")
    rows = _filled(lines) & ~comment
    doubtful = rows & numerals.matches(lines, r"\s*[#%].*")
    plain = np.flatnonzero(rows & ~doubtful if (rows & ~doubtful).any() else rows)
    if not len(plain):
        raise ValueError(f"{path} has no rows")
    head = lines.take(plain[:_HEAD]).to_pylist()
    delimiter = _find_delimiter(head)
    numbered = all(line.lstrip()[0].isdigit() for line in head[1:] or head)
    width = len(head[-1].split(delimiter.strip(" ") or None))
    for i in np.flatnonzero(doubtful):
        comment[i] = numbered or len(lines[i].as_py().split(delimiter.strip(" ") or None)) != width
    _report(path, "comments", np.flatnonzero(comment) + 1)
    lines = pc.if_else(comment, "", lines)
    return _aligned(path, delimited.split(path, lines, delimiter), delimiter, False)


def _existing(name: str | os.PathLike) -> Path:
    if (path := files.existing(name)).is_dir():
        raise ValueError(f"{name} is a folder: name the table's file")
    return path


def _filled(lines: pa.Array) -> np.ndarray:
    return pc.binary_length(pc.ascii_trim_whitespace(lines)).to_numpy() > 0


def _listed(items: Sequence[object]) -> str:
    return ", ".join(str(item)[:40] for item in items[:12]) + (", ..." if len(items) > 12 else "")


def _report(path: Path, what: str, lines: np.ndarray) -> None:
    if len(lines):
        _log.warning("%s: skipping %s (line %s)", path, what, _listed(lines.tolist()))


def _find_header(path: Path, head: list[str], required: Sequence[str]) -> tuple[int, str]:
    """Returns the header's position among the lines, and its delimiter."""
    csv.field_size_limit(delimited.LARGEST_TEXT)
    wanted, nearest = {*map(class_key, required)}, (0, next(filter(str.strip, head), ""))
    # Spaces come last, or the title `Edges from source to target` would be the header.
    for delimiters in _DELIMITERS, " ":
        for i, line in enumerate(head):
            splits = {
                d: next(csv.reader([line], delimiter=d, skipinitialspace=True)) for d in delimiters
            }
            delimiter = max(splits, key=lambda d: len(wanted & {*map(class_key, splits[d])}))
            count = len(wanted & {*map(class_key, splits[delimiter])})
            if count == len(wanted):
                return i, delimiter
            if count > nearest[0]:
                nearest = count, line
    if not nearest[1]:
        raise ValueError(f"{path} is empty")
    raise ValueError(
        f"{path} has no header row with the columns {' and '.join(required)}: "
        f"the nearest is {nearest[1][:200]!r}"
    )


def _find_delimiter(head: list[str]) -> str:
    bare = [re.sub(r'"[^"]*"|\{.*\}', "x", line).strip() for line in head]
    if any(" " in line for line in bare) and all(re.match(r"\d+\s+\d+(\s|$)", s) for s in bare):
        return " "  # whatever follows the two numbers, be it a tab or a decimal comma
    common = (d for d in _DELIMITERS if 2 * sum(d in line for line in bare) > len(bare))
    return next(common, " ")


def _encoded(cells: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Returns each cell's code and the distinct texts, of which the first is empty."""
    raw = cells.dictionary_encode()
    trimmed = pc.utf8_trim_whitespace(raw.dictionary)
    foreign = pc.invert(pc.string_is_ascii(trimmed))
    # Not by Arrow, of which some versions decompose accents when asked to compose them.
    composed = [unicodedata.normalize("NFC", text) for text in trimmed.filter(foreign).to_pylist()]
    trimmed = pc.replace_with_mask(trimmed, foreign, pa.array(composed, cells.type))
    texts = pa.concat_arrays([pa.array([""], cells.type), trimmed]).dictionary_encode()
    return texts.indices.to_numpy()[1:][raw.indices.to_numpy()], texts.dictionary


def _aligned(path: Path, rows: delimited.Rows, delimiter: str, has_header: bool) -> Table:
    """Lays rows of any length out in columns, without the blank rows."""
    (flat, texts), widths = _encoded(rows.cells), rows.widths
    starts = np.cumsum(widths) - widths
    kept = np.maximum.reduceat(flat, starts) > 0
    width = int(widths[0] if has_header else widths[kept].max(initial=0))
    if has_header:
        short = np.flatnonzero(kept & (widths < width))
        comments = short[numerals.matches(texts.take(flat[starts[short]]), "(?s)#.*")]
        _report(path, "comments", rows.lines[comments])
        kept[comments] = False
    if not kept.any():
        raise ValueError(f"{path} has no rows")
    if int(kept.sum()) * width > _MOST_CELLS:
        raise ValueError(f"{path} is too large: the limit is {_MOST_CELLS:,} cells")
    for row in np.flatnonzero(kept & (widths > width)):
        if flat[starts[row] + width : starts[row] + widths[row]].any():
            raise ValueError(
                f"{path}, line {rows.lines[row]} has {widths[row]} cells, but the header has "
                f"{width}: name every column, and put quotes around a cell that holds {delimiter!r}"
            )
    lengths = np.where(kept, np.minimum(widths, width), 0)
    taken = np.repeat(
        np.resize([True, False], 2 * len(kept)), np.c_[lengths, widths - lengths].ravel()
    )
    codes = np.zeros((kept.sum(), width), np.int32)
    codes[np.arange(width) < lengths[kept, None]] = flat[taken]
    table = Table(path, [], codes, texts, rows.lines[kept], delimiter)
    return table if has_header else _named(table, [""] * width, find_row_numbers=False)


def _named(table: Table, header: list[str], find_row_numbers: bool = True) -> Table:
    """Names the columns, and leaves out nameless ones that are blank or number the rows."""
    names = {}
    for i, name in enumerate(header):
        nameless = not name or re.fullmatch(r"Unnamed: \d+", name)
        if nameless and not table.codes[:, i].any():
            continue
        suspect = find_row_numbers and (_ROW_NUMBERS.fullmatch(name) or (nameless and i == 0))
        if suspect and numerals.matches(table.texts.take(table.codes[:, i]), r"\d+").all():
            _log.warning("%s: skipping column %d, which numbers the rows", table.path, i + 1)
            continue
        names[i] = name or f"column {i + 1}"
    codes = table.codes if len(names) == len(header) else table.codes[:, list(names)]
    return dataclasses.replace(table, names=list(names.values()), codes=codes)


def _refuse_totals(table: Table) -> None:
    last = table.texts.take(table.codes[-1:].ravel())
    if len(table) > 1 and numerals.matches(last, r"(?i)((grand )?totals?|sum):?").any():
        numbers = np.nan_to_num(table._numbers[0])[table.codes]
        if (np.isclose(numbers[:-1].sum(0), numbers[-1], rtol=1e-3) & (numbers[-1] != 0)).any():
            raise ValueError(f"{table.place(-1)} holds the totals of the other rows: remove it")


def _read_parquet(path: Path) -> Table:
    from pyarrow import parquet  # slow to import

    try:
        with parquet.ParquetFile(path) as file:
            if file.metadata.num_rows * file.metadata.num_columns > _MOST_CELLS:
                raise ValueError(f"{path} is too large: the limit is {_MOST_CELLS:,} cells")
            stored = file.read()
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} is not a sound Parquet file: {error}") from None
    columns = []
    for name, column in zip(stored.column_names, stored.columns, strict=True):
        try:
            columns.append(column.cast(pa.large_string()).fill_null("").combine_chunks())
        except pa.ArrowException:
            raise ValueError(
                f"{path}: the column {name} holds {column.type}; give each number or text a column"
            ) from None
    if not stored.num_rows:
        raise ValueError(f"{path} has no rows")
    flat, texts = _encoded(pa.concat_arrays(columns))
    codes, lines = flat.reshape(len(columns), -1).T, np.arange(stored.num_rows) + 1
    return _named(Table(path, [], codes, texts, lines, ""), stored.column_names)
