"""Cuts a text file into lines, and lines into cells."""

import csv
import gzip
import re
import zlib
from pathlib import Path
from typing import NamedTuple

import bs4
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

LARGEST_TEXT = 2**30


class Rows(NamedTuple):
    """Rows of any length.

    Attributes:
        cells: Every row's cells, end to end.
        widths: `[rows]`, how many cells each row has.
        lines: `[rows]`, the line on which each row begins, from 1.
    """

    cells: pa.Array
    widths: np.ndarray
    lines: np.ndarray


def read_lines(path: Path) -> pa.Array:
    """Returns the lines of a file in UTF-8, UTF-16 or Windows-1252, gzipped or not."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            data = file.read(LARGEST_TEXT + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is a broken gzip file, so copy it again: {error}") from None
    if len(data) > LARGEST_TEXT:
        raise ValueError(f"{path} is too large: the limit is {LARGEST_TEXT:,} bytes of text")
    text = bs4.UnicodeDammit(data, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    if "\0" in text:
        raise ValueError(f"{path} is not plain text: save it as CSV")
    text = text.replace("\xa0", " ").replace("\u202f", " ")
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "")
    return pc.split_pattern(pa.array([text]), "\n").flatten()


def split(path: Path, lines: pa.Array, delimiter: str, first: int = 0) -> Rows:
    """Splits `lines[first:]`. A space as the delimiter stands for any run of spaces and tabs."""
    lines = lines[first:]
    if delimiter == " ":
        lines = pc.ascii_trim_whitespace(lines)
        if pc.any(pc.ends_with(lines, "}")).as_py():  # NetworkX's attributes are one cell
            lines = pc.replace_substring_regex(lines, r'\s(\{[^"]+\})$', r' "\1"')
    if pc.any(pc.match_substring(lines, '"')).as_py():
        try:
            return _split_quoted(path, lines.to_pylist(), delimiter, first)
        except ValueError:
            if delimiter not in "\t ":  # between which a quotation mark may be plain text
                raise
    rows = (
        pc.ascii_split_whitespace(lines) if delimiter == " " else pc.split_pattern(lines, delimiter)
    )
    return Rows(rows.flatten(), np.diff(rows.offsets), first + 1 + np.arange(len(rows)))


def _split_quoted(path: Path, lines: list[str], delimiter: str, first: int) -> Rows:
    """Python's reader reports a quotation that is never closed, where Arrow's swallows the rest."""
    csv.field_size_limit(LARGEST_TEXT)
    if delimiter == " ":
        ready = (line.replace("\t", " ") + "\n" for line in lines)
    else:
        padding = re.compile(f'" +(?={re.escape(delimiter)}|$)')
        ready = (padding.sub('"', line) + "\n" for line in lines)
    reader = csv.reader(ready, delimiter=delimiter, skipinitialspace=True, strict=True)
    cells: list[str] = []
    widths, starts = [], [0]
    try:
        for row in reader:
            spanned = lines[starts[-1] : reader.line_num]
            # Two stray quotation marks make one valid cell of all the rows between them.
            if len(spanned) > 1 and all(s.count(delimiter) >= len(row) - 1 for s in spanned if s):
                raise csv.Error
            cells += row or [""]
            widths.append(len(row) or 1)
            starts.append(reader.line_num)
    except csv.Error:
        raise ValueError(
            f"{path}, line {first + starts[-1] + 1}: a quotation mark is not closed at the end "
            "of its cell; close it or remove it"
        ) from None
    return Rows(pa.array(cells, pa.string()), np.array(widths), first + 1 + np.array(starts[:-1]))
