"""Few-shot node classification: the problem of `camml-graph`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from etils import epy

from camml_jax.problems.common import BUILT_IN, WithBackbone, backbone_option, by_class, data_option
from camml_jax.runs.method import CURVED_LAYERS, Method
from camml_jax.runs.options import DEFAULT, Needs, option
from camml_jax.runs.plan import Plan
from camml_jax.runs.problem import ACCURACY, Data

with epy.lazy_imports():  # so that `--help` and bad flags are answered at once
    import jax.numpy as jnp
    import numpy as np

    from camml_jax import nn, tasks
    from camml_jax.data import benchmarks, graphs
    from camml_jax.problems import baselines, classifier, metric_learning, node_features
    from camml_jax.runs import recipes, splits
    from camml_jax.tasks import graphs as graph_tasks

_SAMPLES = Needs("--backbone=gcn, or your own", lambda plan: plan.problem.backbone != "spectral")
_GCN = Needs("--backbone=gcn", lambda plan: plan.problem.backbone == "gcn")
_CURVED_GCN = Needs("a curved gcn", lambda plan: _GCN.holds(plan) and CURVED_LAYERS.holds(plan))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Graph(WithBackbone):
    """Labels a graph's nodes of classes that it has never seen, from a few examples of each.

    Attributes:
        backbone: `spectral` embeds the whole graph once, without labels, and learns a metric on
            that. `gcn` trains graph convolutions on sampled neighbours, and is the default only if
            `fanout`, `depth` or `aggregation` is given. A function of your own returns a Flax
            module over stacked graphs, as `nn.GCN` is.
        data: An `.npz` graph, or a folder with `edges.csv` and `nodes.csv`.
        split_seed: Seeds the split of the classes into train, val and test.
        ways: Classes in a task.
        shots: Support nodes for each class.
        queries: Query nodes for each class.
        fanout: Neighbours sampled for each node.
        depth: Graph convolutions, and so hops.
        width: The width of the layers, or the rank of the metric.
        aggregation: How neighbours are averaged, as in `nn.ManifoldGraphConv`.
    """

    kind, metric, has_prototypes = "graph", ACCURACY, True

    backbone: str | Callable = backbone_option("gcn", "spectral", tuned=True)
    data: str = data_option("An .npz graph, or a folder with edges.csv and nodes.csv.")
    split_seed: int = option(0, "Seeds the split of the classes.", may_change="in a test")
    ways: int = option(2, "Classes in a task.", 2, 1000, may_change="in a test")
    shots: int = option(1, "Support nodes a class.", 1, 1000, may_change="in a test")
    queries: int = option(5, "Query nodes a class.", 1, 1000, may_change="in a test")
    fanout: int = option(4, "Neighbours that gcn samples.", 1, 1000, tuned=True, needs=_SAMPLES)
    depth: int = option(2, "Convolutions of gcn, and so hops.", 1, 6, tuned=True, needs=_SAMPLES)
    width: int = option(32, "Width of the layers, or rank of the metric.", 1, 8192, needs=BUILT_IN)
    aggregation: str = option(
        "tangent",
        "How gcn averages neighbours.",
        of=("tangent", "midpoint"),
        tuned=True,
        needs=_CURVED_GCN,
    )

    def idle(self, plan: Plan) -> dict[str, str]:
        return {} if _GCN.holds(plan) else {"bfloat16": _GCN.what}

    def defaults(self, method: Method) -> dict[str, Any]:
        chosen: dict[str, Any] = {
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
        asks_for_gcn = {self.fanout, self.depth, self.aggregation} != {DEFAULT}
        if self.backbone == "spectral" or (self.backbone is DEFAULT and not asks_for_gcn):
            chosen |= {
                "backbone": "spectral",
                "steps": 100,
                "meta_batch": 8,
                "inner_steps": 1,
                "eval_inner_steps": 1,
                "eval_every": 20,
                "val_tasks": 500,
                "validate_start": True,
                "outer_rate": 3e-4,
                "inner_rate": 0.01,
                "point_spread": 0.01,
            }
        return chosen

    def read(self) -> Data:
        return self._data(self.ways, ("train", "val", "test"))

    def read_test(self, trained_on: Graph, shape: Any) -> Data:
        # The split depends on the ways, so the run's own data keeps those of its training.
        data = self._data(trained_on.ways if self.data == trained_on.data else self.ways, ("test",))
        if [*data.shape] != [*shape]:
            kin = "its own graph" if self.backbone == "spectral" else f"{shape[0]} features a node"
            raise ValueError(f"the run reads only {kin}: train a new one on {self.data}")
        return data

    def _data(self, least: int, used: tuple[str, ...]) -> Data:
        """Returns the tasks of the `used` splits, with at least `least` classes in each."""
        graph = graphs.load(self.data)
        digests, samplers, classes = _node_digests(graph), {}, {}
        sizes = {"ways": self.ways, "shots": self.shots, "queries": self.queries}
        for split, names in benchmarks.split_classes(graph.names, self.split_seed, least).items():
            places = {name: place for place, name in enumerate(names)}
            # The last entry is for unlabelled nodes, whose label is -1.
            labels = np.array([*(places.get(name, -1) for name in graph.names), -1])[graph.labels]
            classes[split] = by_class(labels, names, digests)
            if split in used:
                samplers[split] = tasks.ClassSampler.create(labels, names, split, **sizes)

        own, whole = node_features.spectral(graph), splits.fingerprint([digests])
        untrained = jnp.asarray(node_features.diffused(graph, own))
        episodes_of: Callable
        if self.backbone == "spectral":
            learned = node_features.learned(graph, own)
            episodes_of = functools.partial(metric_learning.FeatureEpisodes, jnp.asarray(learned))
            shape = [whole]  # these features mean nothing in another graph
        else:
            episodes_of, shape = self.neighbourhoods(graph), [graph.features.shape[1]]
        return Data(
            {split: episodes_of(sampler) for split, sampler in samplers.items()},
            shape,
            classes,
            self.data,
            notes={"unlabelled_test_nodes": "seen"},
            baselines={"nearest mean of diffused features": baselines.nearest_mean},
            baseline_episodes=metric_learning.FeatureEpisodes(untrained, samplers["test"]),
            pinned={"graph": whole},
        )

    def neighbourhoods(self, graph: graphs.Graph) -> Callable[..., tasks.Episodes]:
        """Returns a function from a `ClassSampler` to tasks of sampled neighbourhoods."""
        adjacency = graph_tasks.Rows.of(graph.adjacency)
        features = graph_tasks.Rows.of(graph_tasks.unit_scaled(graph.features))
        return functools.partial(
            graph_tasks.NodeEpisodes, adjacency, features, fanout=self.fanout, depth=self.depth
        )

    def recipe(self, plan: Plan, shape: Any) -> recipes.Recipe:
        if self.backbone == "spectral":
            return metric_learning.recipe(plan, [0.0] * node_features.WIDTH, self.width)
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
