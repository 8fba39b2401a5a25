import gzip

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from camml_jax.data import tables

CLEAN = "task,note,y\ncafé,a b,1.5\n007,,-2\nNA,“q”,1200\n"
CELLS = [["café", "007", "NA"], ["a b", "", "“q”"]]


@pytest.fixture
def write(tmp_path):
    def write(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def cells(table):
    return [list(row) for row in zip(*map(table.text, range(len(table.names))), strict=True)]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200,0"),
        CLEAN.replace("1200", '"1,200.0"').replace("-2", "−2").replace(",a b,", ', "a b" ,'),
        'The "y of each task\n\n' + CLEAN.replace("007", "# checked\n,,\n  \ntask,note,y\n007"),
        ",task,note,y,\n0,café,a b,1.5,\n4,007,,-2\n2,NA,“q”,1.2e3,,,",
    ],
)
def test_tables_as_people_save_them(write, content):
    table = tables.read(write(content), ["Task", "y"])
    assert table.names == ["task", "note", "y"]
    assert [table.text("task"), table.text("note")] == CELLS
    assert table.numbers(["y"]).tolist() == [[1.5], [-2], [1200]]


def test_parquet_reads_like_text(tmp_path):
    stored = {"task": pa.array(CELLS[0]).dictionary_encode(), "y": [0.1 + 0.2, None, np.nan]}
    parquet.write_table(pa.table(stored), path := tmp_path / "table.parquet")
    table = tables.read(path, ["task"])
    assert table.text("task") == CELLS[0] and table.gaps("y").tolist() == [False, True, True]
    np.testing.assert_array_equal(table.numbers(["y"], gaps=True)[:, 0], [0.1 + 0.2, *[np.nan] * 2])
    parquet.write_table(pa.table({"task": [[1, 2]]}), path)
    with pytest.raises(ValueError, match="the column task holds list"):
        tables.read(path, ["task"])


def test_what_is_skipped_is_logged_and_lines_still_count(write, caplog):
    long = "x" * 200_000
    table = tables.read(write(f'Title\na,b,c\n1,"two\nlines",{long}\n# note\n#7,8,9\n'), ["a"])
    assert cells(table) == [["1", "two\nlines", long], ["#7", "8", "9"]]
    assert table.lines.tolist() == [3, 6]
    assert "above the header (line 1)" in caplog.text and "comments (line 5)" in caplog.text


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a;b\n1,500;0,25", [1.5, 0.25]),
        ("a;b\n1.500;0.25", [1.5, 0.25]),
        ("a,b\n1.500,+2", [1.5, 2]),
        ("a;b\n1 500;1.234.567", [1500, 1234567]),
        ("a;b\n1.200;0,25", "'1.200' in the column a may be a decimal or thousands"),
        ("a;b\n1.200;3", "'1.200' in the column a may be"),
        ('a,b\n3,"1,200"', "'1,200' in the column b may be"),
        ("a,b\n1,\n", "line 2: '' in the column b is not a number"),
        ("a,b\n1,inf\n", "'inf' in the column b is not a number"),
        ('a,b,c\n1,2,x\n3,4,"y\n5,6,z\n', "line 3: a quotation mark is not closed"),
        ('a,b,c\n1,2,"\n3,4,x\n5,6,"\n', "line 2: a quotation mark is not closed"),
        ("a,b\n1,2\n\n1,2,5\n", "line 4 has 3 cells, but the header has 2"),
        ("c,a,b\nx,1,2\ny,3,4\nTotal,4,6\n", "line 4 holds the totals"),
        ("a,b,b\n1,2,3\n", "two columns called b"),
        ("Title\na,c\n1,2\n", "no header row with the columns a and b: the nearest is 'a,c'"),
        (b"PK\3\4\0\0", "is not plain text"),
        ("", "is empty"),
    ],
)
def test_numbers_are_right_or_refused(write, content, expected):
    def numbers():
        return tables.read(write(content), ["a", "b"]).numbers(["a", "b"])

    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            numbers()
    else:
        assert numbers().tolist() == [expected]


def test_categories(write):
    table = tables.read(write("i,c\n1,2\n2,1.0\n3,NULL\n4,1\n5,1.10\n6,1.1\n7,\n"), ["c"])
    labels, names = table.categories("c")
    assert (labels.tolist(), names) == ([3, 0, -1, 0, 2, 1, -1], ["1", "1.1", "1.10", "2"])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("# From\tTo\n%% x\n#3 4\n 1   2 \n3\t4\n", [["1", "2"], ["3", "4"]]),
        ("1 2\t0,5\n3 4\t1,5\n", [["1", "2", "0,5"], ["3", "4", "1,5"]]),
        ("a b {}\nb c {'w': 1, 'v': 2}\n", [["a", "b", "{}"], ["b", "c", "{'w': 1, 'v': 2}"]]),
        ('Paris, FR\t"Al" B\nNA\tNew York\n', [["Paris, FR", '"Al" B'], ["NA", "New York"]]),
        ('"New York"  b\nb c 2\n', [["New York", "b", ""], ["b", "c", "2"]]),
        ("#made by hand\n#jax,flax\nflax,#jax\n", [["#jax", "flax"], ["flax", "#jax"]]),
    ],
)
def test_rows_without_a_header(write, content, expected):
    assert cells(tables.read_rows(write(content))) == expected
    assert cells(tables.read_rows(write(gzip.compress(content.encode()), "e.gz"))) == expected


def test_ids_are_numbered_across_columns(write):
    table = tables.read_rows(write("from,to\n7,007\n007,NA\nNA,\n")).headed()
    ends, names = table.distinct(["from", "to"])
    assert (ends.tolist(), names) == ([[0, 1], [1, 2], [2, -1]], ["7", "007", "NA"])


def test_a_cut_off_gzip_file_is_refused(write):
    with pytest.raises(ValueError, match="broken gzip"):
        tables.read_rows(write(gzip.compress(b"1 2\n" * 99)[:-9], "e.gz"))
