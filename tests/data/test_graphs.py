import numpy as np
import pytest

from camml_jax.data import graphs
from tests.samples import graph_tables


def rewrite(folder, change, names=("nodes", "edges")):
    for name in names:
        path = folder / f"{name}.csv"
        path.write_bytes(change(path.read_text("utf-8")).encode())


def assert_same(found, expected):
    assert found.names == expected.names
    np.testing.assert_array_equal(found.labels, expected.labels)
    assert (
        (found.adjacency != expected.adjacency).nnz
        == (found.features != expected.features).nnz
        == 0
    )


def test_tables_and_npz_agree(tmp_path):
    graph = graphs.load(str(graph_tables(tmp_path)))
    assert graph.adjacency.sum(1).tolist() == [2] * 48 + [0]
    assert graph.labels.tolist() == [*np.arange(48) // 8, -1]
    assert graph.features.toarray()[1].tolist() == [1.5, 0.25, 0, 0, 0, 0]
    senders, receivers = graph.adjacency.nonzero()
    features = {
        f"features_{part}": getattr(graph.features, part)
        for part in ("data", "indices", "indptr", "shape")
    }
    np.savez(
        tmp_path / "g.npz",
        senders=senders,
        receivers=receivers,
        labels=graph.labels,
        class_names=graph.names,
        **features,
    )
    assert_same(graphs.load(str(tmp_path / "g.npz")), graph)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: text.replace(",", "\t"),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "A title\n\n" + text.replace("\n", "\n,,\n\n"),
        lambda text: text.replace("id,label", "ID, Label").replace(
            "source,target", "Source,TARGET"
        ),
        lambda text: "\n".join('"' + line.replace(",", '","') + '",' for line in text.splitlines()),
        lambda text: text.replace(" ", "\xa0", 4),
        lambda text: text.replace("é", "e\u0301", 5),
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, change):
    expected = graphs.load(str(graph_tables(tmp_path)))
    rewrite(tmp_path, change)
    assert_same(graphs.load(str(tmp_path)), expected)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("edges", lambda text: text + "007,7\n", "edges.csv, row 50: the node '7' is not in"),
        ("edges", lambda text: text + "007\n", "row 50: an edge needs both"),
        (
            "edges",
            lambda text: text.replace("source", "from"),
            "no header row with the columns source",
        ),
        ("nodes", lambda text: text + "007,,0,0,0,0,0,0\n", "row 51: the id '007' is repeated"),
        ("nodes", lambda text: text.replace("1.5", "tall", 1), "row 2: the feature 'tall' is not"),
        ("nodes", lambda text: text.replace("1.5", "1,5", 1), "row 2 has 9 cells"),
        ("nodes", lambda text: text.replace("1.5", '"1,500"', 1), "may be a decimal or thousands"),
    ],
)
def test_faults_name_the_row(tmp_path, name, change, message):
    rewrite(graph_tables(tmp_path), change, [name])
    with pytest.raises(ValueError, match=message):
        graphs.load(str(tmp_path))
