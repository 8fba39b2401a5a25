"""The untrained baselines, and the features that the default graph learner starts from."""

import jax
import numpy as np
import pytest
from scipy import sparse

from camml_jax import meta, tasks
from camml_jax.data import graphs
from camml_jax.problems import Graph, Reinforcement, baselines, node_features
from camml_jax.runs import options
from tests import plans


def test_the_gaussian_process_by_hand():
    """With one point, the posterior mean is its value times the kernel, less a little noise."""
    support = tasks.Examples(np.float32([[0]]), np.float32([[2]]))
    query = tasks.Examples(np.float32([[1.75]]), np.float32([[0]]))
    error = baselines.smooth_curve(meta.Task(support, query))
    assert error == pytest.approx((2 * np.exp(-0.5) / 1.0001) ** 2, rel=1e-5)


def test_a_point_that_keeps_still_pays_its_distance_at_every_step():
    data = plans.plan(Reinforcement, horizon=10).problem.read()
    task = data.episodes["test"].plan(jax.random.key(0))
    assert data.baselines["no action"](task) == pytest.approx(-10 * np.linalg.norm(task.task), 1e-5)


def test_each_stage_of_the_node_features_separates_classes_better():
    """Three features follow the class under noise, and sixty larger ones are noise alone."""
    rng, labels = np.random.default_rng(0), np.arange(600) % 3
    senders = rng.integers(600, size=1500)
    receivers = (senders + 3 * rng.integers(200, size=1500) + (rng.random(1500) < 0.1)) % 600
    columns = [np.eye(3)[labels] + rng.normal(0, 0.7, (600, 3)), rng.choice([-1, 1], (600, 60))]
    adjacency = graphs.undirected(senders, receivers, 600)
    graph = graphs.Graph(adjacency, sparse.csr_array(np.hstack(columns)), labels, [*"abc"])

    def accuracy(features):
        parts = (tasks.Examples(features[s], np.eye(3)[labels[s]]) for s in np.s_[:15, 15:])
        return baselines.nearest_mean(meta.Task(*parts))

    own = node_features.spectral(graph)
    diffused = node_features.diffused(graph, own)
    learned = node_features.learned(graph, own)
    assert accuracy(own) + 0.05 < accuracy(diffused) < accuracy(learned) - 0.05


def test_graph_convolutions_stay_for_those_who_ask_and_for_earlier_runs():
    assert plans.plan(Graph).problem.backbone == "spectral"
    assert plans.plan(Graph, fanout=4).problem.backbone == "gcn"
    assert options.as_before(Graph(), {"fanout": 4}).backbone == "gcn"
