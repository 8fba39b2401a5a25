"""Distance completion: its space, its first estimates, its runs, and users' own matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.sparse import csgraph
from scipy.spatial.distance import cdist

import camml_jax
from camml_experiments import binaries
from camml_jax import Method, Plan, Schedule, geometry
from camml_jax.data import edges
from camml_jax.distances import baselines, generated, graphs, space, support
from camml_jax.problems.distances import Distances
from camml_jax.runs import splits

OBJECTS = 40


def truth(kind):
    rng = np.random.default_rng(0)
    if kind == "tree":
        return csgraph.dijkstra(generated.tree(rng, 300))[-OBJECTS:, -OBJECTS:]
    if kind == "map":
        points = rng.random((OBJECTS, 2))
        return cdist(points, points)
    points = rng.normal(size=(OBJECTS, 3))
    return 6371 * np.arccos(1 - cdist(points, points, "cosine"))


def hidden(matrix):
    known = np.triu(np.random.default_rng(1).random(matrix.shape) < 0.4, 1)
    return np.where(known | known.T, matrix, np.nan)


def error(found, matrix):
    unknown = np.isnan(hidden(matrix))
    return abs(found - matrix)[unknown].sum() / matrix[unknown].sum()


def test_distances_agree_with_the_geometry_library():
    points = np.random.default_rng(0).normal(0, 0.6, (12, 4, 3))
    k, pairs = np.array([-30.0, -1e-3, 0.0, 2.5]), np.array(np.triu_indices(12, 1))
    with jax.enable_x64():
        x = geometry.expmap0(points / 2, k)
        wanted = np.sqrt(geometry.dist2(x[pairs[0]], x[pairs[1]], k).sum(-1))
    found = jax.jit(space.distances)(np.float32(points), pairs, np.float32(k))
    np.testing.assert_allclose(found, wanted, rtol=1e-5)


def test_distances_hold_far_past_the_balls_edge():
    points, pair = jnp.array([[[2.0, 0.0]], [[0.0, 3.0]]]), jnp.array([[0], [1]])
    distance = jax.jit(jax.value_and_grad(lambda k: space.distances(points, pair, k)[0]))
    value, slope = distance(jnp.array([-900.0]))  # at a right angle, cosh c = cosh a cosh b
    np.testing.assert_allclose(value, 5 - np.log(2) / 30, rtol=1e-6)
    np.testing.assert_allclose(slope, -np.log(2) / (2 * 30**3), rtol=0.01)


def test_curvature_rises_smoothly_between_its_bounds():
    raw = jnp.linspace(-60, 60, 2001)
    k, slope = jax.jit(jax.vmap(jax.value_and_grad(lambda x: space.curvature(x, -1000, 8))))(raw)
    np.testing.assert_allclose([k[0], k[1000], k[-1]], [-1000, 0, 8], rtol=1e-3, atol=1e-5)
    assert (slope[(k > -900) & (k < 7)] > 0).all()
    np.testing.assert_allclose(slope[999:1002], 1, rtol=0.01)


def test_a_chain_of_known_pairs_is_filled_by_its_paths():
    line = abs(np.arange(9.0)[:, None] - np.arange(9))
    _, filled, unit = support.prepare(np.where(line == 1, line, np.nan), 2)
    np.testing.assert_allclose(filled * unit, line)


def test_baselines_against_scipy_and_an_exactly_low_rank_matrix():
    episodes = Distances(nodes=40).read_test(None, ()).episodes["test"]
    tasks = episodes.stage_held_out(jax.random.split(jax.random.key(0), 3), np.arange(3))
    known, unknown = task = jax.tree.map(lambda x: x[episodes.names.index("mesh")], tasks)
    direct = np.zeros((40, 40))
    direct[*known.pairs] = known.distances
    misses = csgraph.dijkstra(direct, directed=False)[*unknown.pairs] - unknown.distances
    wanted = abs(misses).sum() / unknown.distances.sum()
    np.testing.assert_allclose(jax.jit(baselines.paths)(task), wanted, rtol=1e-4)
    assert jax.jit(baselines.low_rank)(task) < 0.08  # a flat map's squared distances have rank 4


def write_graphs(root, **seeds):
    for split, seed in seeds.items():
        links = generated.tree(np.random.default_rng(seed), 60).tocoo()
        rows = zip(links.row, links.col, links.data, strict=True)
        (root / split).mkdir(parents=True)
        (root / split / "g.edges").write_text("".join(f"{a} {b} {c}\n" for a, b, c in rows))
    return root


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("distances")
    data, workdir = write_graphs(root / "data", train=0, val=1, test=2), root / "run"
    flags = "--steps=8", "--meta_batch=2", "--val_tasks=2", "--eval_tasks=16"
    binaries.main("distances", f"--data={data}", f"--workdir={workdir}", *flags)
    assert (workdir / "spaces.png").exists()
    return camml_jax.load(workdir)


def test_a_run_learns_and_beats_paths(run):
    results = run.results
    assert results["skipped_updates"] == 0
    assert np.abs(run.params.rule["riemannian"]).min(0)[:2].all()
    assert results["mean"] < 0.6 * results["by_step"][0]
    assert results["mean"] < 0.5 * results["baselines"][-1]["mean"]
    assert results["classes"]["test"] == ["test/g.edges"]


@pytest.mark.parametrize(
    ("kind", "low", "high", "most"),
    [("tree", -1000, -20, 0.12), ("map", -0.3, 0.3, 0.02), ("globe", 2, 3, 0.05)],
)
def test_curvature_finds_the_geometry(run, kind, low, high, most):
    matrix = truth(kind)
    found = run.complete_distances(hidden(matrix))
    assert low < found.curvatures[0] * matrix.mean() ** 2 < high
    assert error(found.distances, matrix) < most
    with jax.enable_x64():
        between = geometry.pairwise_dist(found.points, found.points, found.curvatures)[..., 0]
    unknown = np.isnan(hidden(matrix))
    np.testing.assert_allclose(between[unknown], found.distances[unknown], 1e-3, 1e-3)
    np.testing.assert_allclose(found.distances[~unknown], matrix[~unknown])


def test_the_unit_the_order_and_the_triangle_make_no_difference(run):
    matrix = hidden(truth("map"))
    found = run.complete_distances(matrix).distances
    one_side = np.where(np.tri(OBJECTS, dtype=bool), np.nan, matrix)
    other = run.complete_distances(1e40 * one_side[::-1, ::-1]).distances
    np.testing.assert_allclose(other[::-1, ::-1] / 1e40, found, atol=1e-3)


def test_an_object_at_distance_zero_shares_its_twins_distances(run):
    matrix = np.pad(hidden(truth("map")), (0, 1), constant_values=np.nan)
    matrix[0, -1] = 0
    found = run.complete_distances(matrix).distances
    np.testing.assert_allclose(found[-1], found[0], atol=0.03)
    assert found[0, -1] == 0 and error(found[:-1, :-1], truth("map")) < 0.02


def test_equal_distances_give_a_square(run):
    matrix = [[0, 1, None, 1], [1, 0, 1, None], [None, 1, 0, 1], [1, None, 1, 0]]
    found = run.complete_distances(matrix)
    assert found.misfit < 0.02 and 1 < found.distances[0, 2] <= 2


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ([[0, 1, None], [1, 0, None], [None, None, 0]], "objects 0 and 2"),
        ([[0, -1], [-1, 0]], "negative"),
        ([[0, np.inf], [np.inf, 0]], "infinite"),
        ([[0, 1], [2, 0]], r"\[0, 1\] is 1 but \[1, 0\] is 2"),
        ([[1, 0.5], [0.5, 1]], "similarities"),
        (np.nan_to_num(hidden(truth("map"))), "NaN, not by 0"),
        (np.zeros((3, 3)), "above zero"),
        (np.ones((2, 3)), r"\[n, n\]"),
        ([["a", "b"], ["c", "d"]], "real numbers"),
    ],
)
def test_bad_matrices_are_refused(run, matrix, message):
    with pytest.raises(ValueError, match=message):
        run.complete_distances(matrix)


def test_a_renamed_or_edited_copy_of_a_training_graph_is_known(tmp_path):
    problem = Distances(data=write_graphs(tmp_path, train=0, val=1, test=2))
    data = problem.read()
    stored = splits.record(data)
    assert splits.overlap(stored, data) is None
    rows = [line.split() for line in (tmp_path / "train/g.edges").read_text().splitlines()]
    renamed = [(f"n{b}", f"n{a}", length) for a, b, length in rows[::-1]]
    for copy in renamed, [*rows, ("0", "new", "1")]:
        (tmp_path / "test/g.edges").write_text("".join(" ".join(row) + "\n" for row in copy))
        assert "has the examples of 'train/g.edges'" in splits.overlap(stored, problem.read())


def test_only_the_largest_connected_part_is_used(tmp_path):
    (tmp_path / "test").mkdir()
    (tmp_path / "test/g.csv").write_text("source,target\nx,y\nc,b\nb,a\n")
    found = graphs.read(tmp_path, ("test",))["test"]["g"]
    assert found.names == ["a", "b", "c"]
    wanted = edges.from_pairs([("a", "b"), ("b", "c")]).undirected()
    np.testing.assert_array_equal(found.lengths.toarray(), wanted.lengths.toarray())


@pytest.mark.parametrize(
    ("problem", "method", "acts"),
    [
        ({}, {"method": "fixed", "generator": False}, True),
        ({}, {"method": "control", "generator": False}, True),
        ({"min_curvature": -50}, {"method": "caml_meta_sgd", "updater": "none"}, True),
        ({"min_curvature": -50}, {"method": "control"}, False),
        ({}, {"method": "fixed", "updater": "none"}, False),
        ({}, {"method": "conditioned"}, False),
        ({}, {"method": "caml_gap"}, False),
        ({}, {"feature_scale": 1.0}, False),
        ({"lengths": "km"}, {}, False),
    ],
)
def test_only_settings_that_act_are_accepted(problem, method, acts):
    plan = Plan.of(Distances(**problem), Method(**method), Schedule())
    if acts:
        plan.refuse_idle({})
        state = jax.eval_shape(plan.problem.recipe(plan, ()).init, jax.random.key(0))
        assert ("generator" in state.params.initialisers) == plan.method.generator
    else:
        with pytest.raises(ValueError, match="cannot act"):
            plan.refuse_idle({})
