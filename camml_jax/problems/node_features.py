"""Embeds every node of a graph without labels, from its features and from the whole graph.

The steps are TF-IDF, a truncated SVD, an optional linear map that is trained to make nearby nodes
alike, and diffusion by personalised PageRank. The constants did best on the validation classes of a
citation graph and of a co-purchase graph.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from scipy import sparse
from scipy.sparse import linalg

from camml_jax.data import vectors
from camml_jax.data.graphs import Graph
from camml_jax.problems.baselines import unit
from camml_jax.tasks.graphs import unit_scaled

_COMPONENTS = 32
WIDTH = 2 * _COMPONENTS
_SINGULAR_VECTORS = 256
_DENSEST_COUNTS = 0.25
_DENSE_COLUMNS = 2048  # up to here, the Gram matrix is quicker than an iterative SVD
_ROUNDS, _RESTART = 30, 0.1
_CONTRASTED, _WALK, _UPDATES, _PAIRS = 64, 6, 200, 512
_TEMPERATURE, _KEPT, _RATE = 0.7, 0.8, 0.01


def _components(x: np.ndarray | sparse.csr_array, count: int) -> np.ndarray:
    """Projects rows on their leading singular vectors, with signs that any machine agrees on."""
    if x.shape[1] <= _DENSE_COLUMNS or min(x.shape) <= count + 1:
        gram = x.T @ x
        basis = np.linalg.eigh(gram.toarray() if sparse.issparse(gram) else gram)[1]
    else:
        basis = linalg.svds(x, count, random_state=0)[2].T
    leading = basis[:, ::-1][:, :count]
    return x @ (leading * np.sign((leading**3).sum(0) + 1e-12)).astype(np.float32)


def spectral(graph: Graph) -> np.ndarray:
    """Returns each node's own features as unit vectors `[nodes, at most 256]`."""
    features = graph.features
    # Counts of words share a unit. Other columns may each have their own.
    if features.min() < 0 or features.nnz > _DENSEST_COUNTS * math.prod(features.shape):
        features = unit_scaled(features)
    rarity = 1 + np.log((1 + features.shape[0]) / (1 + (features != 0).sum(0)))
    weighted = sparse.csr_array(features.multiply(rarity))
    lengths = np.maximum(linalg.norm(weighted, axis=1), 1e-12)
    rows = sparse.csr_array(weighted.multiply(1 / lengths[:, None]), dtype=np.float32)
    projected = _components(rows, _SINGULAR_VECTORS)
    return vectors.unit(projected - projected.mean(0))


def _with_loops(graph: Graph) -> sparse.csr_array:
    loops = sparse.eye_array(graph.adjacency.shape[0], dtype=np.float32)
    return sparse.csr_array(graph.adjacency.astype(np.float32) + loops)


def diffused(graph: Graph, features: np.ndarray) -> np.ndarray:
    """Spreads features `[nodes, any]` over the graph, and returns `[nodes, 32]`, centred."""
    links = _with_loops(graph)
    scale = sparse.diags_array(links.sum(1) ** -0.5)
    step, spread = scale @ links @ scale, features
    for _ in range(_ROUNDS):
        spread = (1 - _RESTART) * (step @ spread) + _RESTART * features
    spread = vectors.unit(spread)
    leading = _components(spread - spread.mean(0), _COMPONENTS)
    return np.pad(leading, [(0, 0), (0, _COMPONENTS - leading.shape[1])])


def learned(graph: Graph, features: np.ndarray) -> np.ndarray:
    """Returns `[nodes, WIDTH]`: the features diffused as they are, and after `contrasted`.

    Each half alone does worse on some classes than both together.
    """
    halves = features, contrasted(graph, features)
    return np.hstack([vectors.unit(diffused(graph, half)) for half in halves])


def contrasted(graph: Graph, features: np.ndarray) -> np.ndarray:
    """Maps unit features so that the two ends of a short random walk are alike, by InfoNCE."""
    links, rng = _with_loops(graph), np.random.default_rng(0)
    degrees = np.diff(links.indptr)
    starts = ends = rng.integers(len(features), size=(_UPDATES, _PAIRS))
    for _ in range(_WALK):
        ends = links.indices[links.indptr[ends] + rng.integers(degrees[ends])]
    return vectors.unit(features @ np.asarray(_train(features, np.stack([starts, ends], 1))))


@jax.jit
def _train(features: Array, pairs: Array) -> Array:
    optimizer = optax.adam(_RATE)

    def loss(kernel: Array, nodes: Array, key: Array) -> Array:
        kept = jax.random.bernoulli(key, _KEPT, (*nodes.shape, features.shape[1]))
        first, second = unit((features[nodes] * kept) @ kernel)
        logits = first @ second.T / _TEMPERATURE
        return (jax.nn.logsumexp(logits, 1) - jnp.diag(logits)).mean()

    def update(carry: tuple, batch: tuple) -> tuple[tuple, None]:
        step, state = optimizer.update(jax.grad(loss)(carry[0], *batch), carry[1])
        return (carry[0] + step, state), None

    start = jnp.eye(features.shape[1], min(features.shape[1], _CONTRASTED))
    keys = jax.random.split(jax.random.key(0), len(pairs))
    return lax.scan(update, (start, optimizer.init(start)), (pairs, keys))[0][0]
