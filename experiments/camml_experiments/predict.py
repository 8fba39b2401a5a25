"""camml-predict: labels images from a few labelled ones, with a run of camml-classify.

Prints CSV with the columns path, label and probability.
"""

import csv
import sys
from collections.abc import Sequence
from pathlib import Path

from absl import flags

import camml_jax
from camml_experiments import cli


def as_text(cell: str) -> str:
    """Keeps a spreadsheet from running a name as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def main(argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    flags.DEFINE_string("workdir", None, "The folder of a trained run.", values)
    flags.DEFINE_string(
        "support", None, "A folder or zip with a folder of images for each class.", values
    )
    flags.DEFINE_string("query", None, "A folder or zip of images to label.", values)
    cli.parse(values, argv, __doc__)
    for name in "workdir", "support", "query":
        if not values[name].value:
            raise ValueError(f"--{name} is required")

    from camml_jax.data import images
    from camml_jax.runs import runtime

    support = sorted(images.folder_entries(Path(values.support)), key=lambda entry: entry[:2])
    queries = images.folder_entries(Path(values.query), labelled=False)
    runtime.start()
    labels, probabilities = camml_jax.load(values.workdir).classify(
        support, [entry.label for entry in support], queries
    )
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["path", "label", "probability"])
    for entry, label, probability in zip(queries, labels, probabilities, strict=True):
        writer.writerow([as_text(entry.name), as_text(label), f"{probability:.4f}"])


run = cli.binary(main)
