"""Turns a table's columns into numbers, by statistics of its training rows alone."""

import dataclasses
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from camml_jax.data import class_key, numerals
from camml_jax.data.tables import GAPS, Table

MOST_CATEGORIES = 100
_LEAST_ROWS = 3  # of a category
_FEW_NUMBERS = 12  # so few, among words, are categories such as 1, 2 and 3+
_COPY = 0.9999  # a correlation with the target
_NO_CLASS = GAPS - {"None", "none", "NONE"}  # as beside `mild` and `severe`
_LEDGER_NEGATIVE = r"\([\d.,]+\)|[\d.,]+-"
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Numbers:
    """A column that is standardised. A gap becomes the mean.

    Attributes:
        name: The column.
        mean: Its mean.
        scale: Its standard deviation.
        gaps: The share of gaps. If there are any, a second input marks them.
    """

    name: str
    mean: float
    scale: float
    gaps: float = 0.0

    @property
    def width(self) -> int:
        return 2 if self.gaps else 1

    def read(self, table: Table) -> np.ndarray:
        """Returns `[rows]` numbers, with NaN for a gap."""
        return table.numbers([self.name], gaps=True)[:, 0]

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Turns what `read` returned into `[rows, width]`."""
        scaled = np.nan_to_num((values - self.mean) / self.scale)
        return np.stack([scaled, np.isnan(values) - self.gaps][: self.width], 1)


@dataclasses.dataclass(frozen=True)
class Categories:
    """A column with a centred indicator for each common category. A gap is a category too.

    Attributes:
        name: The column.
        categories: The common ones.
        shares: The share of the rows that each has.
        has_rare: Whether the rare ones are a group that unseen ones can join. If not, they count
            as the average category.
    """

    name: str
    categories: list[str]
    shares: list[float]
    has_rare: bool

    @property
    def width(self) -> int:
        return len(self.categories)

    def read(self, table: Table) -> np.ndarray:
        """Returns `[rows]` indices into `categories`, with -1 for any other."""
        codes, names = table.categories(self.name)
        return _positions([*names, ""], self.categories)[codes]

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Turns what `read` returned into `[rows, width]`."""
        centred = np.eye(self.width + 1, self.width) - self.shares
        if not self.has_rare:
            centred[-1] = 0
        return centred[values]


