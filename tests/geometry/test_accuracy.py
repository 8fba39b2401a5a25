"""Every operation against 60-digit arithmetic, within the errors that docs/geometry.md states."""

import functools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

from camml_jax import geometry as g
from tests.geometry import catalogue
from tests.geometry.catalogue import CASES, NEEDS_CURVATURE, draw, function, is_hyperboloid, precise
from tests.geometry.regimes import FAR, draw_hard, regimes

# conftest.py turns optimisation off. It changes rounding, so here it is back at XLA's default.
AS_FOR_USERS = {"xla_backend_optimization_level": 3}
CURVATURES = [-2.0, -0.3, -1e-6, 0.0, 1e-9, 0.5, 2.0]
EPS = 2.0**-23


def size(array):
    return np.linalg.norm(np.array(array, float))


def evaluate(f, rows, dtype):
    """Returns the rows as they were rounded, and `f` of each."""
    columns = [np.stack(column).astype(dtype) for column in zip(*rows, strict=True)]
    results = jax.device_get(jax.jit(jax.vmap(f), compiler_options=AS_FOR_USERS)(*columns))
    return list(zip(*columns, strict=True)), list(zip(*results, strict=True))


def with_slopes(f):
    """The value and two derivatives in k."""

    def derivative(f):
        return lambda *a: jax.jvp(lambda k: f(*a[:-1], k), (a[-1],), (jnp.ones_like(a[-1]),))[1]

    return lambda *a: (f(*a), derivative(f)(*a), derivative(derivative(f))(*a))


def ordinary_rows(name):
    rng = np.random.default_rng(0)
    curvatures = [k for k in CURVATURES if abs(k) > 0.1 or name not in NEEDS_CURVATURE]
    return [(*draw(rng, name), k) for k in ([-2, -1, -0.3] if is_hyperboloid(name) else curvatures)]


def check_ordinary(name, row, results, tolerances):
    (*args, k), step = map(precise, row), mp.mpf(10) ** -14
    below, at, above = (CASES[name].exact(*args, k + n * step) for n in (-1, 0, 1))
    truths = at, (above - below) / (2 * step), (above - 2 * at + below) / step**2
    for result, truth, tolerance in zip(results, truths, tolerances, strict=False):
        # Derivatives that vanish by cancellation are held to the size of the value.
        assert size(result - truth) <= tolerance * max(size(truth), size(at) / 10), row


def documented_excess(name, regime, row, truth):
    """The error that the manual allows beyond what rounding the arguments causes."""
    (scene, angle), k = regime, float(row[-1])
    if name == "rebase":
        x, y, v = map(precise, row[:-1])
        if k < 0:
            return EPS * mp.exp(2 * (-k) ** 0.5 * catalogue.dist(x, y, k)) * size(truth)
        short = mp.pi - k**0.5 * catalogue.dist(catalogue.exp(x, v, k), y, k)
        return 4 * EPS * (k * (y @ y) + short**-2) * size(truth)
    if k < 0 or scene == "pole":
        return 0
    slip = min(8 * EPS / angle, 2e-3) / k**0.5  # a distance on the sphere
    if name in ("dist", "pairwise_dist"):
        return slip
    if name in ("dist2", "pairwise_dist2"):
        return slip * 2 * np.pi / k**0.5
    return 0


def check_hard(name, regime, row, result, rng):
    exact = CASES[name].exact
    if name == "frechet_mean":  # test_properties checks that this minimum is the global one
        exact = functools.partial(exact, start=precise(result))
    truth = exact(*map(precise, row))
    if name in ("mobius_add", "mobius_sub") and regime[0] == "antipodes":
        slip = catalogue.dist(precise(result), truth, row[-1].item()) * row[-1] ** 0.5
        assert slip <= min(8 * EPS / regime[1], 2e-3), regime
        return
    rounded = (
        [precise(np.float64(a) * (1 + EPS / 2 * rng.choice([-1, 1], a.shape))) for a in row]
        for _ in range(4)
    )
    unavoidable = max(size(exact(*args) - truth) for args in rounded) + EPS / 2 * size(truth)
    allowed = (256 if name == "frechet_mean" else 32) * unavoidable
    assert size(result - truth) <= allowed + documented_excess(name, regime, row, truth), regime


@pytest.mark.parametrize("name", CASES)
def test_float32_near_the_origin_far_out_and_at_antipodes(name):
    rng, ordinary = np.random.default_rng(1), ordinary_rows(name)
    hard = [draw_hard(rng, name, regime) for regime in regimes(name)]
    rows, results = evaluate(with_slopes(function(name)), hard + ordinary, "float32")
    for i, (row, result) in enumerate(zip(rows, results, strict=True)):
        assert result[0].dtype == "float32"
        if i < len(hard):
            check_hard(name, regimes(name)[i], row, result[0], rng)
        else:
            check_ordinary(name, row, result, (3e-6, 2e-5, 1e-4))


@pytest.mark.parametrize("name", CASES)
def test_float64(name, float64):
    f = function(name)
    # The hyperboloid's derivatives come from series that the other operations cover.
    f = (lambda *a: (function(name)(*a),)) if is_hyperboloid(name) else with_slopes(f)
    for row, result in zip(*evaluate(f, ordinary_rows(name), "float64"), strict=True):
        assert result[0].dtype == "float64"
        check_ordinary(name, row, result, (1e-13, 1e-13, 1e-12))


@pytest.mark.parametrize("model", [g, g.hyperboloid], ids=["ball", "hyperboloid"])
def test_the_gradient_of_distance_far_out(model):
    name, rng = "logmap" if model is g else "hyperboloid.logmap", np.random.default_rng(2)

    def descent(x, y, k):
        return (model.egrad2rgrad(x, jax.grad(model.dist2)(x, y, k), k) / -2,)

    scenes = [regime for regime in FAR if regime[0] != "neighbours"]
    rows, results = evaluate(descent, [draw_hard(rng, name, r) for r in scenes], "float32")
    for (_, distance), row, (result,) in zip(scenes, rows, results, strict=True):
        truth = CASES[name].exact(*map(precise, row))
        assert size(result - truth) <= 4 * EPS * np.exp(distance) * size(truth)
