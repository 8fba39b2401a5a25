"""The part of camml-predict that serves a run of camml-table."""

import csv
import re
import sys
from collections.abc import Callable
from pathlib import Path

import camml_jax
from camml_jax.data import class_key
from camml_jax.tabular import prediction

_SIGNED = re.compile(r"[-+][\d.,]+([eE][-+]?\d+)?")  # a number, and so no formula


def write(workdir: Path, support: str, query: str, as_text: Callable[[str], str]) -> None:
    """Prints the query rows as CSV, with their `prediction` and, for classes, its `probability`."""
    run = camml_jax.load(workdir)
    table = prediction.read(run, query, "query")
    values, probabilities, _ = prediction.predict(run, support, table)

    def safe(cell: str) -> str:
        return cell if _SIGNED.fullmatch(cell) else as_text(cell)

    if probabilities is None:
        added = {"prediction": [f"{value:.9g}" for value in values]}
    else:
        added = {
            "prediction": [safe(name) for name in values],
            "probability": [f"{share:.4f}" for share in probabilities.max(1)],
        }
    for name in table.names:
        if class_key(name) in added:
            raise ValueError(f"{table.path} already has a column {name}: rename it")

    texts = [safe(text) for text in table.texts.to_pylist()]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([*map(safe, table.names), *added])
    for codes, *own in zip(table.codes, *added.values(), strict=True):
        writer.writerow([*(texts[code] for code in codes), *own])
