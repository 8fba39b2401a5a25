import flax.linen
import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pytest
from jax import lax, test_util

from camml_jax import geometry, nn
from camml_jax.nn.flat import ConvNorm

KEY = jax.random.key(0)


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape))


def stock_convolution(images, kernel):
    return lax.conv_general_dilated(
        images, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def test_pooling_before_normalising_changes_nothing(float64):
    block, x = ConvNorm(4, pool=True), normal(3, 7, 6, 2)
    params = {
        "kernel": normal(3, 3, 2, 4),
        "scale": jnp.array([1.5, -0.7, 0.3, -2]),
        "bias": normal(4),
    }

    def textbook(p):
        y = stock_convolution(x, p["kernel"])
        y = (y - y.mean((0, 1, 2))) / jnp.sqrt(y.var((0, 1, 2)) + 1e-5) * p["scale"] + p["bias"]
        return flax.linen.max_pool(y, (2, 2), (2, 2))

    ours = jax.jit(lambda p: block.apply({"params": p}, x))
    np.testing.assert_allclose(ours(params), textbook(params), atol=1e-10)
    test_util.check_grads(ours, (params,), order=2, modes=["rev"], eps=1e-6)


@pytest.mark.parametrize("literal", [False, True])
def test_fused_dense_layers_agree_with_stand_alone_ones(literal, float64):
    manifold, x = nn.Manifold(2, literal=literal), normal(5, 3)
    network = nn.MLP((6, 4), manifold)
    variables = network.init(KEY, x)
    p, g = variables["params"], variables["geometry"]
    ks = [nn.bounded(g[f"manifold_{i}"]["curvature"] * (i + 1)) for i in range(2)]
    g["manifold_1"]["curvature"] *= 2

    def point(layer, name, dim):
        return nn.TangentPoint(manifold).apply({"geometry": g[f"rebase_{layer}"][name]}, dim)

    first = manifold.split(jax.nn.relu(x @ p["dense_0"]["kernel"] + p["dense_0"]["bias"]))
    first = nn.curved.project(point(0, "source", 3), first, ks[0], manifold)
    points = geometry.expmap(point(0, "source", 3), first * manifold.unit(3), ks[0])
    own = {
        "params": {"dense": p["dense_1"]},
        "geometry": {"target": g["rebase_0"]["target"], "source": g["rebase_1"]["source"]},
    }
    points = nn.ManifoldDense(4, manifold).apply(own, points, *ks)
    expected = geometry.logmap(point(1, "target", 2), points, ks[1]) / manifold.unit(2)
    np.testing.assert_allclose(
        network.apply(variables, x).values, expected.reshape(5, 4), atol=1e-10
    )


def test_stand_alone_layers_compose_and_stay_off_the_edge():
    class Network(flax.linen.Module):
        @flax.linen.compact
        def __call__(self, indices):
            manifold = nn.Manifold(2)
            k = nn.Curvature(manifold)()
            points = nn.ManifoldConv(4, manifold)(
                nn.ManifoldEmbed(9, (2, 3), 0.3)(indices, k), k, k
            )
            return nn.HyperplaneClassifier(5)(points, k), geometry.is_on_manifold(points, k)

    (logits, inside), _ = jax.jit(Network().init_with_output)(
        KEY, jnp.arange(32).reshape(2, 4, 4) % 9
    )
    assert logits.shape == (2, 2, 2, 5)
    assert inside.all() and np.isfinite(logits).all()

    layer, x = nn.ManifoldDense(64, nn.Manifold(1)), normal(8, 1, 1600) / 80
    variables = jax.jit(layer.init)(KEY, x, -1.0, -1.0)
    assert jnp.linalg.norm(layer.apply(variables, x, -1.0, -1.0), axis=-1).max() < 0.9
    grads = jax.jit(jax.grad(lambda v: layer.apply(v, x, -1.0, -1.0).sum()))(variables)
    assert jnp.abs(grads["params"]["dense"]["kernel"]).max() > 1e-3


def test_tangent_points_stay_inside_at_any_stored_curvature():
    point = nn.TangentPoint(nn.Manifold(2)).apply({"geometry": {"point": jnp.full((2, 3), 1e4)}}, 3)
    assert geometry.is_on_manifold(point, nn.bounded(jnp.array(-1e9))).all()


def test_layers_are_continuous_in_curvature_unless_literal():
    def jump(**options):
        x, variables = normal(4, 3), nn.MLP((4,), nn.Manifold(2, fixed=0.0)).init(KEY, normal(4, 3))
        sides = [
            nn.MLP((4,), nn.Manifold(2, fixed=k, **options)).apply(variables, x).values
            for k in (-1e-6, 0, 1e-6)
        ]
        return np.ptp(np.stack(sides), axis=0).max()

    assert jump() < 1e-5 < 0.1 < jump(literal=True)


@pytest.mark.parametrize(
    ("backbone", "shape", "layers"),
    [(lambda m: nn.MLP((8, 8), m), (6, 3), 2), (lambda m: nn.Conv4(4, m), (3, 16, 16, 1), 4)],
)
def test_curvature_acts_in_every_layer_and_adds_only_geometry(backbone, shape, layers):
    x, curved = normal(*shape), backbone(nn.Manifold(2))
    variables, flat = jax.jit(curved.init)(KEY, x), jax.jit(backbone(None).init)(KEY, x)
    jax.tree.map(np.testing.assert_array_equal, variables["params"], flat["params"])
    grads = jax.jit(jax.grad(lambda v: jnp.sin(curved.apply(v, x).values).sum()))(variables)[
        "geometry"
    ]
    assert all((jnp.abs(grads[f"manifold_{i}"]["curvature"]) > 1e-5).all() for i in range(layers))


def test_shared_curvature_is_one_variable():
    variables = jax.eval_shape(
        nn.MLP((4, 4, 4), nn.Manifold(2, shared=True)).init, KEY, normal(1, 3)
    )
    assert [name for name in variables["geometry"] if "manifold" in name] == ["manifold_0"]


def test_attention_follows_equation_21():
    head, x, conformal = (
        nn.AttentionHead(nn.Manifold(2), "per_class", 3),
        normal(4, 6),
        jnp.array([2.2, 1.7]),
    )
    classes, kernel, offset = normal(3, 1, 6, seed=1), normal(2, 2), normal(2)
    variables = {
        "params": {"classes": classes, "bias": jnp.zeros(3)},
        "geometry": {"attention": kernel, "attention_bias": offset},
    }
    products = (x[1] * classes[2, 0]).reshape(2, 3).sum(1) * (conformal / 2) ** 2
    expected = 2 * jax.nn.softmax(products @ kernel + offset) @ products
    assert head.apply(variables, nn.Features(x, conformal))[1, 2] == pytest.approx(
        float(expected), rel=1e-5
    )


def small_graph():
    """Node 4 is isolated and node 3 has no features. There is a self-loop and a repeated edge."""
    senders, receivers = np.array([[0, 1, 1, 2, 2, 2, 3], [1, 0, 2, 1, 1, 2, 0]])
    nodes = normal(5, 3).at[3].set(0)
    return jraph.GraphsTuple(nodes, None, receivers, senders, None, np.array([5]), np.array([7]))


@pytest.mark.parametrize("aggregation", ["tangent", "midpoint"])
class TestGraphConvolution:
    def test_zero_curvature_is_the_flat_layer(self, aggregation):
        graph = small_graph()
        layer = nn.ManifoldGraphConv(
            4, nn.Curvature(nn.Manifold(2, fixed=0.0, spread=0)), aggregation
        )
        (result, _), variables = layer.init_with_output(KEY, graph)
        adjacency = np.eye(5)
        np.add.at(adjacency, (graph.receivers, graph.senders), 1)
        mixed = adjacency / adjacency.sum(1, keepdims=True) @ graph.nodes
        expected = jax.nn.relu(mixed @ variables["params"]["dense"]["kernel"])
        np.testing.assert_allclose(result.nodes, expected, atol=1e-5)

    def test_relabelling_padding_and_second_derivatives(self, aggregation):
        graph, layer = (
            small_graph(),
            nn.ManifoldGraphConv(16, nn.Curvature(nn.Manifold(4)), aggregation),
        )
        variables, apply = (
            jax.jit(layer.init)(KEY, graph),
            jax.jit(lambda v, g: layer.apply(v, g)[0]),
        )
        result, order = apply(variables, graph), np.array([3, 0, 4, 1, 2])
        place = np.argsort(order)
        relabelled = graph._replace(
            nodes=graph.nodes[order], senders=place[graph.senders], receivers=place[graph.receivers]
        )
        np.testing.assert_allclose(
            apply(variables, relabelled).nodes, result.nodes[order], atol=1e-5
        )

        padded = jraph.pad_with_graphs(jraph.batch([graph, relabelled]), 14, 20, 4)
        np.testing.assert_allclose(apply(variables, padded).nodes[:5], result.nodes, atol=1e-5)
        pooled = nn.pool_graphs(apply(variables, padded))
        np.testing.assert_allclose(pooled[:2], [result.nodes.mean(0)] * 2, atol=1e-5)

        def loss(v):
            return jnp.square(nn.pool_graphs(apply(v, padded))).sum(
                1
            ) @ jraph.get_graph_padding_mask(padded)

        second = jax.jit(
            jax.grad(lambda v: sum((g * g).sum() for g in jax.tree.leaves(jax.grad(loss)(v))))
        )
        assert all(np.isfinite(g).all() for g in jax.tree.leaves(second(variables)))
