"""The experiment of `camml-graph`."""

import numpy as np

from camml_experiments.experiment import Experiment
from camml_experiments.request import Request
from camml_jax.data import graphs
from camml_jax.data.benchmarks import split_classes
from camml_jax.runs.graphs import build
from camml_jax.runs.settings import GraphSettings
from camml_jax.tasks import ClassSampler
from camml_jax.tasks.graphs import NodeEpisodes, Rows, unit_scaled


def node_episodes(settings: GraphSettings, graph: graphs.Graph) -> dict[str, NodeEpisodes]:
    adjacency, features = Rows.of(graph.adjacency), Rows.of(unit_scaled(graph.features))
    episodes = {}
    for split, names in split_classes(graph.names, settings.split_seed, settings.ways).items():
        # The last entry is for unlabelled nodes, whose label is -1.
        number = np.array(
            [names.index(name) if name in names else -1 for name in [*graph.names, None]]
        )
        sampler = ClassSampler.create(
            number[graph.labels],
            names,
            split,
            ways=settings.ways,
            shots=settings.shots,
            queries=settings.queries,
        )
        episodes[split] = NodeEpisodes(
            adjacency, features, sampler, settings.fanout, settings.depth
        )
    return episodes


def experiment(request: Request) -> Experiment:
    graph = graphs.load(request.settings.data)
    return Experiment(node_episodes(request.settings, graph), graph.features.shape[1:], build)
