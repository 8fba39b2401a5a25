"""Graph convolution on a product manifold, for `jraph.GraphsTuple`."""

from collections.abc import Sequence
from typing import Any, Literal

import chex
import flax.linen as nn
import jax.numpy as jnp
import jraph
from jax import Array

from camml_jax import geometry
from camml_jax.nn.backbones import Features
from camml_jax.nn.curved import Curvature, Manifold, Rebase, curvatures


class ManifoldGraphConv(nn.Module):
    """A dense layer, a mean over each node and its senders, ReLU, and a change of tangent point.

    It takes a graph whose nodes `[nodes, inputs]` are tangent vectors, and whose `edges` are `None`
    or weights `[edges]`. It returns the graph with nodes `[nodes, features]`, and the conformal
    factors at their tangent point.

    Attributes:
        features: The width of the result.
        curvature: Without one, the layer is the flat `relu(D⁻¹(A + I)(XW + b))`.
        aggregation: Whether the mean is taken in the `tangent` space or, as a weighted `midpoint`,
            on the manifold.
        kernel_init: Initialises `W`.
        dtype: The precision of the dense layer.
    """

    features: int
    curvature: Curvature | None = None
    aggregation: Literal["tangent", "midpoint"] = "tangent"
    kernel_init: Any = nn.initializers.lecun_normal()
    dtype: Any = None

    @nn.compact
    def __call__(self, graph: jraph.GraphsTuple) -> tuple[jraph.GraphsTuple, Array | None]:
        dense = nn.Dense(
            self.features, kernel_init=self.kernel_init, dtype=self.dtype, name="dense"
        )
        nodes = dense(graph.nodes)
        nodes = nodes.astype(jnp.promote_types(nodes.dtype, "float32"))
        count, loops = len(nodes), jnp.arange(len(nodes))
        senders, receivers = (jnp.concatenate([e, loops]) for e in (graph.senders, graph.receivers))
        edges = jnp.ones(len(graph.senders)) if graph.edges is None else graph.edges
        chex.assert_shape(edges, graph.senders.shape, custom_message="edges are None or weights")
        weights = jnp.concatenate([edges, jnp.ones(count)]).astype(nodes.dtype)

        def midpoints(points: Array, k: Array) -> Array:
            return geometry.segment_midpoint(
                points[senders], weights, k, ids=receivers, segments=count
            )

        is_curved = self.curvature and not self.curvature.manifold.gains
        if self.curvature and is_curved and self.aggregation == "midpoint":
            nodes, conformal = Rebase(self.curvature, name="rebase")(nodes, midpoints)
            return graph._replace(nodes=nn.relu(nodes)), conformal
        nodes = nn.relu(_mean(nodes[senders], weights, receivers, count))
        if not self.curvature:
            return graph._replace(nodes=nodes), None
        nodes, conformal = Rebase(self.curvature, name="rebase")(nodes)
        return graph._replace(nodes=nodes), conformal


def _mean(values: Array, weights: Array, ids: Array, count: int) -> Array:
    totals = jraph.segment_sum(weights, ids, count)
    return (
        jraph.segment_sum(values * weights[:, None], ids, count)
        / jnp.where(totals == 0, 1, totals)[:, None]
    )


def pool_graphs(graph: jraph.GraphsTuple, weights: Array | None = None) -> Array:
    """Averages the nodes of each graph in a batch.

    Args:
        graph: Batched graphs, with nodes `[nodes, width]`.
        weights: `[nodes]`, equal by default.

    Returns:
        `[graphs, width]`, with zeros for an empty graph.
    """
    graphs, count = len(graph.n_node), len(graph.nodes)
    owners = jnp.repeat(jnp.arange(graphs), graph.n_node, total_repeat_length=count)
    return _mean(graph.nodes, jnp.ones(count) if weights is None else weights, owners, graphs)


class GCN(nn.Module):
    """A backbone for graphs stacked on a leading axis, with one feature vector for each.

    `globals[graphs, nodes]` weighs the nodes that it pools: one alone, to classify that node.
    Node features should have lengths near 1. It returns `Features` of shape `[graphs, width]`.

    Attributes:
        widths: The width of each graph convolution.
        manifold: How features are curved, or `None` for a flat network.
        aggregation: As in `ManifoldGraphConv`.
        dtype: The precision of the dense layers.
    """

    widths: Sequence[int]
    manifold: Manifold | None = None
    aggregation: Literal["tangent", "midpoint"] = "tangent"
    dtype: Any = None

    @nn.compact
    def __call__(self, stacked: jraph.GraphsTuple, weights: None = None) -> Features:
        graphs, size = stacked.globals.shape
        offsets = size * jnp.arange(graphs)[:, None]
        graph = jraph.GraphsTuple(
            nodes=stacked.nodes.reshape(graphs * size, -1),
            edges=stacked.edges.ravel(),
            senders=(stacked.senders + offsets).ravel(),
            receivers=(stacked.receivers + offsets).ravel(),
            globals=None,
            n_node=jnp.full(graphs, size),
            n_edge=jnp.full(graphs, stacked.edges.shape[1]),
        )
        for layer, (width, curvature) in enumerate(
            zip(self.widths, curvatures(self.manifold), strict=False)
        ):
            start = nn.initializers.lecun_normal() if layer else nn.initializers.normal(1.0)
            conv = ManifoldGraphConv(
                width, curvature, self.aggregation, start, self.dtype, name=f"conv_{layer}"
            )
            graph, conformal = conv(graph)
        return Features(pool_graphs(graph, stacked.globals.ravel()), conformal)
