"""camml-predict: labels images, or the nodes of a graph, from a few labelled ones.

    camml-predict --support=birds --query=new_photos > labels.csv

It needs no training: a pretrained model is downloaded the first time. With --workdir, it uses a
run of camml-classify instead. It prints CSV with the columns path, label and probability.
With a run of camml-table, both are tables, and it prints the query rows with a column prediction.
With --graph alone, it prints the id, label and probability of each node that has no label.
"""

import csv
import itertools
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

import camml_jax
from camml_experiments import cli
from camml_jax.runs import records

if TYPE_CHECKING:
    from camml_experiments.contact_sheet import Ranking
    from camml_jax.data.pictures import Entry
    from camml_jax.data.queries import Queries

_GROUPS = {
    "Images": ["support", "query"],
    "Nodes": ["graph"],
    "Output": ["top_k", "sheet"],
    "Model": ["transductive", "backbone", "image_size", "workdir"],
}
_ON_THE_SHEET = 3  # labels, at least
_log = logging.getLogger(__name__)


def as_text(cell: str) -> str:
    """Keeps a spreadsheet from running a name as a formula."""
    cell = cell.encode("utf-8", "backslashreplace").decode()  # a file's name may be any bytes
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _flags() -> flags.FlagValues:
    values = flags.FlagValues()
    for name, text in {
        "support": "A folder, zip or tar with a folder of images for each class.",
        "query": "The images to label: a folder, a zip, a tar or one image.",
        "graph": "An .npz graph, or a folder with nodes.csv and edges.csv, to label the rest of.",
        "sheet": "An .html file in which to show the images, the least certain first.",
        "backbone": "A DINOv2 or ViT, as hf:OWNER/MODEL or a folder. Default: DINOv2-small with "
        "registers.",
        "workdir": "A run of camml-classify or camml-table, to use in place of a pretrained model.",
    }.items():
        flags.DEFINE_string(name, None, text, values)
    flags.DEFINE_integer("top_k", 1, "How many labels to give each one.", 1, flag_values=values)
    flags.DEFINE_integer(
        "image_size",
        None,
        "The side of the images that the model sees. Default: its own.",
        1,
        flag_values=values,
    )
    flags.DEFINE_bool(
        "transductive",
        False,
        "Let the queries inform each other, which helps if they are many.",
        values,
    )
    return values


def _log_accuracy(held_out: Any) -> None:
    if count := len(held_out):
        message = "Leave-one-out accuracy on the support set: %.0f%% (%d of %d)"
        _log.info(message, 100 * held_out.mean(), held_out.sum(), count)
    else:
        _log.info("No leave-one-out accuracy: that needs two examples of a class.")


def _printer(heading: str, count: int) -> Callable[[str, "Ranking"], None]:
    """Prints the header of a CSV with `count` labels a row, and returns what prints a row."""
    ranks = ["", *(f"_{rank}" for rank in range(2, count + 1))]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(
        [heading, *(name + rank for rank in ranks for name in ("label", "probability"))]
    )

    def row(name: str, ranking: "Ranking") -> None:
        pairs = [(as_text(label), f"{share:.4f}") for label, share in ranking[:count]]
        writer.writerow([as_text(name), *itertools.chain(*pairs)])

    return row


def _label_graph(values: flags.FlagValues) -> None:
    for name in values:
        if values[name].present and name not in ("graph", "top_k"):
            raise ValueError(f"--{name} cannot act beside --graph: leave it out")
    _log.info("Embedding the nodes of %s.", values.graph)
    from camml_jax.data import graphs
    from camml_jax.pretrained.labelling import ranked
    from camml_jax.problems.node_labelling import label_nodes
    from camml_jax.runs import runtime

    runtime.start()
    found = label_nodes(graph := graphs.load(values.graph))
    _log_accuracy(found.held_out)
    row = _printer("id", min(values.top_k, len(found.classes)))
    for node, shares in zip(found.nodes, found.probabilities, strict=True):
        row(
            graph.ids[node] if graph.ids else str(node), ranked(shares, found.classes, values.top_k)
        )


def _by_a_run(values: flags.FlagValues, queries: "Queries") -> Iterator[tuple["Entry", "Ranking"]]:
    from camml_jax.data import images

    support = sorted(images.folder_entries(Path(values.support)), key=lambda entry: entry[:2])
    entries = list(queries)
    labels, probabilities = camml_jax.load(Path(values.workdir).expanduser()).classify(
        support, [entry.label for entry in support], entries
    )
    for entry, label, probability in zip(entries, labels, probabilities, strict=True):
        yield entry, [(label, float(probability))]


def _by_a_backbone(
    values: flags.FlagValues, queries: "Queries"
) -> Iterator[tuple["Entry", "Ranking"]]:
    from camml_jax.pretrained import DEFAULT, labelling

    labeller = labelling.Labeller(
        values.support, values.backbone or DEFAULT, values.image_size or 0
    )
    _log_accuracy(labeller.classifier.held_out)
    shown = max(values.top_k, _ON_THE_SHEET)
    for entry, probabilities in labeller.label(queries, values.transductive):
        yield entry, labelling.ranked(probabilities, labeller.classes, shown)


def main(argv: Sequence[str]) -> None:
    cli.parse(values := _flags(), argv, __doc__, groups=_GROUPS)
    if values.graph:
        return _label_graph(values)
    for name in "support", "query":
        if not values[name].value:
            raise ValueError(f"--{name} is required")
    for name in "top_k", "transductive", "backbone", "image_size":
        if values.workdir and values[name].value != values[name].default:
            raise ValueError(f"--{name} is for a pretrained model: leave out it or --workdir")

    workdir = Path(values.workdir).expanduser() if values.workdir else None
    if workdir and (records.read_settings(workdir) or {}).get("kind") == "table":
        if values.sheet:
            raise ValueError("--sheet is for images, and this run is of a table: leave it out")
        from camml_experiments import predict_table

        return predict_table.write(workdir, values.support, values.query, as_text)

    from camml_experiments.contact_sheet import ContactSheet
    from camml_jax.data.queries import Queries
    from camml_jax.runs import runtime

    sheet = ContactSheet(Path(values.sheet).expanduser()) if values.sheet else None
    queries = Queries(values.query)
    runtime.start()
    labelled = (_by_a_run if values.workdir else _by_a_backbone)(values, queries)
    first = next(labelled)  # so that a fault in the input leaves nothing on stdout
    row = _printer("path", min(values.top_k, len(first[1])))
    for entry, ranking in itertools.chain([first], labelled):
        row(entry.name, ranking)
        if sheet:
            sheet.add(entry, ranking)
    if sheet:
        sheet.write()


run = cli.binary(main)
