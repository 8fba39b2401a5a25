"""Reads a table as a run's data: its split, its encoding, its episodes and its linear models."""

import dataclasses
import functools
import hashlib
import logging
import math
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from camml_jax.data import tables
from camml_jax.meta import Task
from camml_jax.runs import evaluation
from camml_jax.runs.problem import ACCURACY, MSE, Data
from camml_jax.tabular import columns, inference, mixed
from camml_jax.tabular.columns import Encoding
from camml_jax.tabular.episodes import RowEpisodes
from camml_jax.tabular.mixed import Linear, Rows

if TYPE_CHECKING:
    from camml_jax.problems.table import Table

_HELD_OUT = 0.2  # of the tasks, for validation and again for the test
_LEAST_TASKS = 2  # in each split
_QUERIES = {"val": 64, "test": 500}
_MOST_INPUTS = 2000
_MOST_WEIGHTS = 20_000
_MOST_CELLS = 2**29
_SHRINKAGES = 4.0, 1.0, 0.1
_TRIAL_EPISODES = 1000
_MARGIN = 0.1  # with one validation task
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Wary:
    """A `Metric` that ignores small gains, which on a few validation tasks are mostly luck.

    Attributes:
        name: `mse` or `accuracy`.
        higher_is_better: Its direction.
        margin: The share of the error that a score must remove to beat another.
    """

    name: str
    higher_is_better: bool
    margin: float

    def beats(self, score: float, other: float) -> bool:
        if self.higher_is_better:
            return 1 - score < (1 - other) * (1 - 2 * self.margin)  # counts of errors are noisier
        return score < other * (1 - self.margin)


class Fitted(NamedTuple):
    """What a run learns from its table before meta-training, and stores as its `shape`.

    Attributes:
        encoding: How rows become numbers.
        mixed: The mixed linear model.
        pooled: The linear model without task effects.
        seen: The keys of the training and validation tasks.
        val_tasks: How many validation tasks are scored.
    """

    encoding: Encoding
    mixed: Linear
    pooled: Linear
    seen: list[str]
    val_tasks: int

    @property
    def metric(self) -> Wary:
        plain = MSE if isinstance(self.encoding.target, columns.Numbers) else ACCURACY
        return Wary(*plain, margin=_MARGIN / math.sqrt(self.val_tasks))

    @property
    def scale(self) -> float:
        """The unit of the encoded target."""
        target = self.encoding.target
        return target.scale if isinstance(target, columns.Numbers) else 1.0

    def stored(self) -> dict[str, Any]:
        return {
            "columns": self.encoding.stored(),
            "mixed": self.mixed.stored(),
            "pooled": self.pooled.stored(),
            "seen": self.seen,
            "val_tasks": self.val_tasks,
        }

    @classmethod
    def restored(cls, shape: Mapping[str, Any]) -> "Fitted":
        linear = Linear.restored(shape["mixed"]), Linear.restored(shape["pooled"])
        return cls(Encoding.restored(shape["columns"]), *linear, shape["seen"], shape["val_tasks"])


class _Task(NamedTuple):
    name: str
    rows: Rows
    digests: np.ndarray


def read(problem: "Table") -> Data:
    """Splits a table's tasks, and fits the encoding and the linear models on the training ones."""
    table = tables.read(problem.data, [problem.task_column, problem.target_column])
    codes, names = _task_codes(table, problem)
    held_out = max(round(_HELD_OUT * len(names)), _LEAST_TASKS)
    if len(names) < 3 * _LEAST_TASKS or len(names) == len(table):
        raise ValueError(
            f"the column {problem.task_column} names {len(names)} tasks in {len(table)} rows: "
            f"choose a --task_column with at least {3 * _LEAST_TASKS} tasks of several rows"
        )
    encoding = _encoding(table, problem, np.where(codes >= 2 * held_out, codes, -1))
    tasks = _tasks(table, encoding, codes, names)
    splits = {
        "train": tasks[2 * held_out :],
        "val": tasks[held_out : 2 * held_out],
        "test": tasks[:held_out],
    }
    episodes = {split: _episodes(own, split, problem) for split, own in splits.items()}

    _log.info("Fitting the pooled and the mixed linear model.")
    training = [task.rows for task in splits["train"] if len(task.digests)]
    candidates = [mixed.mixed(training, shrinkage) for shrinkage in _SHRINKAGES]
    seen = [columns.key(name) for name in names[held_out:]]
    linear = _best(candidates, episodes["val"]), mixed.pooled(training)
    fitted = Fitted(encoding, *linear, seen, len(episodes["val"].sizes))
    return _data(problem, fitted.stored(), splits, episodes)


