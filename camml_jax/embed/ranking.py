"""Places each node nearer to its ancestors than to any other node.

The loss of a pair is `-log softmax` of the ancestor among the child's negatives. In a large
hierarchy a random negative is almost always far away already, and teaches nothing. So each node
keeps the nearest negatives that it has met. Nodes fall into classes by their number, and a node
keeps one from each class, which needs no sorting and cannot hold a node twice.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from camml_jax.embed import cones, graphs, metrics, polar, search
from camml_jax.embed.polar import Descent, Points, Polar
from camml_jax.embed.settings import Settings

_BATCHES = 16  # in an epoch
_DRAWS = 32  # at most, from each class in a step; their numbers fit in a float's last five bits
_RATES = polar.Rates(radius=0.012, turn=0.5, bend=0.003, b2=0.95)
_SHARPNESS = 2.0, 10.0  # of the softmax, at the first and the last step
_WEIGHTING = 0.25  # a node is drawn as often as this power of its descendants


class Pairs(NamedTuple):
    """The hierarchy, cut into batches that each hold all the pairs of some children."""

    children: Array  # [batches, children]
    slots: Array  # [batches, pairs]: each pair's child, by its place in the batch
    ancestors: Array  # [batches, pairs], padded with -1
    weights: Array  # [batches, pairs]: 0 for padding, and for pairs that are only not negatives
    pool: Array  # [negatives, size]: the nodes of each class, the higher ones repeated
    key: Array
    rate: float


class Negatives(NamedTuple):
    """Each child's nearest negatives so far, as `[batches, negatives, children]`."""

    nodes: Array  # -1 until one is met
    remoteness: Array  # at the last visit


