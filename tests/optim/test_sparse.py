import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from camml_jax import geometry as g
from camml_jax import optim
from camml_jax.geometry import hyperboloid

PRODUCT = g.Product.parse("H2 x S1")


def schedule(count):
    return 0.1 / (1 + count)


@pytest.mark.parametrize(
    ("name", "options", "k", "shape"),
    [
        ("adam", {}, -1.0, (3,)),
        ("adam", {"b2": 0.9}, optim.OnProduct(PRODUCT, PRODUCT.k), (3,)),
        ("sgd", {}, -1.0, (3,)),
        ("sgd", {"momentum": 0.9}, np.array([-1.0, 0.5]), (2, 3)),
    ],
)
def test_equals_the_dense_step_when_every_row_is_touched(name, options, k, shape):
    rng = np.random.default_rng(0)
    dense = getattr(optim, f"riemannian_{name}")(schedule, k, **options)
    sparse = getattr(optim, f"sparse_riemannian_{name}")(schedule, k, **options)
    start = rng.uniform(-0.4, 0.4, (6, *shape)).astype("float32")
    table, expected, update = jnp.array(start), jnp.array(start), jax.jit(dense.update)
    state, dense_state = sparse.init(table), dense.init(expected)
    for _ in range(4):
        rows = rng.permutation(np.r_[np.arange(6), rng.integers(-6, 6, 8)]).reshape(7, 2)
        grads = rng.normal(size=(7, 2, *shape)).astype("float32")
        table, state = sparse.step(table, state, rows, grads)
        updates, dense_state = update(
            jnp.zeros_like(table).at[rows].add(grads), dense_state, expected
        )
        expected = optax.apply_updates(expected, updates)
    np.testing.assert_allclose(table, expected, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_other_rows_rest_and_a_late_row_starts_afresh(dtype):
    optimizer = optim.sparse_riemannian_adam(0.1, -1.0)
    start = np.array([[0.1, 0.2], [0.2, -0.4], [0.0, 0.0], [0.5, 0.5]], dtype)
    table, state = jnp.array(start), optimizer.init(start)
    grads = np.array([[1, 0], [np.nan, 0]], dtype)  # row 4 is padding
    for _ in range(5):
        table, state = optimizer.step(table, state, np.array([0, 4]), grads)
    first = np.array(table[0])
    table, state = optimizer.step(table, state, np.array([2, 4]), grads)
    np.testing.assert_array_equal(np.array(table)[[0, 1, 3]], [first, start[1], start[3]])
    np.testing.assert_allclose(table[2], [-np.tanh(0.05), 0], rtol=1e-3)


def test_misuse_is_refused():
    table = jnp.zeros((4, 2))
    with pytest.raises(ValueError, match="fixed `curvature`"):
        optim.sparse_riemannian_adam(0.1, lambda p: -1.0)
    with pytest.raises(ValueError, match="must share it"):
        optim.sparse_riemannian_adam(0.1, -jnp.ones(4)).init(table)
    optimizer = optim.sparse_riemannian_sgd(0.1, -1.0)
    with pytest.raises(ValueError, match=r"with respect to table\[rows\]"):
        optimizer.step(table, optimizer.init(table), jnp.arange(2), jnp.ones((4, 2)))


def test_one_sgd_step_of_half_lands_on_the_target_on_the_hyperboloid():
    table = hyperboloid.lift(jnp.array([[3.0, 1.0], [0.0, 2.0]]), -2.0)
    target, resting = hyperboloid.lift(jnp.array([-1.0, 0.5]), -2.0), np.array(table[0])
    optimizer = optim.sparse_riemannian_sgd(0.5, optim.OnHyperboloid(-2.0))
    grad = jax.grad(hyperboloid.dist2)(table[1], target, -2.0)
    table, _ = optimizer.step(table, optimizer.init(table), 1, grad)
    np.testing.assert_allclose(table, [resting, target], atol=1e-4)
