"""Whole runs, scored again here from the stored points by the textbook formulas."""

import itertools
import json
import signal

import numpy as np
import pytest
from scipy.sparse import csgraph

from camml_experiments import embed as command
from camml_jax import embed
from camml_jax.data import edges
from camml_jax.embed import distortion, search

TREE = [(f"n{i}", f"n{(i - 1) // 3}") for i in range(1, 121)]


def pairwise(points, dims, ks):
    total = 0
    for x, k in zip(np.split(points, np.cumsum(dims)[:-1], axis=1), ks, strict=True):
        gap = 1 + k * (x * x).sum(1)
        half = np.linalg.norm(x[:, None] - x, axis=2) / np.sqrt(gap[:, None] * gap)
        if k:
            half = (np.arcsinh if k < 0 else np.arcsin)(half * abs(k) ** 0.5) / abs(k) ** 0.5
        total = total + 4 * half**2
    return np.sqrt(total)


def true_distortion(embedding, pairs):
    paths = csgraph.shortest_path(edges.from_pairs(pairs).lengths, directed=False)
    found = pairwise(embedding.points, embedding.space.dims, embedding.k)
    return np.abs(found[paths > 0] / paths[paths > 0] - 1).mean()


def test_finds_hyperbolic_space_for_a_tree_and_a_sphere_for_a_globe():
    tree = embed.fit(TREE, dim=2, steps=400)
    assert tree.results["signature"] == "H2"
    assert tree.results["distortion"] == pytest.approx(true_distortion(tree, TREE), rel=1e-3)
    flat = embed.fit(TREE, signature="E2", steps=400)
    assert flat.k == 0
    assert tree.results["distortion"] < 0.6 * true_distortion(flat, TREE)

    places = np.random.default_rng(0).normal(size=(121, 3))
    places /= np.linalg.norm(places, axis=1, keepdims=True)
    pairs = itertools.combinations(range(121), 2)
    routes = [(i, j, 6371 * np.arccos(places[i] @ places[j])) for i, j in pairs]
    globe = embed.fit(routes, dim=2, steps=1000)
    assert globe.k[0] ** -0.5 == pytest.approx(6371, rel=0.02)
    assert true_distortion(globe, routes) < 0.01


def test_a_large_graph_is_scored_on_nodes_that_were_no_sources(monkeypatch):
    monkeypatch.setattr(distortion, "_TABLE", 40 * 121)
    result = embed.fit(TREE, signature="H2 x H2", steps=300)
    assert result.results["scored_nodes"]["distortion"] == 32
    assert result.results["mean"] == pytest.approx(true_distortion(result, TREE), abs=0.03)
    assert result.results["mean"] < 0.15


def test_the_command_ranks_a_hierarchy_and_resumes(tmp_path, monkeypatch, capsys):
    (tmp_path / "tree.csv").write_text("parent,child\n" + "".join(f"{b},{a}\n" for a, b in TREE))

    def run(workdir, *more):
        flags = f"--data={tmp_path}/tree.csv --loss=ranking --closure --dim=3 --steps=800"
        command.main(["camml-embed", *flags.split(), f"--workdir={tmp_path / workdir}", *more])
        with np.load(tmp_path / workdir / "embedding.npz") as stored:
            return dict(stored), json.loads((tmp_path / workdir / "results.json").read_text())

    monkeypatch.setattr("camml_jax.runs.runtime.start", lambda: None)
    stored, results = run("whole")
    assert f"MAP {results['map']:.4f}" in capsys.readouterr().out
    assert (tmp_path / "whole/embedding.png").stat().st_size > 10_000
    found = pairwise(stored["points"], stored["dims"], stored["k"])
    number, parent, precisions = {n: i for i, n in enumerate(stored["names"])}, dict(TREE), []
    for child in parent:
        line = [child]
        while line[-1] in parent:
            line.append(parent[line[-1]])
        hits = np.isin(np.argsort(found[number[child]])[1:], [number[n] for n in line[1:]])
        precisions.append((hits.cumsum() / np.arange(1, 121))[hits].mean())
    assert results["map"] == pytest.approx(np.mean(precisions), abs=1e-3)
    assert results["map"] > 0.95

    advance = search.advance

    def interrupted(step, state, data, first, last, steps):
        if first > 20:
            signal.raise_signal(signal.SIGINT)
        return advance(step, state, data, first, last, steps)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(search, "advance", interrupted)
        run("broken")
    assert 20 < max(int(path.name) for path in tmp_path.glob("broken/checkpoints/*")) < 800
    (tmp_path / "broken/embedding.png").write_text("mine")
    np.testing.assert_array_equal(run("broken")[0]["points"], stored["points"])
    assert (tmp_path / "broken/embedding.png").read_text() == "mine"

    with pytest.raises(ValueError, match=r"made with --seed=0 \(now 1\)"):
        run("whole", "--seed=1")
    (tmp_path / "tree.csv").write_text("parent,child\na,b\n")
    with pytest.raises(ValueError, match="other edges"):
        run("whole")


def test_held_out_links_are_not_trained_on_and_are_predicted():
    results = embed.fit(TREE, loss="ranking", closure=True, dim=2, hold_out=0.1, steps=800).results
    assert 0.5 < results["held_out"]["map"] < results["map"] - 0.02


@pytest.mark.parametrize(
    ("pairs", "options", "message"),
    [
        (["ab", "bc", "de"], {}, "disconnected, in 2 components.*--largest_component"),
        (["ab", "bc", "ca", "da"], {"loss": "ranking"}, "cycle, in which 'a' and 'b'"),
        (["ab", "bc"], {"hold_out": 0.5}, "only 0 can go"),
        (["ab"], {"signature": "H2", "dim": 3}, "has 2 dimensions"),
        (["ab"], {"closure": True}, "--loss=ranking"),
        (["ab"], {"dim": 0}, "--dim must be a whole number from 1"),
    ],
)
def test_refusals(pairs, options, message):
    with pytest.raises(ValueError, match=message):
        embed.fit(map(tuple, pairs), **options)


def test_the_largest_component_keeps_its_names_and_units():
    pairs = [("x", "y", 1), ("a", "b", 30), ("b", "b", 0), ("b", "c", 40), ("a", "c", 50)]
    result = embed.fit(pairs, signature="E2", largest_component=True, steps=300)
    assert result.names == ["a", "b", "c"]
    found = pairwise(result.points, [2], result.k)
    np.testing.assert_allclose(found[[0, 1, 2], [1, 2, 0]], [30, 40, 50], rtol=0.005)
