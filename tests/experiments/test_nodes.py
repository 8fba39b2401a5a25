"""`camml-predict --graph`."""

import csv
import io
import re

import pytest

from camml_experiments import predict
from tests.samples import graph_tables


def with_labels(folder, kept):
    """Leaves the labels of the nodes whose numbers in their ring match `kept`."""
    nodes = graph_tables(folder, classes=3) / "nodes.csv"
    text = re.sub(rf"(né \d-(?!{kept})\d,)class \d", r"\1", nodes.read_text("utf-8"))
    nodes.write_text(text.replace("class 2", "=1+1"), "utf-8")
    return f"--graph={folder}"


def test_the_rest_of_a_graph_is_labelled_by_id(tmp_path, capsys):
    predict.main(["predict", with_labels(tmp_path, "0"), "--top_k=2"])
    rows = {row["id"]: row for row in csv.DictReader(io.StringIO(capsys.readouterr().out))}
    assert len(rows) == 3 * 7 + 1 and "né 0-0" not in rows and rows.pop("007")
    for name, row in rows.items():
        assert row["label"] == {"0": "class 0", "1": "class 1", "2": "'=1+1"}[name[3]]
        assert 1 >= float(row["probability"]) > 0.5 > float(row["probability_2"])


@pytest.mark.parametrize(
    ("kept", "flags", "message"),
    [("9", [], "two classes or more"), ("0", ["--sheet=a.html"], "--sheet cannot act")],
)
def test_what_cannot_be_labelled_is_refused(tmp_path, kept, flags, message):
    with pytest.raises(ValueError, match=message):
        predict.main(["predict", with_labels(tmp_path, kept), *flags])
