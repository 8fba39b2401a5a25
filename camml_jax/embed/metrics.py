"""Scores an embedding, a block of nodes at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from scipy import sparse

from camml_jax.embed import polar
from camml_jax.embed.polar import Points

_BLOCK = 2**21  # pairs in flight
_MOST_PAIRS = 10**10  # compared in one factor; past this, nodes are sampled


class Score(NamedTuple):
    """A mean over nodes, with the half-width of its 95% interval if they were a sample."""

    mean: float
    ci95: float
    nodes: int


def _score(values: np.ndarray, population: int) -> Score:
    unseen = 1 - len(values) / population
    ci95 = 1.96 * values.std() * np.sqrt(unseen / len(values))
    return Score(float(values.mean()), float(ci95), len(values))


@jax.jit
def _remoteness(points: Points, nodes: Array) -> Array:
    return polar.remoteness(points.take(nodes), points)


@jax.jit
def _distances(points: Points, nodes: Array) -> Array:
    return polar.distance(polar.half_chords(points.take(nodes), points), points.k)


def _rows(measure: jax.stages.Wrapped, points: Points, nodes: np.ndarray) -> Iterator[np.ndarray]:
    size = int(np.clip(_BLOCK // points.stretch.size, 1, len(nodes)))
    for start in range(0, len(nodes), size):
        block = nodes[start : start + size]
        yield from np.array(measure(points, np.resize(block, size)))[: len(block)]


def distortion(points: Points, sources: np.ndarray, distances: np.ndarray) -> Score:
    """Returns the mean of `|embedded / true - 1|`, given true `distances[sources, nodes]`."""
    means = []
    for embedded, true in zip(_rows(_distances, points, sources), distances, strict=True):
        means.append(np.abs(embedded[true > 0] / true[true > 0] - 1).mean(dtype=float))
    return _score(np.array(means), distances.shape[1])


def ranks(
    points: Points, links: sparse.csr_array, known: sparse.csr_array, most: int | None = None
) -> tuple[Score, float]:
    """Ranks each node's `links` among all the nodes to which it has no `known` link.

    Returns the mean average precision over nodes, and the mean rank over links. Ties count against.
    """
    factors, count = points.stretch.shape
    most = most or max(_MOST_PAIRS // (count * (1 if factors == 1 else 8 * factors)), 100)
    linked = np.flatnonzero(np.diff(links.indptr))
    nodes = np.random.default_rng(0).permutation(linked)[:most]
    precisions, ahead_of_links = [], []
    for node, row in zip(nodes, _rows(_remoteness, points, nodes), strict=True):
        wanted = np.sort(row[links.indices[links.indptr[node] : links.indptr[node + 1]]])
        row[known.indices[known.indptr[node] : known.indptr[node + 1]]] = row[node] = np.inf
        ahead = np.searchsorted(np.sort(row[row <= wanted[-1]]), wanted, side="right")
        found = np.arange(1, len(wanted) + 1)
        precisions.append(np.mean(found / (found + ahead)))
        ahead_of_links.append(ahead)
    mean_rank = 1 + float(np.concatenate(ahead_of_links).mean())
    return _score(np.array(precisions), len(linked)), mean_rank
