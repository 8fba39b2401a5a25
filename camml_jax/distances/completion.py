"""Completes a user's own distance matrix with a trained run."""

import numbers
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse
from scipy.sparse import csgraph

from camml_jax import geometry, meta
from camml_jax.distances import support

if TYPE_CHECKING:
    from camml_jax.runs.trained import Trained

MOST_OBJECTS = 10_000
"""The most rows that a matrix may have."""

_ROUNDING = 1e-5  # relative to the mean distance
_MOST_DISAGREEMENT = 0.1  # likewise, between two objects at distance zero


class Completion(NamedTuple):
    """A completed matrix, and the space that explains it. All are float64, in the matrix's unit.

    Attributes:
        distances: `[n, n]`: the known distances as given, and the space's for the rest.
        points: `[n, factors, dim]`, in the model of `camml_jax.geometry`. The squared distance of
            two objects is `geometry.dist2(x, y, curvatures).sum()`.
        curvatures: `[factors]`. Times the squared mean distance, they do not depend on the unit.
        tangents: The points' `logmap0`, which keep their digits where points near the ball's edge.
        misfit: The space's summed absolute error on the known pairs, over their summed distance.
    """

    distances: np.ndarray
    points: np.ndarray
    curvatures: np.ndarray
    tangents: np.ndarray
    misfit: float


class Completer:
    """`Trained.complete_distances`, which keeps its compiled programs between calls."""

    def __init__(self, run: "Trained") -> None:
        model, learner = run.recipe.model, run.recipe.learner
        assert isinstance(learner, meta.Learner)

        def fit(params: meta.MetaParams, known: support.Support, steps: int) -> tuple:
            adapted, objects = learner.adapt(params, known, steps), jnp.arange(len(known.radii))

            def row(first: Array) -> Array:
                return model.distances(adapted, jnp.stack([jnp.full_like(objects, first), objects]))

            return lax.map(row, objects), adapted["points"], model.curvatures(adapted)

        self._run, self._fit = run, jax.jit(fit, static_argnums=2)

    def __call__(self, matrix: Any, steps: int | None) -> Completion:
        run = self._run
        steps = run.plan.method.eval_steps if steps is None else steps
        if not isinstance(steps, numbers.Integral) or steps < 0:
            raise ValueError(f"`steps` must be a whole number, 0 or more, not {steps!r}")
        given = _checked(matrix)
        distinct, places = _merged(given)
        known, _, unit = support.prepare(distinct, run.plan.problem.dim)
        fitted, normal, k = (np.asarray(x, float) for x in self._fit(run.params, known, steps))
        if not np.isfinite(fitted).all():
            raise FloatingPointError("adaptation diverged on this matrix: pass fewer `steps`")

        fitted = np.triu(fitted, 1) * unit
        fitted = (fitted + fitted.T)[np.ix_(places, places)]
        tangents = normal[places] / 2  # the model's metric at the origin is 2
        with jax.enable_x64(), jax.default_device(jax.local_devices(backend="cpu")[0]):
            points = np.asarray(geometry.expmap0(tangents, k))
        misfit = float(np.nansum(abs(fitted - given)) / np.nansum(given))
        completed = np.where(np.isnan(given), fitted, given)
        return Completion(completed, points * unit, k / unit**2, tangents * unit, misfit)


def _first(mask: np.ndarray) -> tuple[int, int]:
    return divmod(int(mask.argmax()), len(mask))


def _checked(matrix: Any) -> np.ndarray:
    """Returns the matrix with each known distance on both sides, and NaN on its diagonal."""
    try:
        if np.iscomplexobj(matrix):
            raise TypeError
        given: np.ndarray = np.ma.filled(np.ma.asarray(matrix, float), np.nan)
    except (TypeError, ValueError):
        raise ValueError(
            "the distances must be a dense array of real numbers, with NaN for each unknown one"
        ) from None
    if given.ndim != 2 or len(given) != given.shape[1] or not 2 <= len(given) <= MOST_OBJECTS:
        raise ValueError(
            f"the distances must be [n, n], for 2 to {MOST_OBJECTS:,} objects, not {given.shape}"
        )
    if (bad := (given < 0) | np.isinf(given)).any():
        i, j = _first(bad)
        raise ValueError(
            f"the distance [{i}, {j}] is {given[i, j]:g}: none can be negative or infinite, so "
            "mark an unknown one by NaN"
        )
    if not (given > 0).any():
        raise ValueError("no distance is known and above zero, so there is nothing to go by")
    rounding = _ROUNDING * given[given > 0].mean()
    if (own := given.diagonal() > 100 * rounding).any():  # a root of rounding errors is larger
        i = int(own.argmax())
        raise ValueError(
            f"the distance [{i}, {i}] of an object from itself is {given[i, i]:g}: make it 0, and "
            "turn any similarities into distances"
        )
    if (bad := abs(given - given.T) > rounding).any():
        i, j = _first(bad)
        raise ValueError(
            f"the distance [{i}, {j}] is {given[i, j]:g} but [{j}, {i}] is {given[j, i]:g}: pass "
            "their mean, or NaN for one of them"
        )
    given = np.fmax(given, given.T)
    np.fill_diagonal(given, np.nan)
    count, parts = csgraph.connected_components(sparse.csr_array(~np.isnan(given)), directed=False)
    if count > 1:
        raise ValueError(
            f"no chain of known distances joins the objects 0 and {(parts != parts[0]).argmax()}, "
            f"so theirs could be anything: measure across the {count} groups, or pass each alone"
        )
    return given


def _merged(given: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Makes one object of those at distance zero. Returns their matrix, and each object's row."""
    count, places = csgraph.connected_components(sparse.csr_array(given == 0), directed=False)
    if count == len(given):
        return given, np.arange(count)
    known, members = ~np.isnan(given), sparse.csr_array(np.eye(count)[places])
    with np.errstate(invalid="ignore"):
        merged = (members.T @ np.nan_to_num(given) @ members) / (members.T @ known @ members)
    np.fill_diagonal(merged, 0)
    spread = abs(merged[np.ix_(places, places)] - given)
    if count == 1 or (spread > _MOST_DISAGREEMENT * given[given > 0].mean()).any():
        i, j = _first(given == 0)
        raise ValueError(
            f"zeros, as at [{i}, {j}], say that objects are in one place, but their other "
            "distances disagree: mark an unknown distance by NaN, not by 0"
        )
    np.fill_diagonal(merged, np.nan)
    return merged, places
