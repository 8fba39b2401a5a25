"""Every optax way of holding a leaf still gives the right steps, or a refusal."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from camml_jax import geometry as g
from camml_jax import optim

START = {"x": jnp.array([[0.5, 0.2], [-0.3, 0.6]]), "k": jnp.array(-1.0)}
ONLY_K, ONLY_X = {"x": False, "k": True}, {"x": True, "k": False}


def learned(curvature=lambda p: {"x": p["k"]}):
    return optim.riemannian_adam(0.05, curvature)


def train(optimizer, steps=5, after=lambda params: params):
    @jax.jit
    def step(params, state):
        grads = jax.grad(lambda p: (g.dist(*p["x"], p["k"]) - 8) ** 2)(params)
        updates, state = optimizer.update(grads, state, params)
        return after(optax.apply_updates(params, updates)), state

    params, state = START, optimizer.init(START)
    for _ in range(steps):
        params, state = step(params, state)
    return params


def assert_moved_as_at_fixed_curvature(params, steps, atol):
    # The points flee each other along their geodesic, by about the learning rate a step.
    assert params["k"] == -1
    start = g.dist(*START["x"], -1.0)
    assert g.dist(*params["x"], -1.0) - start == pytest.approx(0.1 * steps, rel=0.05)
    fixed = optim.riemannian_adam(0.05, {"x": -1.0})
    expected = train(optax.selective_transform(fixed, freeze_mask=ONLY_K), steps)
    np.testing.assert_allclose(params["x"], expected["x"], atol=atol)


@pytest.mark.parametrize(
    "curvature",
    [
        lambda p: {"x": p["k"]},
        lambda p: {"x": -jnp.exp(p["k"])},
        lambda p: {"x": p["k"][0]},
        lambda p: {"x": optim.OnProduct(g.Product.parse("H2"), p["k"])},
    ],
)
def test_a_hidden_curvature_is_refused(curvature):
    ours = learned(curvature)
    for optimizer, params in [
        (optax.partition({"x": ours, "k": optax.set_to_zero()}, {"x": "x", "k": "k"}), START),
        (optax.masked(ours, ONLY_X), START),
        (optax.selective_transform(ours, freeze_mask=ONLY_K), START),
        (ours, START | {"k": None}),
    ]:
        with pytest.raises(ValueError, match=r"`curvature` reads .* optax\.freeze"):
            optimizer.init(params)


def test_a_curvature_frozen_earlier_in_the_chain_stays():
    params = train(optax.chain(optax.freeze(ONLY_K), learned()))
    assert_moved_as_at_fixed_curvature(params, 5, atol=1e-6)


def test_a_curvature_frozen_or_clipped_later_does_not_drag_the_points():
    for params in (
        train(optax.chain(learned(), optax.freeze(ONLY_K)), 20),
        train(learned(), 20, after=lambda p: p | {"k": jnp.clip(p["k"], -1, -1)}),
    ):
        # One gradient, the second, is taken at points placed for a curvature 5% away.
        assert_moved_as_at_fixed_curvature(params, 20, atol=1e-3)


def test_frozen_points_keep_their_coordinates_while_curvature_learns():
    params, plain = (
        train(optax.chain(optax.freeze(ONLY_X), last)) for last in (learned(), optax.adam(0.05))
    )
    np.testing.assert_array_equal(params["x"], START["x"])
    assert params["k"] == pytest.approx(float(plain["k"]), abs=1e-6)
    assert params["k"] < -1.2


@pytest.mark.parametrize("mask", [{"a": True, "b": False}, {"a": True, "b": {"x": False}}])
def test_masked_points_are_left_to_others(mask):
    params = {"a": jnp.array([0.5, 0.0]), "b": {"x": jnp.array([0.1, 0.2])}}
    optimizer = optax.masked(optim.riemannian_adam(0.1, {"a": -1.0, "b": {"x": -1.0}}), mask)
    updates, _ = optimizer.update(params, optimizer.init(params), params)
    expected = np.tanh(np.arctanh(0.5) - 0.05) - 0.5
    np.testing.assert_allclose(updates["a"], [expected, 0], atol=1e-6)
    np.testing.assert_array_equal(updates["b"]["x"], params["b"]["x"])