def read_test(problem: "Table", shape: Mapping[str, Any]) -> Data:
    """Returns all the tasks of a table that a run has not seen, in the run's own encoding."""
    encoding, seen = Encoding.restored(shape["columns"]), {*shape["seen"]}
    table = tables.read(problem.data, [problem.task_column, problem.target_column])
    tasks = _tasks(table, encoding, *_task_codes(table, problem))
    new = [task for task in tasks if columns.key(task.name) not in seen]
    if len(new) < _LEAST_TASKS:
        raise ValueError(
            f"the run has seen all but {len(new)} of the tasks of {table.path}: test on others, or "
            "rename new tasks that share their names"
        )
    return _data(problem, shape, {"test": new}, {"test": _episodes(new, "test", problem)})


def _data(
    problem: "Table",
    shape: Mapping[str, Any],
    splits: Mapping[str, Sequence[_Task]],
    episodes: Mapping[str, RowEpisodes],
) -> Data:
    fitted = Fitted.restored(shape)

    def score(model: Linear, task: Task) -> Array:
        return inference.linear_scores(model, task, fitted.scale)[fitted.metric.name]

    classes = {
        split: {task.name: task.digests for task in tasks if len(task.digests)}
        for split, tasks in splits.items()
    }
    baselines = {
        "mixed linear model": functools.partial(score, fitted.mixed),
        "pooled linear model": functools.partial(score, fitted.pooled),
    }
    return Data(episodes, shape, classes, problem.data, baselines=baselines)


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _task_codes(table: tables.Table, problem: "Table") -> tuple[np.ndarray, list[str]]:
    """Numbers the tasks in a random order that only their names and the split's seed decide."""
    codes, names = table.categories(problem.task_column)
    hashes = [_hash(f"{problem.split_seed} {columns.key(name)}") for name in names]
    order = np.argsort(np.array(hashes, np.uint64))
    return np.append(np.argsort(order), -1)[codes], [names[i] for i in order]


def _named(table: tables.Table, names: Collection[str]) -> set[str]:
    return {table.names[table.index(name)] for name in names}