def _batched(links: sparse.csr_array, known: sparse.csr_array, settings: Settings) -> Pairs:
    """Lays out the `links` to train on. No pair in `known`, which includes them, is a negative."""
    rng, nodes = np.random.default_rng(settings.seed), links.shape[0]
    children = rng.permutation(np.flatnonzero(np.diff(links.indptr)))
    children = np.resize(children, (_BATCHES, -(-len(children) // _BATCHES)))
    marked = known.astype(np.int8) + links.astype(np.int8)
    parts = [marked[batch].tocoo() for batch in children]
    size = max(part.nnz for part in parts)

    def stacked(rows: list[np.ndarray], fill: int, dtype: type) -> Array:
        rows = [np.pad(row, (0, size - len(row)), constant_values=fill) for row in rows]
        return jnp.asarray(np.stack(rows).astype(dtype))

    classes = min(settings.negatives, nodes)
    chances = (np.bincount(links.indices, minlength=nodes) + 1.0) ** _WEIGHTING
    pool = np.empty((classes, 8 * -(-nodes // classes)), np.int32)
    for first in range(classes):
        # Evenly spaced draws, so that no node is missed.
        bounds = np.cumsum(chances[first::classes])
        draws = (np.arange(pool.shape[1]) + 0.5) * (bounds[-1] / pool.shape[1])
        pool[first] = first + classes * np.searchsorted(bounds, draws)
    return Pairs(
        jnp.asarray(children, jnp.int32),
        stacked([part.row for part in parts], 0, np.int32),
        stacked([part.col for part in parts], -1, np.int32),
        stacked([part.data - 1 for part in parts], 0, np.float32),
        jnp.asarray(pool),
        jax.random.key(settings.seed),
        settings.rate,
    )


def _nearest_drawn(points: Points, children: Array, pairs: Pairs, now: Array) -> Negatives:
    """Draws nodes from each class, and returns the nearest to each child."""
    classes, size = pairs.pool.shape
    # An ancestor hides any negative that is drawn with it, so most of a class must be left out.
    count = int(np.clip(points.x.shape[-1] // classes // 8, 1, _DRAWS))
    key = jax.random.fold_in(pairs.key, now)
    drawn = jnp.take_along_axis(
        pairs.pool, jax.random.randint(key, (classes, count), 0, size, jnp.int32), axis=1
    )
    own = points.take(children)

    def nearest(nodes: Array) -> Array:
        # Positive floats sort as their bits do, and one minimum is much faster than an argmin.
        bits = lax.bitcast_convert_type(polar.remoteness(points.take(nodes), own), jnp.int32)
        return (bits & -_DRAWS | jnp.arange(count, dtype=jnp.int32)[:, None]).min(0)

    best = lax.map(nearest, drawn)
    nodes = jnp.take_along_axis(drawn, best % _DRAWS, axis=1)
    return Negatives(nodes, lax.bitcast_convert_type(best, jnp.float32))


def step(
    state: tuple[Descent, Negatives], pairs: Pairs, now: Array, steps: Array
) -> tuple[Descent, Negatives]:
    """Looks for nearer negatives for a batch of children, and descends on all of their pairs."""
    (descent, negatives), batch = state, now % _BATCHES
    children, slots, ancestors, weights = (array[batch] for array in pairs[:4])
    points = polar.place(descent.params)

    drawn = _nearest_drawn(points, children, pairs, now)
    place = ancestors % len(drawn.nodes), slots
    related = (drawn.nodes == children).at[place].max(drawn.nodes[place] == ancestors)
    nearer = ~related & (drawn.remoteness < negatives.remoteness[batch])
    nodes = jnp.where(nearer, drawn.nodes, negatives.nodes[batch])
    sharpness = _SHARPNESS[0] * (_SHARPNESS[1] / _SHARPNESS[0]) ** polar.progress(now, steps)

    def loss(points: Points) -> tuple[Array, Array]:
        # A node's numbers lie side by side here, to be gathered at once.
        rows = jnp.concatenate([points.x, points.stretch[:, None]], axis=1).transpose(2, 0, 1)
        own = rows[children]
        chords = _half_chords(own, rows[nodes])
        apart = jnp.where(nodes < 0, 1e6, polar.distance(chords, points.k))
        together = polar.distance(_half_chords(own[slots], rows[ancestors]), points.k)
        rivals = jax.nn.logsumexp(-sharpness * apart, axis=0)
        total = jnp.sum(weights * jax.nn.softplus(sharpness * together + rivals[slots]))
        return total / sharpness, jnp.where(nodes < 0, jnp.inf, polar.order(chords, points.k))

    grads, remoteness = jax.grad(loss, has_aux=True)(points)
    negatives = Negatives(
        negatives.nodes.at[batch].set(nodes), negatives.remoteness.at[batch].set(remoteness)
    )
    return polar.descend(descent, grads, now, steps, _RATES.times(pairs.rate)), negatives


def _half_chords(a: Array, b: Array) -> Array:
    """Returns `[factors, ...]` for rows `[..., factors, width + 1]` that end in their stretch."""
    chords = jnp.square(a[..., :-1] - b[..., :-1]).sum(-1) * a[..., -1] * b[..., -1]
    return jnp.moveaxis(chords, -1, 0)


class Ranking:
    """The task of ranking each node's ancestors first, in a hierarchy without cycles."""

    step = staticmethod(step)

    def __init__(self, links: sparse.csr_array, settings: Settings) -> None:
        self._links, self._seed = links.astype(bool), settings.seed
        # A held-out link that the others imply would be the nearest negative of all.
        known = graphs.require_closure(self._links) if settings.hold_out else self._links
        self.data = _batched(self._links, known, settings)
        self.nodes = links.shape[0]
        self.default_steps = _BATCHES * int(np.clip(3 * 10**7 // self.nodes, 40, 300))

    def begin(self, params: Polar, signs: Sequence[float] | None) -> tuple[Descent, Negatives]:
        shape = _BATCHES, len(self.data.pool), self.data.children.shape[1]
        none = Negatives(jnp.full(shape, -1, jnp.int32), jnp.full(shape, jnp.inf, jnp.float32))
        return polar.begin(params, signs), none

    def params(self, state: tuple[Descent, Negatives]) -> Polar:
        return state[0].params

    def unit(self, k: np.ndarray) -> float:
        """Returns the scale that makes the strongest curvature ±1. Ranks do not depend on it."""
        return float(np.sqrt(np.abs(k).max())) or 1.0

    def start(
        self, dims: Sequence[int], signs: Sequence[float] | None, steps: int
    ) -> tuple[tuple[int, ...], Polar]:
        """Chooses between one factor and two by short runs, and starts from nested cones."""
        closed = graphs.closure(self._links)
        above = self._links if closed is None else closed

        def nested(dims: Sequence[int]) -> Polar:
            k = -np.ones(len(dims)) if signs is None else signs
            return polar.from_tangent(cones.nested(above, dims, self._seed), dims, k)

        def trials(steps: int) -> Iterator[search.Trial]:
            for dims in splits:
                state = search.advance(
                    step, self.begin(nested(dims), None), self.data, 0, steps, steps
                )
                points = polar.rounded(self.params(state), dims)
                score, _ = metrics.ranks(points, self._links, self._links, most=500)
                yield search.Trial(dims, self.params(state), 1 - score.mean)

        splits = search.splits(sum(dims), most=2) if signs is None else [tuple(dims)]
        chosen = search.best(trials(steps // 16), "1 - MAP").dims if splits[1:] else splits[0]
        return chosen, nested(chosen)