@dataclasses.dataclass(frozen=True)
class Classes:
    """A target that is one of several classes.

    Attributes:
        name: The column.
        classes: Their names.
    """

    name: str
    classes: list[str]

    def read(self, table: Table) -> np.ndarray:
        """Returns `[rows]` indices into `classes`, with NaN for a gap."""
        codes, names = table.categories(self.name, _NO_CLASS)
        positions = _positions(names, self.classes)
        if (positions < 0).any():
            row = int(np.argmax(codes == positions.argmin()))
            raise ValueError(
                f"{table.place(row)}: the run knows no class {table.cell(row, self.name)!r}: "
                "correct it, or train on a table that has it"
            )
        return np.append(positions, np.nan)[codes]

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Turns what `read` returned into one-hot labels `[rows, classes]`."""
        return (values[:, None] == np.arange(len(self.classes))).astype(np.float32)


Input = Numbers | Categories
Target = Numbers | Classes


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How the rows of a table become a model's inputs and targets."""

    inputs: list[Input]
    target: Target

    @property
    def width(self) -> int:
        return 1 + sum(column.width for column in self.inputs)

    def encode(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """Turns what each of `inputs` read into `float32 [rows, width]`, starting with a 1."""
        parts = [c.encode(x).astype(np.float32) for c, x in zip(self.inputs, values, strict=True)]
        return np.hstack([np.ones((len(parts[0]), 1), np.float32), *parts])

    def stored(self) -> list[dict[str, Any]]:
        """Returns the columns as JSON holds them, with the target last."""
        return [{"kind": type(c).__name__, **vars(c)} for c in (*self.inputs, self.target)]

    @classmethod
    def restored(cls, stored: Sequence[Mapping[str, Any]]) -> "Encoding":
        """Undoes `stored`."""
        kinds: dict[str, Any] = {kind.__name__: kind for kind in (Numbers, Categories, Classes)}
        *inputs, target = (
            kinds[own["kind"]](**{key: x for key, x in own.items() if key != "kind"})
            for own in stored
        )
        return cls(inputs, target)


def key(name: str) -> str:
    """Returns the form in which a category or a task is known again in another table."""
    return re.sub(r"^([-+]?\d+)[.,]0{1,2}$", r"\1", class_key(name))


def _positions(names: Sequence[str], known: Sequence[str]) -> np.ndarray:
    positions = {key(name): position for position, name in enumerate(known)}
    return np.array([positions.get(key(name), -1) for name in names], int)


def _numeric(table: Table, name: str) -> np.ndarray:
    """Which cells are meant as numbers. With `(3)` among them, it is refused and not a category."""
    cells = table.texts.take(table.codes[:, table.index(name)])
    return table.is_numeric(name) | numerals.matches(cells, _LEDGER_NEGATIVE)


def _is_mostly_numeric(table: Table, name: str) -> bool:
    return 2 * _numeric(table, name).sum() > (~table.gaps(name)).sum()


def _distinct(values: np.ndarray) -> int:
    return len(np.unique(values))


def _standardised(name: str, values: np.ndarray) -> Numbers:
    known = np.sort(values[~np.isnan(values)])  # sorted, so that the rows' order changes nothing
    mean, scale = float(known.mean()), float(known.std()) if known[0] < known[-1] else 1.0
    return Numbers(name, mean, scale, float(np.isnan(values).mean()))


def fit_target(table: Table, name: str, kind: str, training: np.ndarray) -> Target:
    """Returns the target, given its `kind`, which may be `auto`, and a mask of training rows."""
    if table.gaps(name).all():
        raise ValueError(f"{table.path} has no row with a value in the column {name}: add some")
    if kind == "number" or (kind == "auto" and _is_mostly_numeric(table, name)):
        values = table.numbers([name], gaps=True)[:, 0]
        known = ~np.isnan(values)
        if _distinct(values[known & training]) < 2:
            raise ValueError(
                f"the target {name} does not vary in the training tasks: choose another"
            )
        if kind == "number" or _distinct(values[known]) > 2:
            return _standardised(name, values[known & training])
    classes = table.categories(name, _NO_CLASS)[1]
    if not 2 <= len(classes) <= MOST_CATEGORIES:
        raise ValueError(
            f"the target {name} needs 2 to {MOST_CATEGORIES} classes, and has {len(classes)}: "
            "choose another column or, if it holds amounts, write them as plain numbers"
        )
    return Classes(name, classes)


def fit_inputs(
    table: Table,
    names: Sequence[str],
    categorical: Collection[str],
    tasks: np.ndarray,
    targets: np.ndarray,
) -> list[Input]:
    """Returns the columns that a model may read, and logs why it leaves out the others.

    Args:
        table: The table.
        names: The columns to consider.
        categorical: Those that hold categories, even if they are written as numbers.
        tasks: `[rows]`, the task of each training row, and -1 for every other row.
        targets: `[rows]`, as the target's `read` returns them.
    """
    inputs: list[Input] = []
    for name in names:
        if name not in categorical and _holds_numbers(table, name):
            column = _numbers(table, name, tasks >= 0, targets)
        else:
            column = _categories(table, name, tasks, targets)
        if isinstance(column, str):
            _log.warning("Leaving out the column %s, which %s.", name, column)
        else:
            inputs.append(column)
    return inputs


def _holds_numbers(table: Table, name: str) -> bool:
    numeric = _numeric(table, name)
    if (numeric | table.gaps(name)).all():
        return True
    cells = table.codes[numeric, table.index(name)]
    return _is_mostly_numeric(table, name) and _distinct(cells) > _FEW_NUMBERS


def _numbers(table: Table, name: str, training: np.ndarray, targets: np.ndarray) -> Input | str:
    """Returns a column, or the reason to leave it out."""
    whole = table.numbers([name], gaps=True)[:, 0]
    values, targets = whole[training], targets[training]
    if _distinct(values) < 2:
        return "does not vary in the training tasks"
    # In a table that is sorted by its target, the rows' numbers would give that away.
    if np.ptp(whole) < 2 * len(whole) == 2 * _distinct(whole) and not (whole % 1).any():
        return "numbers the rows"
    known = ~np.isnan(values)
    if _copies(values[known], targets[known], ordered=True):
        return "gives the target away"
    return _standardised(name, values)


def _categories(table: Table, name: str, tasks: np.ndarray, targets: np.ndarray) -> Input | str:
    """Returns a column, or the reason to leave it out."""
    if _distinct(table.codes[:, table.index(name)]) > max(len(table) / 2, MOST_CATEGORIES):
        return "has another text in most rows"
    codes, names = table.categories(name)
    names = [*names, ""]
    codes, targets, tasks = (x[tasks >= 0] for x in (codes % len(names), targets, tasks))
    if _distinct(codes) < 2:
        return "does not vary in the training tasks"
    if _copies(codes, targets, ordered=False):
        return "gives the target away"
    rows = np.bincount(codes, minlength=len(names))
    pairs = np.unique(tasks.astype(np.int64) * len(names) + codes)
    is_common = (np.bincount(pairs % len(names), minlength=len(names)) > 1) & (rows >= _LEAST_ROWS)
    order = np.argsort(-rows, kind="stable")
    common = order[is_common[order]][:MOST_CATEGORIES]
    if not len(common):
        return "has no category that recurs in several training tasks"
    has_rare = bool(len(codes) - rows[common].sum() >= _LEAST_ROWS)
    shares = rows[common] / len(codes)
    return Categories(name, [names[code] for code in common], shares.tolist(), has_rare)


def _copies(values: np.ndarray, targets: np.ndarray, ordered: bool) -> bool:
    """Whether a column is the target under other names, or a rising or falling function of it."""
    first, second = (np.unique(x, return_inverse=True)[1] for x in (values, targets))
    if len(values) < 20 or not first.any() or not second.any():
        return False
    levels = second.max() + 1
    is_renamed = first.max() + 1 == levels == _distinct(first * levels + second)
    if is_renamed and levels < len(values) / 2:
        return True
    return ordered and abs(np.corrcoef(first, second)[0, 1]) > _COPY
