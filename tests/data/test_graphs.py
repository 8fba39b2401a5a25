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
        ("edges", lambda text: text + "007,7\n", "edges.csv, line 50: the node '7' is not in"),
        ("edges", lambda text: text + "007\n", "line 50: an edge needs both"),
        (
            "edges",
            lambda text: text.replace("source", "from"),
            "no header row with the columns source",
        ),
        ("nodes", lambda text: text + "007,,0,0,0,0,0,0\n", "line 51: the id '007' is repeated"),
        (
            "nodes",
            lambda text: text.replace("1.5", "tall", 1),
            "line 2: 'tall' in the column f0 is not",
        ),
        ("nodes", lambda text: text.replace("1.5", "1,5", 1), "line 2 has 9 cells"),
        ("nodes", lambda text: text.replace("1.5", '"1,500"', 1), "may be a decimal or thousands"),
        ("nodes", lambda text: text.replace("1.5", "1e39", 1), "line 2: '1e39' .* too large"),
        ("nodes", lambda text: text.replace("class", "Class", 1), "may be one class or two"),
        (
            "edges",
            lambda text: text.replace("target", "target,note").replace("0-4\n", '0-4,"a\n'),
            "line 5: a quotation mark",
        ),
    ],
)
def test_faults_name_the_row(tmp_path, name, change, message):
    rewrite(graph_tables(tmp_path), change, [name])
    with pytest.raises(ValueError, match=message):
        graphs.load(str(tmp_path))


@pytest.mark.parametrize("gap", ["-1", "-1.0", "None", "NULL", "n/a", "?", "<NA>", "NA"])
def test_spellings_of_no_label(tmp_path, gap):
    expected = graphs.load(str(graph_tables(tmp_path)))
    rewrite(tmp_path, lambda text: text.replace("007,,", f"007,{gap},"))
    assert_same(graphs.load(str(tmp_path)), expected)


def test_nameless_features_are_kept_and_row_numbers_are_not(tmp_path):
    (tmp_path / "nodes.csv").write_text("Unnamed: 0,id,label,x,,,\n0,a,1,5,6,7,\n1,b,1.0,8,0,9,\n")
    (tmp_path / "edges.csv").write_text(",source,target\n0,b,a\n")
    graph = graphs.load(str(tmp_path))
    assert graph.features.toarray().tolist() == [[5, 6, 7], [8, 0, 9]]
    assert (graph.labels.tolist(), graph.names) == ([0, 0], ["1"])
    assert graph.adjacency.toarray().tolist() == [[0, 1], [1, 0]]


def test_an_npz_in_another_layout_is_told_what_it_needs(tmp_path):
    np.savez(tmp_path / "g.npz", adj_data=[1], labels=[0])
    with pytest.raises(ValueError, match=r"senders, .* features_shape, but has adj_data, labels"):
        graphs.load(str(tmp_path / "g.npz"))
