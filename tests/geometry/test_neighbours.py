import jax
import jax.numpy as jnp
import numpy as np
import pytest

from camml_jax import geometry as g


def test_a_product_matches_sorting_every_distance(float64):
    space, rng = g.Product.parse("H2 x S3 x E2"), np.random.default_rng(0)
    queries, rows = (rng.uniform(-0.6, 0.6, (n, 7)) for n in (37, 5000))  # ragged last blocks
    every = np.asarray(space.pairwise_dist(queries, rows, space.k))
    distances, indices = space.nearest_neighbours(queries, rows, k=space.k, count=9)
    np.testing.assert_array_equal(indices, np.argsort(every)[:, :9])
    np.testing.assert_allclose(distances, np.sort(every)[:, :9], rtol=1e-12)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_equal_factors_in_any_precision(dtype):
    k = np.float32([-1, 1])
    rows = jnp.asarray(np.random.default_rng(1).uniform(-0.5, 0.5, (300, 2, 3)), dtype)
    wide = rows.astype("float32")
    found = g.nearest_neighbours(rows[:5], rows, k, count=300)
    every = g.pairwise_dist2(wide[:5], wide, k).sum(-1)
    np.testing.assert_array_equal(found.indices, np.argsort(every))
    assert found.distances.dtype == dtype


def test_close_points_at_distance_12_keep_their_order():
    angles = np.float32([5, 2, 9, 1, 7]) * 1e-6
    rows = np.tanh(6) * np.stack([np.cos(angles), np.sin(angles)], -1)
    found = g.nearest_neighbours([[np.tanh(6), 0]], rows, -1, count=5)
    assert found.indices.tolist() == [[3, 1, 0, 4, 2]]
    expected = 2 * np.arcsinh(np.sinh(12) * np.sort(angles) / 2)
    np.testing.assert_allclose(found.distances[0], expected, rtol=1e-2)


def test_ties_nan_and_gradients():
    rows = jnp.array([[np.nan], [2.0], [1.0], [-1.0]])

    def search(query):
        found = g.nearest_neighbours(query, rows, 0.0, count=4)
        return found.distances[0, 0], found

    _, found = search(jnp.zeros((1, 1)))
    assert found.indices.tolist() == [[2, 3, 1, 0]]
    np.testing.assert_allclose(found.distances, [[2, 2, 4, np.nan]], rtol=1e-6)
    slope = jax.grad(lambda q: g.nearest_neighbours(q, rows, 0.0).distances.sum())
    assert slope(jnp.zeros((1, 1))).item() == pytest.approx(-2)
    assert g.nearest_neighbours(np.zeros((0, 1)), rows, 0.0).indices.shape == (0, 1)
    with pytest.raises(ValueError, match="`count` must be from 1 to the 4 rows"):
        g.nearest_neighbours(rows, rows, 0.0, count=5)


def test_memory_does_not_grow_with_the_pairs():
    points = jax.ShapeDtypeStruct((1_000_000, 10), "float32")
    program = g.nearest_neighbours.lower(points, points, -1.0, count=2).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2 * 1_000_000 * 10 * 4
