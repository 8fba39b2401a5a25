"""Normalisation, attention and the hyperboloid's dense layer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from camml_jax import geometry as g
from camml_jax.geometry import hyperboloid
from camml_jax.nn import HyperboloidDense, ManifoldAttention, ManifoldBatchNorm, ManifoldLayerNorm

KEY, K = jax.random.key(0), np.float32([-1.5, 0, 1.5])
POINTS = np.float32(np.random.default_rng(0).uniform(-0.1, 0.35, (2, 5, 3, 4)))
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def test_hyperboloid_dense_can_be_a_translation():
    x, layer = hyperboloid.lift(POINTS[0, :, 0, :2], -1), HyperboloidDense(2, use_bias=False)
    boost = np.float32([[np.sinh(2), 0], [np.cosh(2), 0], [0, 1]])
    y = layer.apply({"params": {"dense": {"kernel": boost}}}, x, -1)
    shifted = g.mobius_add([np.tanh(1), 0], hyperboloid.to_ball(x, -1), -1)
    close(y, hyperboloid.from_ball(shifted, -1))
    y, _ = HyperboloidDense(7, jax.nn.relu).init_with_output(KEY, x, -1)
    assert y.shape == (5, 8)
    assert y.min() == 0
    assert hyperboloid.is_on_manifold(y, -1).all()


def test_layer_norm_sets_the_distance_from_the_origin():
    layer = ManifoldLayerNorm(spread=0.7, epsilon=1e-9)
    y, variables = layer.init_with_output(KEY, POINTS, K)
    close(g.dist2_0(y, K).mean(-1), 0.49)
    close(layer.apply(variables, g.mobius_scalar_mul(0.3, POINTS, K), K), y)


def test_batch_norm_centres_scales_and_remembers():
    layer, rows = ManifoldBatchNorm(momentum=0.0, epsilon=0), POINTS.reshape(10, 3, 4)
    variables = jax.jit(lambda: layer.init(KEY, POINTS, K, True))()
    variables["params"] = {"scale": jnp.array([1.0, 2, 3]), "bias": rows[0]}
    padded = np.concatenate([rows, np.full((2, 3, 4), np.nan)])
    train = jax.jit(lambda v, x: layer.apply(v, x, K, False, mask=np.arange(12) < 10, mutable=True))
    y, trained = train(variables, padded)

    centre, mean = g.expmap0(rows[0], K), g.weighted_midpoint(rows, None, K)
    gain = 0.5 * np.array([1, 2, 3]) / np.sqrt(g.dist2(mean, rows, K).mean(0))
    centred = g.mobius_add(-mean, rows, K)
    close(y[:10], g.mobius_add(centre, g.mobius_scalar_mul(gain, centred, K), K))
    close(np.sqrt(g.dist2(centre, y[:10], K).mean(0)), [0.5, 1, 1.5])
    close(jax.jit(lambda v: layer.apply(v, rows[:1], K, True))(trained), y[:1])


@pytest.mark.parametrize("block", [10_000, 200], ids=["whole", "in ragged blocks"])
def test_attention_is_a_midpoint_under_softmax_weights(block, monkeypatch):
    monkeypatch.setattr("camml_jax.nn.attention._BLOCK", block)
    layer, context = ManifoldAttention(), POINTS[::-1, :4]
    variables = jax.jit(layer.init)(KEY, POINTS, K)
    mask = np.tril(np.ones((5, 4), bool), -1)
    y = jax.jit(lambda v: layer.apply(v, POINTS, K, context, mask=mask))(variables)

    def mapped(x, name):
        tangents = g.logmap0(x, K).reshape(-1, 12) @ variables["params"][name]["kernel"]
        return g.expmap0(tangents.reshape(-1, 3, 4), K)

    queries = mapped(POINTS[1], "query")
    keys, values = (mapped(context[1], name) for name in ("key", "value"))
    weights = softmax(-2 * np.array(g.dist2(queries[3], keys[:3], K)), axis=0)
    close(y[1, 3], g.weighted_midpoint(values[:3], weights, K))
    close(y[1, 1], values[0])
    close(y[:, 0], 0)
    with pytest.raises(ValueError, match=r"`k` a scalar or \[factors\]"):
        layer.apply(variables, POINTS, np.ones(5))


@pytest.mark.parametrize(
    "layer",
    [ManifoldLayerNorm(), ManifoldBatchNorm(False), ManifoldAttention()],
    ids=lambda layer: type(layer).__name__,
)
def test_layers_are_smooth_through_zero_curvature(layer):
    variables = jax.jit(layer.init)(KEY, POINTS, K)

    def loss(k):
        return jnp.sin(3 * layer.apply(variables, POINTS, k, mutable=True)[0]).sum()

    evaluate = jax.jit(jax.value_and_grad(loss))
    (below, _), (_, slope), (above, _) = map(evaluate, (-0.1, 0.0, 0.1))
    assert slope == pytest.approx(float(above - below) / 0.2, rel=0.01)