def _encoding(table: tables.Table, problem: "Table", tasks: np.ndarray) -> Encoding:
    """Fits the columns on the rows whose entry in `tasks` is not -1."""
    roles = _named(table, [problem.task_column, problem.target_column])
    ignored, categorical = _named(table, problem.ignored), _named(table, problem.categorical)
    if len(roles) < 2 or roles & (ignored | categorical) or ignored & categorical:
        raise ValueError(
            "a column is named twice among --task_column, --target_column, --ignore_columns and "
            "--category_columns: give each column one role"
        )
    target = columns.fit_target(table, problem.target_column, problem.target_type, tasks >= 0)
    targets = target.read(table)
    names = [name for name in table.names if name not in roles | ignored]
    tasks = np.where(np.isnan(targets), -1, tasks)
    encoding = Encoding(columns.fit_inputs(table, names, categorical, tasks, targets), target)
    if not encoding.inputs:
        raise ValueError(f"{table.path} has no column left to predict {target.name} from: add one")

    outputs = len(target.classes) if isinstance(target, columns.Classes) else 1
    if encoding.width > (most := min(_MOST_INPUTS, _MOST_WEIGHTS // outputs)):
        raise ValueError(
            f"the columns make {encoding.width} inputs, and the limit is {most}: "
            "leave some out with --ignore_columns"
        )
    texts = [column.name for column in encoding.inputs if isinstance(column, columns.Categories)]
    _log.info(
        "Predicting %s, as %s, from %d columns%s.",
        target.name,
        f"one of {outputs} classes" if outputs > 1 else "a number",
        len(encoding.inputs),
        f" (categories: {', '.join(texts)})" if texts else "",
    )
    return encoding


def _tasks(
    table: tables.Table, encoding: Encoding, codes: np.ndarray, names: Sequence[str]
) -> list[_Task]:
    """Encodes each task's rows, in a random order that does not depend on the file's."""
    if len(table) * encoding.width > _MOST_CELLS:
        raise ValueError(
            f"{len(table):,} rows of {encoding.width} inputs pass the limit of {_MOST_CELLS:,} "
            "numbers: keep fewer rows of each task, or use --ignore_columns"
        )
    values = [column.read(table) for column in encoding.inputs]
    targets = encoding.target.read(table)
    # With the task's name, since the tasks of a survey or a design have many equal rows.
    digests = np.array([_hash(columns.key(name)) for name in names], np.uint64)[codes]
    for column in *values, targets:
        bits = (np.nan_to_num(column, nan=np.inf) + 0.0).view(np.uint64)
        digests = (digests ^ bits ^ (bits >> 32)) * 0x9E3779B97F4A7C15
        digests ^= digests >> 29

    rows = np.flatnonzero((codes >= 0) & ~np.isnan(targets))
    if skipped := len(table) - len(rows):
        _log.warning("Leaving out %d rows that have no task or no target.", skipped)
    rows = rows[np.lexsort((digests[rows], codes[rows]))]
    # Shuffled as well, or equal rows would stay side by side.
    rows = rows[np.lexsort((np.random.default_rng(0).random(len(rows)), codes[rows]))]
    ends = np.cumsum(np.bincount(codes[rows], minlength=len(names)))
    x = encoding.encode([column[rows] for column in values])
    y, digests = encoding.target.encode(targets[rows]).astype(np.float32), digests[rows]
    spans = map(slice, [0, *ends], ends)
    return [_Task(name, (x[s], y[s]), digests[s]) for name, s in zip(names, spans, strict=False)]


def _episodes(tasks: Sequence[_Task], split: str, problem: "Table") -> RowEpisodes:
    shots = problem.shots
    usable = [task.rows for task in tasks if len(task.digests) > shots]
    if len(usable) < _LEAST_TASKS:
        most = sorted(len(task.digests) for task in tasks)[-_LEAST_TASKS] - 1
        raise ValueError(
            f"--shots={shots} needs tasks of {shots + 1} rows or more, and the {split} split has "
            f"{len(usable)}: "
            + (f"lower --shots to {most}" if most > 0 else "add rows to its tasks")
        )
    if short := len(tasks) - len(usable):
        fate = "serve only the linear models" if split == "train" else "are not scored"
        _log.warning(
            "%d of the %d %s tasks have at most %d rows, and %s.",
            short,
            len(tasks),
            split,
            shots,
            fate,
        )
    return RowEpisodes.of(usable, shots, _QUERIES.get(split, problem.queries), split == "test")


def _best(candidates: Sequence[Linear], episodes: RowEpisodes) -> Linear:
    """Returns the model with the least squared error or cross-entropy on validation tasks."""

    @jax.jit
    def loss(model: Linear, episodes: RowEpisodes, staged: Any) -> Array:
        def one(entry: Any) -> Array:
            scores = inference.linear_scores(model, episodes.draw(entry), 1.0)
            return scores.get("mse", scores["loss"])

        return lax.map(one, staged).mean()

    staged = evaluation.held_out(episodes, "val", 0, _TRIAL_EPISODES)
    return min(candidates, key=lambda model: float(loss(model, episodes, staged)))
