import gzip

import pytest

from camml_jax.data import edges

HOPS = {("a", "b"): 1, ("b", "c"): 1, ("c", "a"): 1}
LENGTHS = {("a", "b"): 1.5, ("b", "c"): 2, ("c", "a"): 0.25}


def listed(graph):
    found = graph.lengths.todok().items()
    return {(graph.names[i], graph.names[j]): length for (i, j), length in found}


def read(tmp_path, text, name="edges.txt", **options):
    data = text.encode()
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return listed(edges.read(tmp_path / name, **options))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a b\nb c\nc a\n", HOPS),
        ("# Nodes: 3\n# From To\na\tb\nb\tb\nb\tc\nc\ta\na\tb\n", HOPS),
        ("\ufeffSource,Target,Type\r\na,b,x\r\nb,c,\r\nc,a,y\r\n", HOPS),
        ("My graph\n\nparent;child\nb;a\nc;b\na;c\n", HOPS),
        ("parent_id,name\nb,a\nc,b\na,c\n", HOPS),
        (",source,target\n0,a,b\n1,b,c\n2,c,a\n", HOPS),
        ("a b {}\nb c {}\nc a {}\n", HOPS),
        ("a b 1.5\nb c 2\nc a .25\nb c 7\na a 0\n", LENGTHS),
        ("from;to;year;Length (km)\na;b;1999;1,5\nb;c;2001;2\nc;a;2003;0,25\n", LENGTHS),
        ("town,other,distance\na,b,1.5\nb,c,2\nc,a,0.25\n", LENGTHS),
        (
            "a b {'weight': 1.5}\nb c {'x': 3, 'weight': 2}\nc a {'weight': np.float64(0.25)}\n",
            LENGTHS,
        ),
        ("left right\n007 7\n7 8\n", {("007", "7"): 1, ("7", "8"): 1}),
        ('"New York, NY",NA\nNA,café\n', {("New York, NY", "NA"): 1, ("NA", "café"): 1}),
        ("u v\nv w\n", {("u", "v"): 1, ("v", "w"): 1}),
    ],
)
def test_reads_edges_as_people_save_them(tmp_path, text, expected):
    assert read(tmp_path, text) == read(tmp_path, text, "edges.txt.gz") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a b 1\nb c 0\n", "line 2: a length must be a positive number"),
        ("a b 1\nb c -2\n", "line 2: a length must be a positive number"),
        ("a b 1\nb c nan\n", "line 2: 'nan'"),
        ("a b 1\nb c\nc d 1\n", "line 2 has 2 cells"),
        ("a b {'weight': 1}\nb c {}\n", "line 2: a length"),
        ("a b\nb New York\nb c\n", "line 2 has 3 cells"),
        ("a b likes\nb c hates\n", "--lengths=none"),
        ("source,target,year\na,b,1999\n", "--lengths=year"),
        ("person,friend\na,b\nb,c\n", "--header or --noheader"),
        ("source,target\na,b\nb,\n", "line 3: an edge needs both"),
        ("target,length\na,1\nb,2\n", "ends is unclear"),
        ("id,name,parent\n1,a,2\n2,b,3\n", "ends is unclear"),
        ("source,target\n", "has no edges"),
        ("a a\n", "self-loop"),
    ],
)
def test_doubt_is_an_error(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_options_settle_doubt(tmp_path):
    text = "x,y,km\na,b,1.5\nb,c,2\nc,a,0.25\n"
    assert read(tmp_path, text, lengths="km") == LENGTHS
    assert read(tmp_path, text, lengths=False) == HOPS
    assert read(tmp_path, "x,y\na,b\n", header=True) == {("a", "b"): 1}
    assert read(tmp_path, "x,y\na,b\n", header=False) == {("x", "y"): 1, ("a", "b"): 1}


def test_both_ways_take_the_shorter_length():
    graph = edges.from_pairs([(1, 2, 5.0), (2, 1, 3.0), (2, 3, 1.0)]).undirected()
    assert listed(graph) == {("1", "2"): 3, ("2", "1"): 3, ("2", "3"): 1, ("3", "2"): 1}
