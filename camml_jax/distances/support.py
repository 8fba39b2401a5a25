"""Turns a partly known distance matrix into a support set, with a rough layout to start from."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

_NEIGHBOURS = 32  # of each object, whose distances bound its others
_LEAST_TRIANGLES = 20  # known pairs with a common neighbour, to fit four weights to
_MOST_FEATURE_ROWS = 4096
_MOST_DENSE = 200  # objects; past this, iteration finds a few eigenvectors faster
_ROUNDNESS = 0.25  # a globe's third principal axis has at least this share of the first's variance
_GLOBE_MISFIT = 0.65  # and it fits with at most this share of the error of a flat map or a star


class Support(NamedTuple):
    """The known distances among `n` objects, in a unit that makes the mean of all about 1.

    Attributes:
        pairs: `[2, m]` indices of objects.
        distances: `[m]`.
        directions: `[n, dim]` unit vectors, along which the objects start.
        radii: `[n, 2]` guesses at how far out: one as on a flat map, and one as in a star.
        features: `[rows, width]`, which describe known pairs to the generator.
    """

    pairs: Any
    distances: Any
    directions: Any
    radii: Any
    features: Any


def prepare(matrix: np.ndarray, dim: int) -> tuple[Support, np.ndarray, float]:
    """Reads a symmetric matrix whose known pairs connect all objects, and are positive.

    Args:
        matrix: `[n, n]`, with NaN on the diagonal and for each unknown distance.
        dim: The dimension of the layout.

    Returns:
        The support set, a first estimate `[n, n]` of all distances, and the unit of both.
    """
    first, second = np.nonzero(np.triu(~np.isnan(matrix)))
    unit = matrix[first, second].mean()
    filled, star = _filled(matrix / unit)
    mean = filled.sum() / (filled.size - len(filled))
    filled, star, unit = filled / mean, star / mean, unit * mean
    distances = filled[first, second]

    variances, flat = _principal(-0.5 * _centred(filled**2), dim + 1)
    flat, shares = flat[:, :dim], variances / variances[0]
    remoteness = filled.mean(1) - filled.mean() / 2
    # Centring takes the objects' remoteness out of unsquared distances, and leaves their bearings.
    directions = _principal(-0.5 * _centred(filled), dim)[1]
    directions[:, 2:] *= np.sqrt(shares[2:dim] / (shares[1] + 1e-6))  # a flat map needs no more
    radii = np.c_[np.linalg.norm(flat, axis=1), remoteness]

    # A flat layout folds a globe's two halves onto each other, which no small step undoes.
    globe = _unit(_principal(np.cos(np.minimum(filled * np.pi / 2, np.pi)), 3)[1])
    some = slice(None, None, -(-len(first) // _MOST_FEATURE_ROWS))
    i, j = first[some], second[some]
    misfits = distances[some] - [
        np.linalg.norm(flat[i] - flat[j], axis=1),
        star[i] + star[j],
        _arc((globe[i] * globe[j]).sum(1)),
    ]
    *others, as_globe = np.abs(misfits).mean(1)
    is_globe = shares[2] > _ROUNDNESS and as_globe < _GLOBE_MISFIT * min(others)
    if is_globe:
        directions = np.pad(globe[:, 1:], ((0, 0), (0, dim - 2)))
        radii = 0.7 * _arc(globe[:, [0, 0]])  # the learner stretches them

    of_pairs = [distances[some] - 1, abs(remoteness[i] - remoteness[j]), *misfits, *abs(misfits)]
    of_task = np.tile([*shares[[1, -1]] - 0.5, is_globe], (len(i), 1))
    features = np.c_[3 * np.transpose(of_pairs), of_task]
    arrays = (np.float32(x) for x in (distances, _unit(directions), radii, features))
    return Support(np.array([first, second], np.int32), *arrays), filled, unit


def _filled(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Estimates the unknown distances from their bounds, by a linear fit to the known ones.

    Also returns the radii of the star, `d = r + r'`, that fits the known ones best.
    """
    known = ~np.isnan(matrix)
    prior = 0.01  # settles the radii where the known pairs leave them free
    star = np.linalg.solve(np.diag(known.sum(1) + prior) + known, np.nansum(matrix, 1) + prior / 2)

    nearest = np.argsort(matrix, axis=1)[:, : min(known.sum(1).max(), _NEIGHBOURS)]
    legs = np.take_along_axis(matrix, nearest, 1)
    upper, lower = np.full((2, *matrix.shape), np.nan)
    for through, leg in zip(nearest.T, legs.T, strict=True):
        upper = np.fmin(upper, matrix[through] + leg[:, None])
        lower = np.fmax(lower, abs(matrix[through] - leg[:, None]))
    upper, lower = np.fmin(upper, upper.T), np.fmax(lower, lower.T)

    filled, closed = np.full_like(matrix, np.nan), known & ~np.isnan(upper)
    if closed.sum() >= 2 * _LEAST_TRIANGLES:
        terms = upper, lower, star[:, None] + star, np.ones_like(matrix)
        weights = np.linalg.lstsq(np.stack([x[closed] for x in terms], 1), matrix[closed])[0]
        filled = np.clip(sum(w * x for w, x in zip(weights, terms, strict=True)), lower, upper)
    filled[known] = matrix[known]
    np.fill_diagonal(filled, 0)

    # Pairs with no common neighbour take a path, less what detours add to the known pairs.
    if (far := np.isnan(filled)).any():
        links = np.zeros_like(matrix)
        np.put_along_axis(links, nearest, np.nan_to_num(legs), 1)
        spanning = csgraph.minimum_spanning_tree(sparse.csr_array(np.nan_to_num(matrix)))
        paths = csgraph.dijkstra(spanning.maximum(sparse.csr_array(links)), directed=False)
        tightness = np.median(matrix[closed] / upper[closed]) if closed.any() else 1
        filled[far] = min(tightness, 1) * paths[far]
    return filled, star


def _centred(matrix: np.ndarray) -> np.ndarray:
    means = matrix.mean(0)
    return matrix - means - means[:, None] + means.mean()


def _principal(gram: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the largest eigenvalues `[count]`, and points `[n, count]` with those variances."""
    if len(gram) > max(_MOST_DENSE, 2 * count):
        start = np.random.default_rng(0).normal(size=len(gram))
        values, vectors = linalg.eigsh(gram, count, which="LA", v0=start)
    else:
        values, vectors = np.linalg.eigh(gram)
    values, vectors = np.maximum(values[::-1][:count], 0), vectors[:, ::-1][:, :count]
    # An eigenvector's sign is arbitrary, and should not depend on the order of the objects.
    points = vectors * np.copysign(np.sqrt(values), (vectors**3).sum(0))
    lacking = 0, count - len(values)
    return np.pad(values, lacking), np.pad(points, ((0, 0), lacking))


def _unit(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors + 1e-6  # an object at the very centre needs a direction too
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _arc(cosines: np.ndarray) -> np.ndarray:
    """Distances on the sphere where their mean is 1."""
    return np.arccos(np.clip(cosines, -1, 1)) * 2 / np.pi
