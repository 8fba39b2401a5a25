import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse
from scipy.sparse import csgraph

from camml_jax import geometry
from camml_jax.data import edges
from camml_jax.embed import graphs, metrics, picture, polar

DIMS, K = (3, 2, 2), np.array([-2.0, 0.0, 1.5])


def test_distances_and_gradients_are_those_of_the_geometry_library():
    vectors = 0.6 * np.random.default_rng(0).normal(size=(6, 7))
    params, space = polar.from_tangent(vectors, DIMS, K), geometry.Product(DIMS, tuple(K))
    points, k = polar.coordinates(params, DIMS)
    np.testing.assert_allclose(points, space.expmap0(vectors / 2, k), rtol=1e-5)
    placed = jax.jit(polar.place)(params)

    def ours(x, k):
        columns = polar.Points(x, 1 / (1 + k[:, None] * (x * x).sum(1)), k)
        rows = polar.Points(placed.x[:, :, :2], jnp.ones((3, 2)), k)
        gaps = 1 + k[:, None] * (rows.x**2).sum(1)
        return polar.distance(polar.half_chords(rows, columns) / gaps[:, :, None], k)[:, 2:].sum()

    def theirs(x, k):
        return space.pairwise_dist(points[:2], x[2:], k).sum()

    value, (along_x, along_k) = jax.jit(jax.value_and_grad(ours, (0, 1)))(placed.x, placed.k)
    expected, grads = jax.jit(jax.value_and_grad(theirs, (0, 1)))(points, k)
    np.testing.assert_allclose(value, expected, rtol=1e-5)
    np.testing.assert_allclose(along_x, polar.padded(np.asarray(grads[0]), DIMS), atol=1e-4)
    np.testing.assert_allclose(along_k, grads[1], rtol=1e-3)


def test_ranks_count_only_unlinked_nodes_and_ties_count_against():
    # On a line. Node 0 meets 1 (link), 2, 3 (known), then 4 (link) level with 5.
    x = jnp.array([0.0, 1, 2, 3, 4, -4])
    points = polar.Points(x[None, None], jnp.ones((1, 6)), jnp.zeros(1))
    links, known = np.zeros((2, 6, 6), bool)
    links[0, [1, 4]] = known[0, [1, 3, 4]] = True
    score, mean_rank = metrics.ranks(points, sparse.csr_array(links), sparse.csr_array(known))
    assert score.mean == pytest.approx((1 / 1 + 2 / 4) / 2)
    assert mean_rank == (1 + 3) / 2


def test_closure_reaches_every_ancestor_and_has_a_limit(monkeypatch):
    rng = np.random.default_rng(0)
    links = edges.from_pairs((i, rng.integers(i)) for i in range(1, 60) for _ in range(2)).lengths
    paths = csgraph.shortest_path(links)
    np.testing.assert_array_equal(graphs.closure(links).toarray(), (paths > 0) & (paths < np.inf))
    monkeypatch.setattr(graphs, "_MOST_PAIRS", 200)
    with pytest.raises(ValueError, match="exceeds 200 pairs"):
        graphs.require_closure(links)


def test_held_out_links_leave_the_graph_connected():
    links = edges.from_pairs((i, (i + j) % 20) for i in range(20) for j in (1, 2)).undirected()[1]
    held = graphs.hold_out(links, 0.5, seed=0, directed=False)
    assert held.nnz == 40
    assert (held != held.T).nnz == (held > links).nnz == 0
    assert csgraph.connected_components(links.astype(bool) > held)[0] == 1
    with pytest.raises(ValueError, match="only 21 can go"):
        graphs.hold_out(links, 0.6, seed=0, directed=False)


def test_drawn_links_are_geodesics():
    # In the disc, this one lies on the circle of centre (c, c) that meets the edge squarely.
    points = np.array([[[0.9, 0.0]], [[0.0, 0.9]]])
    curve = picture.geodesics(points, np.array([[0, 1]]), np.array([-1.0]))[0, :, 0]
    c = (1 + 0.9**2) / (2 * 0.9)
    np.testing.assert_allclose(((curve - c) ** 2).sum(1), 2 * c * c - 1, atol=1e-4)
    np.testing.assert_allclose(curve[[0, -1]], points[:, 0], atol=1e-4)
