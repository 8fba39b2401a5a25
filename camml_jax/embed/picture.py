"""Draws an embedding: a panel for each factor, with links as geodesics."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from scipy import sparse

from camml_jax import geometry
from camml_jax.embed import graphs, polar, search

if TYPE_CHECKING:
    from camml_jax.embed import Embedding

_MOST_LINKS = 3000
_MOST_NODES = 20_000
_MOST_PANELS = 8
_LABELS = 12
_ALONG = np.linspace(0, 1, 33)


def drawn_links(links: sparse.csr_array, is_hierarchy: bool) -> np.ndarray:
    """Returns `[links, 2]`. A hierarchy shows each node's lowest ancestor, from the top down."""
    if not is_hierarchy:
        ends = np.transpose(sparse.triu(links).nonzero())
        # Where lengths differ, the short links show the shape.
        shuffled = np.random.default_rng(0).permutation(ends)
        return shuffled[np.argsort(links[*shuffled.T], kind="stable")[:_MOST_LINKS]]
    parents, below = graphs.lowest_ancestors(links), links.astype(bool).sum(0)
    children = np.flatnonzero(parents >= 0)
    children = children[np.argsort(-below[children], kind="stable")[:_MOST_LINKS]]
    return np.c_[children, parents[children]]


def geodesics(points: np.ndarray, ends: np.ndarray, k: np.ndarray) -> np.ndarray:
    """Returns `[links, samples, factors, width]` for `points[nodes, factors, width]`."""
    x, y = points[ends.T][:, :, None]
    return np.asarray(geometry.geodesic(_ALONG[:, None], x, y, k))


def _panel(
    axes: Axes, points: np.ndarray, curves: np.ndarray, k: float, labels: dict[int, str]
) -> None:
    dots = points[:: -(-len(points) // _MOST_NODES)]
    plane = np.eye(points.shape[1], 2)
    if points.shape[1] > 2:
        # Directions, not coordinates, since a sphere's far side is very far out.
        directions = dots / (np.linalg.norm(dots, axis=1, keepdims=True) + 1e-30)
        plane = np.linalg.eigh(np.cov(directions.T))[1][:, :-3:-1]
    axes.add_collection(LineCollection(list(curves @ plane), linewidths=0.3, alpha=0.6))
    axes.plot(*(dots @ plane).T, "k.", markersize=np.clip(60 / np.sqrt(len(dots)), 0.5, 5))
    reach = 1.05 * np.abs(dots @ plane).max()
    if k:
        radius = abs(k) ** -0.5  # the ball's edge, or the sphere's equator
        axes.add_patch(Circle((0, 0), radius, fill=False, color="grey", ls="-" if k < 0 else ":"))
        reach = min(reach, 4 * radius) if k > 0 or reach < radius / 3 else 1.05 * radius
    written: list[np.ndarray] = []
    for node, name in labels.items():
        spot = points[node] @ plane
        if all((np.abs(spot - other) > [0.5 * reach, 0.07 * reach]).any() for other in written):
            axes.text(
                spot[0],
                spot[1],
                name[:24],
                fontsize=7,
                color="firebrick",
                ha="left" if spot[0] < 0 else "right",
                clip_on=True,
            )
            written.append(spot)
    axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")


def draw(path: Path, embedding: "Embedding", links: sparse.csr_array, is_hierarchy: bool) -> None:
    """Saves the picture. A factor of more than two dimensions is projected onto a plane."""
    dims, shown = embedding.space.dims, embedding.space.dims[:_MOST_PANELS]
    # Scaled to about 1, whatever the graph's units, for the sake of float32.
    scale = np.median(np.linalg.norm(embedding.points, axis=1))
    points = polar.padded(embedding.points / scale, dims)[: len(shown)].transpose(2, 0, 1)
    k = embedding.k[: len(shown)] * scale**2
    curves = geodesics(points, drawn_links(links, is_hierarchy), k)
    busiest = np.argsort(-np.bincount(links.indices), kind="stable")[:_LABELS]
    labels = {node: embedding.names[node] for node in busiest}

    rows, side = -(-len(shown) // 4), 6 if len(shown) == 1 else 4
    columns = -(-len(shown) // rows)
    # A dollar sign in a user's name is not mathematics, and a missing glyph is no fault.
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = Figure((side * columns, side * rows + 0.3), layout="constrained")
        for i, dim in enumerate(shown):
            axes = figure.add_subplot(rows, columns, i + 1)
            _panel(axes, points[:, i, :dim], curves[:, :, i, :dim], k[i], labels)
            title = f"{search.signature([dim], [k[i]])}, k = {embedding.k[i]:.3g}"
            axes.set_title(title + (", projected" if dim > 2 else ""))
            axes.set_axis_off()
        figure.savefig(path, dpi=130)
