import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from camml_jax import geometry as g
from camml_jax import optim
from camml_jax.geometry import hyperboloid


def minimise(optimizer, loss, params, steps):
    def step(carry, _):
        updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, optimizer.init(params)), length=steps)[0]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (optim.riemannian_adam(0.1, {"x": -1.0}), optax.adam(0.1)),
        (
            optim.riemannian_sgd(lambda n: 0.1 / (n + 1), {"x": -1.0}, 0.9),
            optax.sgd(lambda n: 0.1 / (n + 1), 0.9),
        ),
    ],
)
def test_euclidean_leaves_follow_optax(ours, theirs):
    params = {"a": jnp.array([1.0, -2.0]), "b": jnp.array(0.5), "x": jnp.array([0.1, 0.2])}

    def loss(p):
        return jnp.sin(p["a"] * p["b"]).sum() + g.dist2_0(p["x"], -1.0)

    (result, state), (expected, _) = (minimise(o, loss, params, 5) for o in (ours, theirs))
    assert state.count == 5
    chex.assert_trees_all_close(
        [result["a"], result["b"]], [expected["a"], expected["b"]], atol=1e-6
    )


def test_one_sgd_step_of_half_lands_on_the_target():
    x, target, k = jnp.array([[0.3, 0.1]] * 2), jnp.array([-0.5, 0.4]), jnp.array([-1.0, 1.0])
    result, _ = minimise(optim.riemannian_sgd(0.5, k), lambda x: g.dist2(x, target, k).sum(), x, 1)
    np.testing.assert_allclose(result, [target] * 2, atol=1e-6)


def test_follows_a_curvature_that_was_changed():
    optimizer = optim.riemannian_sgd(1e-3, lambda p: {"x": p["k"]})
    params = {"k": jnp.array(-1.0), "x": jnp.array([[0.4, 0], [0.6, 0]])}
    state, grads = optimizer.init(params), {"k": jnp.array(0.0), "x": jnp.array([[0, 1.0], [0, 0]])}
    for k, factor in (-1.0, 0.1764), (-4.0, 0.0324):
        params["k"] = jnp.array(k)
        updates, _ = optimizer.update(grads, state, params)
        assert updates["x"][0, 1] == pytest.approx(-1e-3 * factor, rel=1e-3)
    assert jnp.linalg.norm(optax.apply_updates(params, updates)["x"][1]) < 0.5


def test_learns_the_curvature_of_a_product_in_a_chain():
    product = g.Product.parse("E2 x E1")
    truth = jnp.asarray(np.random.default_rng(0).uniform(-0.5, 0.5, (12, 3)), "float32")
    distances = product.pairwise_dist(truth, truth, jnp.array([-1.5, 0]))

    def loss(p):
        return ((product.pairwise_dist(p["x"], p["x"], p["k"]) - distances) ** 2).mean()

    adam = optim.riemannian_adam(
        optax.cosine_decay_schedule(0.03, 1500), lambda p: {"x": optim.OnProduct(product, p["k"])}
    )
    result, _ = minimise(
        optax.chain(optax.clip_by_global_norm(1), adam), loss, {"x": truth, "k": product.k}, 1500
    )
    assert result["k"][0] == pytest.approx(-1.5, abs=0.1)
    assert product.is_on_manifold(result["x"], result["k"]).all()


def test_a_misspelt_leaf_is_refused():
    with pytest.raises(ValueError, match="'tabel'"):
        optim.riemannian_adam(0.1, {"tabel": -1.0}).init({"table": jnp.zeros(2)})


def test_points_keep_their_distance_from_the_origin_as_curvature_is_learned():
    params = {"k": jnp.array(-1.0), "x": jnp.array([[0.3, 0.0], [0.0, 0.999]])}
    optimizer = optim.riemannian_adam(0.1, lambda p: {"x": p["k"]})
    result, _ = minimise(optimizer, lambda p: 10 * p["k"] + p["x"][0, 1], params, 5)
    assert result["k"] == pytest.approx(-1.5, abs=1e-3)
    assert g.dist0(result["x"][1], result["k"]) == pytest.approx(np.log(1999), rel=1e-3)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_follows_single_precision(dtype):
    table = jnp.array([[0.1, 0.2], [0.2, -0.4], [0.0, 0.996], [0.3, 0.1]], dtype)
    # In float16 the square of the first gradient overflows, and that of the last vanishes.
    grads = jnp.array([[3000, 0], [0, 0], [0, 0], [0, 1e-4]], dtype)
    optimizer = optim.riemannian_adam(0.02, {"x": -1.0})

    @jax.jit
    def run(params, grads):
        def step(state, _):
            return optimizer.update(grads, state, params)[::-1]

        return jax.lax.scan(step, optimizer.init(params), length=600)

    state, updates = run({"x": table, "w": table}, {"x": grads, "w": grads})
    assert updates["x"].dtype == updates["w"].dtype == dtype
    np.testing.assert_array_equal(updates["x"][:, 1:3], 0)
    np.testing.assert_allclose(updates["w"][-1].astype(float), -0.02 * (grads > 0), rtol=0.01)
    moved = g.dist(table.astype(float), (table + updates["x"][0]).astype(float), -1.0)
    np.testing.assert_allclose(moved, [0.02, 0, 0, 0.02], rtol=0.05)
    remembered = float(grads[0, 0]) ** 2 * (1 - 0.999**600)
    assert state.squares["w"][0, 0] == pytest.approx(remembered, rel=1e-3)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_points_stay_in_the_ball(dtype):
    start = jnp.asarray(np.random.default_rng(0).uniform(-0.3, 0.3, (50, 3)), dtype)
    result, _ = minimise(optim.riemannian_adam(0.5, -1.0), lambda x: -(x * x).sum(), start, 60)
    radii = np.linalg.norm(np.asarray(result, float), axis=1)
    assert 0.98 < radii.min() <= radii.max() < 1


def test_the_hyperboloid_takes_the_same_path_as_the_ball():
    start = jnp.array([[0.5, 0.2], [-0.3, 0.6]])
    paths = []
    for model, wrap in (g, jnp.asarray), (hyperboloid, optim.OnHyperboloid):

        def loss(p, model=model):
            near = model.dist(*p["x"], p["k"])
            return (near - 4) ** 2 + model.dist0(p["x"][0], p["k"]) + 10 * p["k"]

        x = start if model is g else hyperboloid.from_ball(start, -1.0)
        adam = optim.riemannian_adam(0.05, lambda p, wrap=wrap: {"x": wrap(p["k"])})
        paths.append(minimise(adam, loss, {"x": x, "k": jnp.array(-1.0)}, 20)[0])
    ball, sheet = paths
    assert abs(ball["k"] + 1) > 0.2
    np.testing.assert_allclose(sheet["k"], ball["k"], atol=1e-4)
    np.testing.assert_allclose(sheet["x"], hyperboloid.from_ball(ball["x"], ball["k"]), atol=1e-3)
