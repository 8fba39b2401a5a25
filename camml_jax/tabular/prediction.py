"""Predicts the rows of new tasks with a trained run."""

import dataclasses
import logging
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pyarrow as pa

from camml_jax.data import class_key, tables
from camml_jax.runs.trained import Trained
from camml_jax.tabular import columns
from camml_jax.tabular.columns import Encoding
from camml_jax.tasks import Padded

_LEAST_ROWS = 64  # sizes are rounded up, so that few of them are compiled
_MOST_QUERIES = 4096  # at once
_log = logging.getLogger(__name__)


class Predictions(NamedTuple):
    """What `predict` returns, in the order of the query rows.

    Attributes:
        values: `[rows]`, numbers in the target's units, or the names of the likeliest classes.
        probabilities: `[rows, classes]`, or `None` if the target is a number.
        classes: The names of the columns of `probabilities`.
    """

    values: np.ndarray
    probabilities: np.ndarray | None = None
    classes: Sequence[str] = ()


def predict(run: Trained, support: Any, query: Any) -> Predictions:
    """Adapts a run of `camml-table` to a new task's rows, and predicts its other rows.

    Each table is the path of a CSV or Parquet file, a data frame, or a dict of columns. If both
    have the run's task column they may hold many tasks, and each adapts to its own support rows.

    Args:
        run: From `camml_jax.fit` or `camml_jax.load`.
        support: Any number of rows, with the columns that the run reads, and the target.
        query: The rows to predict. They never affect each other, and their target is not read.

    Returns:
        A prediction for each query row.

    Raises:
        ValueError: A column is missing, a cell cannot be read, the support set has a class that
            the run does not know, or a query's task has no support row.
    """
    encoding, query = encoding_of(run), read(run, query, "query")
    support, target = read(run, support, "support"), encoding.target
    targets = target.read(support)
    support_tasks, query_tasks = _matched(support, query, run.plan.problem.task_column)
    if skipped := np.isnan(targets).sum():
        _log.warning("Leaving out %d support rows that have no target.", skipped)
    support_rows = _grouped(np.where(np.isnan(targets), -1, support_tasks))
    x, y, queries = _inputs(support, encoding), target.encode(targets), _inputs(query, encoding)

    learner: Any = run.recipe.learner
    assert run.recipe.predict
    adapt = jax.jit(lambda params, rows: learner.adapt(params, rows, run.plan.method.eval_steps))
    apply, outputs = jax.jit(run.recipe.predict), np.zeros((len(query), y.shape[1]))
    for task, rows in _grouped(query_tasks).items():
        if task not in support_rows:
            raise ValueError(
                f"{query.place(rows[0])}: this row's task has no row with a target in "
                f"{support.path}: add one"
            )
        given = _filled(support_rows[task])
        mask = np.float32(np.arange(len(given)) < len(support_rows[task]))
        padded = Padded(x[given], y[given].astype(np.float32), mask)  # type: ignore[arg-type]
        adapted = adapt(run.params, padded)
        for part in np.split(rows, range(_MOST_QUERIES, len(rows), _MOST_QUERIES)):
            outputs[part] = np.asarray(apply(adapted, padded, queries[_filled(part)]))[: len(part)]
    if not np.isfinite(outputs).all():
        raise FloatingPointError("adaptation diverged: look for huge numbers in the two tables")
    if isinstance(target, columns.Numbers):
        return Predictions(outputs[:, 0] * target.scale + target.mean)
    return Predictions(np.array(target.classes)[outputs.argmax(1)], outputs, target.classes)


def encoding_of(run: Trained) -> Encoding:
    if (kind := run.plan.problem.kind) != "table":
        raise ValueError(f"only camml-table runs predict the rows of a table, not a {kind} run")
    return Encoding.restored(run.shape["columns"])


def read(run: Trained, source: Any, role: str) -> tables.Table:
    """Reads a table in the role of `support` or `query`, with the columns that this needs."""
    if isinstance(source, tables.Table):
        return source
    encoding = encoding_of(run)
    names = [column.name for column in encoding.inputs]
    if role == "support":
        names.append(encoding.target.name)
    if isinstance(source, str | os.PathLike):
        return tables.read(source, names)

    from pyarrow import parquet  # slow to import

    # Through a file, so that its cells mean exactly what they would in one.
    with tempfile.TemporaryDirectory() as folder:
        parquet.write_table(pa.table(source), path := Path(folder, f"{role}.parquet"))
        table = dataclasses.replace(tables.read(path, []), path=Path(f"the {role} table"))
    for name in names:
        table.index(name)
    return table


def _inputs(table: tables.Table, encoding: Encoding) -> np.ndarray:
    values = [column.read(table) for column in encoding.inputs]
    for column, own in zip(encoding.inputs, values, strict=True):
        if isinstance(column, columns.Categories) and (own < 0).any():
            row = int(own.argmin())
            _log.warning(
                "%s: %r in the column %s was rare or absent in training, so it counts as %s.",
                table.place(row),
                table.cell(row, column.name)[:80],
                column.name,
                "any rare category" if column.has_rare else "the average category",
            )
    return encoding.encode(values)


def _matched(support: tables.Table, query: tables.Table, name: str) -> list[np.ndarray]:
    """Numbers the tasks of both tables alike. Rows that name none are one task."""
    keys = []
    for table in support, query:
        if class_key(name) in map(class_key, table.names):
            codes, tasks = table.categories(name)
            keys.append(np.array([*map(columns.key, tasks), ""])[codes])
        else:
            keys.append(np.full(len(table), ""))
    for named, other, table in (keys[0], keys[1], query), (keys[1], keys[0], support):
        if (other == "").all():
            if len(set(named) - {""}) > 1:
                raise ValueError(
                    f"{table.path} does not say which of several tasks its rows belong to: "
                    f"give it the column {name}"
                )
            return [np.zeros(len(own), int) for own in keys]
    return np.split(np.unique(np.concatenate(keys), return_inverse=True)[1], [len(support)])


def _grouped(tasks: np.ndarray) -> dict[int, np.ndarray]:
    order = np.argsort(tasks, kind="stable")
    names, starts = np.unique(tasks[order], return_index=True)
    return dict(zip(names.tolist(), np.split(order, starts[1:]), strict=True))


def _filled(rows: np.ndarray) -> np.ndarray:
    """Repeats rows up to the next size that is compiled."""
    size = _LEAST_ROWS
    while size < len(rows):
        size *= 4
    return np.resize(rows, size)
