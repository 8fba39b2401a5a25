"""Few-shot node classification: the problem of `camml-graph`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from etils import epy

from camml_jax.problems.common import BUILT_IN, WithBackbone, backbone_option, by_class, data_option
from camml_jax.runs.method import CURVED_LAYERS, Method
from camml_jax.runs.options import option
from camml_jax.runs.plan import Plan
from camml_jax.runs.problem import ACCURACY, Data

with epy.lazy_imports():  # so that `--help` and bad flags are answered at once
    import jax.numpy as jnp
    import numpy as np

    from camml_jax import nn, tasks
    from camml_jax.data import benchmarks, graphs
    from camml_jax.problems import classifier
    from camml_jax.runs import recipes
    from camml_jax.tasks import graphs as graph_tasks


@dataclasses.dataclass(frozen=True, kw_only=True)
class Graph(WithBackbone):
    """Labels a graph's nodes of classes that it has never seen, from a few examples of each.

    Attributes:
        backbone: `gcn`, or a function that returns a Flax module over stacked graphs, as `nn.GCN`.
        data: An `.npz` graph, or a folder with `edges.csv` and `nodes.csv`.
        split_seed: Seeds the split of the classes into train, val and test.
        ways: Classes in a task.
        shots: Support nodes for each class.
        queries: Query nodes for each class.
        fanout: Neighbours sampled for each node.
        depth: Graph convolutions, and so hops.
        width: The width of the layers.
        aggregation: How neighbours are averaged, as in `nn.ManifoldGraphConv`.
    """

    kind, metric, has_prototypes = "graph", ACCURACY, True

    backbone: str | Callable = backbone_option("gcn")
    data: str = data_option("An .npz graph, or a folder with edges.csv and nodes.csv.")
    split_seed: int = option(0, "Seeds the split of the classes.", may_change="in a test")
    ways: int = option(2, "Classes in a task.", 2, 1000, may_change="in a test")
    shots: int = option(1, "Support nodes a class.", 1, 1000, may_change="in a test")
    queries: int = option(5, "Query nodes a class.", 1, 1000, may_change="in a test")
    fanout: int = option(4, "Neighbours sampled for each node.", 1, 1000)
    depth: int = option(2, "Graph convolutions, and so hops.", 1, 6)
    width: int = option(32, "Width of the layers.", 1, 8192, needs=BUILT_IN)
    aggregation: str = option(
        "tangent", "How neighbours are averaged.", of=("tangent", "midpoint"), needs=CURVED_LAYERS
    )

    def defaults(self, method: Method) -> dict[str, Any]:
        return {
            "steps": 300,
            "meta_batch": 2,
            "inner_steps": 2,
            "eval_inner_steps": 2,
            "eval_every": 50,
            "outer_rate": 5e-3,
            "inner_rate": 0.1,
            "point_spread": 0.05,
            "multi_step_loss": False,
            "gap_layers": "backbone.*kernel$",
        }

    def read(self) -> Data:
        return self.data_of(graphs.load(self.data), self.ways)

    def read_test(self, trained_on: Graph, shape: Any) -> Data:
        graph = graphs.load(self.data)
        if graph.features.shape[1] != shape[0]:
            raise ValueError(
                f"the run reads {shape[0]} features a node, and {self.data} has "
                f"{graph.features.shape[1]}: test on a graph with the same features"
            )
        # The split depends on the ways, so the run's own data keeps those of its training.
        ways = trained_on.ways if self.data == trained_on.data else self.ways
        return self.data_of(graph, ways, ("test",))

    def data_of(
        self, graph: graphs.Graph, least: int, used: tuple[str, ...] = ("train", "val", "test")
    ) -> Data:
        """Returns a graph's tasks, with at least `least` classes in each split."""
        adjacency = graph_tasks.Rows.of(graph.adjacency)
        features = graph_tasks.Rows.of(graph_tasks.unit_scaled(graph.features))
        digests, episodes, classes = _node_digests(graph), {}, {}
        sizes = {"ways": self.ways, "shots": self.shots, "queries": self.queries}
        for split, names in benchmarks.split_classes(graph.names, self.split_seed, least).items():
            places = {name: place for place, name in enumerate(names)}
            # The last entry is for unlabelled nodes, whose label is -1.
            labels = np.array([*(places.get(name, -1) for name in graph.names), -1])[graph.labels]
            classes[split] = by_class(labels, names, digests)
            if split in used:
                sampler = tasks.ClassSampler.create(labels, names, split, **sizes)
                episodes[split] = graph_tasks.NodeEpisodes(
                    adjacency, features, sampler, self.fanout, self.depth
                )
        return Data(episodes, graph.features.shape[1:], classes, self.data)

    def recipe(self, plan: Plan, shape: Any) -> recipes.Recipe:
        method, manifold = plan.method, classifier.backbone_manifold(plan.method)
        backbone: Any
        if self.has_own_backbone:
            backbone = self.own_backbone(manifold)
        else:
            aggregation: Any = self.aggregation
            backbone = nn.GCN((self.width,) * self.depth, manifold, aggregation, method.dtype)
        ends, ones = jnp.zeros((2, 1), jnp.int32), jnp.ones((2, 1))
        pair = graph_tasks.stacked(jnp.zeros((2, 1, *shape)), ends, ends, ones, ones)
        model = nn.Classifier(backbone, classifier.head(method))
        return classifier.recipe(plan, model, tasks.Examples(pair, jnp.eye(2)))


def _node_digests(graph: graphs.Graph) -> np.ndarray:
    """Hashes each node's features and neighbours, in integer arithmetic that wraps round."""

    def mixed(count: int, seed: int) -> np.ndarray:
        return np.random.PCG64(seed).random_raw(count) | np.uint64(1)

    bits = graph.features.astype(np.float32)
    bits.data = bits.data.view(np.uint32).astype(np.uint64)
    nodes, width = bits.shape
    return bits @ mixed(width, 0) + graph.adjacency.astype(np.uint64) @ mixed(nodes, 1)
