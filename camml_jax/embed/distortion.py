"""Fits the distances of a graph: the loss is the mean of `|embedded / true - 1|`."""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from camml_jax.embed import graphs, metrics, polar, search
from camml_jax.embed.polar import Descent, Points, Polar
from camml_jax.embed.settings import Settings

_TABLE = 2**27  # stored distances; past 11,585 nodes they start from a sample of the nodes
_STEP_PAIRS = 2**22  # at most
_STEP_SOURCES = 32  # at most
_TRIAL_NODES = 1024
_TRIAL_STEPS = 1000
_TRIAL_RATE = 3  # a trial has far to go in few steps
_TEST_SOURCES = 32
_WIDEST_RANGE = 1e12  # of lengths; their squares' ratios must fit in float32
_RATES = polar.Rates(radius=0.015, turn=0.025, bend=0.05, b2=0.99)
_log = logging.getLogger(__name__)


class Table(NamedTuple):
    """Distances from some nodes to all, in units of their mean."""

    sources: Array  # [sources]
    distances: Array  # [sources, nodes]
    key: Array
    rate: float


def _errors(points: Points, sources: Array, distances: Array) -> Array:
    # Only one end of each pair has a gradient, which is half of the whole, so k takes half too.
    k = (points.k + lax.stop_gradient(points.k)) / 2
    embedded = polar.distance(polar.half_chords(points.take(sources), points), k)
    return jnp.where(distances > 0, embedded / jnp.where(distances > 0, distances, 1) - 1, 0)


def step(descent: Descent, table: Table, now: Array, steps: Array) -> Descent:
    """Compares a few sources' distances to all nodes with the graph's."""
    count, nodes = table.distances.shape
    shape = (int(np.clip(_STEP_PAIRS // nodes, 4, _STEP_SOURCES)),)
    rows = jax.random.randint(jax.random.fold_in(table.key, now), shape, 0, count, jnp.int32)
    sources, distances = table.sources[rows], table.distances[rows]
    points = polar.place(descent.params)
    errors, pull_back = jax.vjp(lambda points: _errors(points, sources, distances), points)
    # The loss is quadratic within a width that shrinks from 10% to 0.3%.
    width = 0.1 * 0.03 ** polar.progress(now, steps)
    (pulls,) = pull_back(jnp.clip(errors / width, -1, 1))
    return polar.descend(descent, pulls, now, steps, _RATES.times(table.rate))


def _scaling(distances: np.ndarray, dim: int) -> np.ndarray:
    """Returns classical scaling `[nodes, dim]` of a square table, the widest axis first."""
    squares = distances[:, :256].astype(float) ** 2
    squares -= squares.mean(0)
    left, sizes, _ = np.linalg.svd(squares - squares.mean(1, keepdims=True), full_matrices=False)
    axes = np.pad(left * np.sqrt(sizes), [(0, 0), (0, dim)])[:, :dim]
    return axes * (0.7 / np.sqrt(np.square(axes).sum(1).mean()))


class Distortion:
    """The task of fitting the distances in a symmetric, connected graph."""

    step = staticmethod(step)

    def __init__(self, lengths: sparse.csr_array, settings: Settings) -> None:
        nodes, longest = lengths.shape[0], lengths.data.max()
        if longest > _WIDEST_RANGE * lengths.data.min():
            raise ValueError(
                f"lengths from {lengths.data.min():g} to {longest:g} differ too much to be fitted "
                "together: merge the nodes that nearly coincide"
            )
        self._order = np.random.default_rng(settings.seed).permutation(nodes)
        self._lengths, self._seed = lengths / longest, settings.seed
        sources = self._order[: max(_TABLE // nodes, 16)]
        _log.info("Finding the shortest paths from %d nodes.", len(sources))
        distances = graphs.distances(self._lengths, sources)
        self._mean = float(distances.mean(dtype=float))
        distances /= self._mean
        self._unit = self._mean * longest
        key = jax.random.key(settings.seed)
        self.data = Table(jnp.asarray(sources), jnp.asarray(distances), key, settings.rate)
        self.nodes = nodes
        self.default_steps = int(np.clip(10**8 // nodes, 400, 8000))

    def begin(self, params: Polar, signs: Sequence[float] | None) -> Descent:
        return polar.begin(params, signs)

    def params(self, state: Descent) -> Polar:
        return state.params

    def unit(self, k: np.ndarray) -> float:
        """Returns the length, in the result, of one unit of training."""
        return self._unit

    def start(
        self, dims: Sequence[int], signs: Sequence[float] | None, steps: int
    ) -> tuple[tuple[int, ...], Polar]:
        """Tries factors on a sample of the nodes, and starts each node beside the nearest one."""
        trials = self._trials(dims, signs, min(steps, _TRIAL_STEPS))
        dims, params, _ = search.best(trials, "distortion")
        direction, radius, bend = jax.device_get(params)
        nearest = np.asarray(jnp.argmin(self.data.distances[: radius.shape[1]], axis=0))
        rng = np.random.default_rng(self._seed)
        noise = polar.padded(rng.standard_normal((len(nearest), sum(dims)), np.float32), dims)
        is_placed = np.asarray(self.data.sources)[nearest] == np.arange(len(nearest))
        direction = direction[:, :, nearest] + np.where(is_placed, 0, 0.01 * noise)
        direction /= np.linalg.norm(direction, axis=1, keepdims=True)
        return dims, jax.device_put(Polar(direction, radius[:, nearest], bend))

    def _trials(
        self, given: Sequence[int], signs: Sequence[float] | None, steps: int
    ) -> Iterator[search.Trial]:
        kept = np.asarray(self.data.sources)[:_TRIAL_NODES]
        square, nodes = np.asarray(self.data.distances)[: len(kept), kept], np.arange(len(kept))
        rate = _TRIAL_RATE * self.data.rate
        table = Table(jnp.asarray(nodes), jnp.asarray(square), self.data.key, rate)
        flat, rng = _scaling(square, sum(given)), np.random.default_rng(self._seed)
        for dims in search.splits(sum(given), most=8) if signs is None else [tuple(given)]:
            # The flat solution suits maps and meshes. Trees do better growing out of a point.
            hyperbolic = -np.ones(len(dims))
            starts = (flat, 0 * hyperbolic), (0, hyperbolic), (0, np.r_[3, hyperbolic[1:]])
            for vectors, k in starts:
                vectors = vectors + 0.02 * rng.standard_normal(flat.shape)
                params = polar.from_tangent(vectors, dims, k if signs is None else signs)
                params = search.advance(
                    step, polar.begin(params, signs), table, 0, steps, steps
                ).params
                points = polar.rounded(params, dims)
                yield search.Trial(dims, params, metrics.distortion(points, nodes, square).mean)

    def score(self, points: Points) -> metrics.Score:
        """Scores all pairs or, in a large graph, the distances from nodes that were no sources."""
        trained = len(self.data.sources)
        if trained == len(self._order):
            return metrics.distortion(points, self._order, np.asarray(self.data.distances))
        sources = self._order[trained:][: max(trained // 4, _TEST_SOURCES)]
        distances = graphs.distances(self._lengths, sources) / self._mean
        return metrics.distortion(points, sources, distances)
