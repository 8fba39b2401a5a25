"""Labels the rest of a graph from a few labelled nodes, with no trained run."""

from typing import NamedTuple

import numpy as np

from camml_jax.data.graphs import Graph
from camml_jax.data.vectors import unit
from camml_jax.pretrained.nearest_mean import NearestMean
from camml_jax.problems import node_features

_SHARPNESS = 7.0  # near the likeliest on validation classes of a citation and a co-purchase graph


class Labelled(NamedTuple):
    """What `label_nodes` found.

    Attributes:
        nodes: The numbers of the nodes that had no label, `[unlabelled]`.
        probabilities: `[unlabelled, classes]`.
        classes: The names of its columns.
        held_out: For each labelled node whose class has another, whether the rest label it rightly.
    """

    nodes: np.ndarray
    probabilities: np.ndarray
    classes: list[str]
    held_out: np.ndarray


def label_nodes(graph: Graph) -> Labelled:
    """Embeds every node as `camml-graph` does, and labels each by the nearest class mean.

    Args:
        graph: From `data.graphs.load`. Its nodes with the label -1 are the ones to label.

    Raises:
        ValueError: If fewer than two classes have a labelled node, or every node has a label.
    """
    is_known = graph.labels >= 0
    present, labels = np.unique(graph.labels[is_known], return_inverse=True)
    if len(present) < 2:
        raise ValueError(f"two classes or more need a labelled node, and {len(present)} have one")
    if is_known.all():
        raise ValueError("every node has a label: leave it out for the nodes to predict")
    points = unit(node_features.learned(graph, node_features.spectral(graph)))
    classifier = NearestMean.fit_points(points[is_known], labels, _SHARPNESS)
    probabilities, classes = (
        classifier.at_points(points[~is_known]),
        [graph.names[i] for i in present],
    )
    return Labelled(np.flatnonzero(~is_known), probabilities, classes, classifier.held_out)
