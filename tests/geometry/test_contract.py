"""What holds for every operation."""

import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from camml_jax import geometry as g
from tests.geometry.catalogue import CASES, DIM, NEEDS_CURVATURE, draw, function, precise

every_operation = pytest.mark.parametrize("name", CASES)
CURVATURES = [-2.0, -0.3, -1e-6, 0.0, 1e-9, 0.5, 2.0]


def stack(rows, dtype):
    return [jnp.asarray(np.stack(column), dtype) for column in zip(*rows, strict=True)]


def test_the_catalogue_is_complete():
    assert {*g.__all__} - {*CASES} == {"Product", "hyperboloid", "is_on_manifold"}


def value_and_slopes(name):
    """The value and two derivatives in k."""

    def derivative(f):
        return lambda *a: jax.jvp(lambda k: f(*a[:-1], k), (a[-1],), (jnp.ones_like(a[-1]),))[1]

    f = function(name)
    return jax.jit(jax.vmap(lambda *a: (f(*a), derivative(f)(*a), derivative(derivative(f))(*a))))


@every_operation
@pytest.mark.parametrize(
    ("dtype", "tolerances"), [("float32", (3e-6, 2e-5, 1e-4)), ("float64", (1e-13, 1e-13, 1e-12))]
)
def test_matches_high_precision(name, dtype, tolerances):
    rng = np.random.default_rng(0)
    rows = [
        (*draw(rng, name), k) for k in CURVATURES if abs(k) > 0.1 or name not in NEEDS_CURVATURE
    ]
    with jax.enable_x64(dtype == "float64"):
        columns = stack(rows, dtype)
        results = value_and_slopes(name)(*columns)
        assert results[0].dtype == dtype
        for i in range(len(rows)):
            *args, k = (precise(np.asarray(column)[i]) for column in columns)
            step = mp.mpf(10) ** -14
            below, at, above = (CASES[name].exact(*args, k + n * step) for n in (-1, 0, 1))
            truths = at, (above - below) / (2 * step), (above - 2 * at + below) / step**2
            # Derivatives that vanish by cancellation are held to the size of the value.
            size = np.linalg.norm(np.array(at, float))
            for result, truth, tolerance in zip(results, truths, tolerances, strict=True):
                truth = np.array(truth, float)
                error = np.linalg.norm(np.asarray(result)[i] - truth)
                assert error <= tolerance * max(np.linalg.norm(truth), size / 10), (
                    float(k),
                    tolerance,
                )


def awkward_rows(name):
    """Zero vectors, coincident points, antipodes, the ball's edge and beyond, and long vectors."""
    rng, e = np.random.default_rng(1), np.eye(DIM)[0]
    letters = CASES[name].arguments
    for k, x, y, v in [
        *((k, 0 * e, 0 * e, 0 * e) for k in (-1.0, 0.0, 1.0)),
        *((k, e / 2, e / 2, 0 * e) for k in (-1.0, 0.0, 1.0)),
        (0.0, e / 2, -e, e),
        (1.0, e, -e, e * np.pi),
        (1.0, e / 2, -2 * e, e),
        (1.0, 0 * e, 0 * e, e * np.pi / 2),
        (1.0, e, e, e * np.pi / 2),
        (-1.0, e, e / 2, e),
        (-1.0, e / 2, -e, e),
        (-1.0, e, -e, 0 * e),
        (-1.0, e, e, -e),
        (-1.0, 2 * e, e / 2, e),
        *((k, e / 2, -e / 4, 1e4 * e) for k in (-1.0, 1.0)),
    ]:
        special = {
            "x": x,
            "y": y,
            "u": v,
            "v": v,
            "X": np.stack([x, y] * 2),
            "Y": np.stack([y, x] * 2),
        }
        special |= {"c": np.array(k), "h": np.append(0 * x, -1.0), "w": np.ones(4)}
        yield *(special.get(c, a) for c, a in zip(letters, draw(rng, name), strict=True)), k


@every_operation
def test_transformations_agree_and_stay_finite(name):
    f = function(name)

    def total(args):
        return jnp.sin(f(*args)).sum()

    def derivatives(args, direction):
        def along(args):
            return sum(
                jnp.vdot(*pair) for pair in zip(jax.grad(total)(args), direction, strict=True)
            )

        forward = jax.jvp(total, (args,), (direction,))[1]
        return f(*args), jax.grad(total)(args), forward, along(args), jax.grad(along)(args)

    rng = np.random.default_rng(2)
    point, direction = (*draw(rng, name), -0.7), (*draw(rng, name), 0.4)
    step, awkward = 1e-2, list(awkward_rows(name))
    nearby = [[a + n * step * d for a, d in zip(point, direction, strict=True)] for n in (-1, 0, 1)]
    direction = [jnp.asarray(d, "float32") for d in direction]
    value, grads, forward, reverse, second = jax.device_get(
        jax.jit(jax.vmap(derivatives, (0, None)))(stack(nearby + awkward, "float32"), direction)
    )
    for i, row in enumerate(awkward, 3):
        assert all(np.isfinite(x[i]).all() for x in (value, *grads, forward)), row
    assert forward[1] == pytest.approx(reverse[1], rel=1e-4, abs=1e-6)
    for grad, curve in zip(grads, second, strict=True):
        np.testing.assert_allclose((grad[2] - grad[0]) / (2 * step), curve[1], rtol=2e-2, atol=2e-3)
        assert np.isfinite(curve[3:10]).all()  # at zero vectors, coincident points and k = 0


@every_operation
def test_bfloat16_is_computed_in_float32(name):
    args = [jnp.asarray(a, jnp.bfloat16) for a in draw(np.random.default_rng(3), name)]
    f = function(name)
    half, full = jax.jit(lambda *a: (f(*a, -0.5), f(*(x.astype("float32") for x in a), -0.5)))(
        *args
    )
    assert half.dtype == jnp.bfloat16
    np.testing.assert_allclose(half.astype("float32"), full, rtol=2**-8, atol=1e-6)


@every_operation
def test_empty_batches_and_matrix_precision(name):
    args = draw(np.random.default_rng(4), name)
    empty = [np.zeros((0, *a.shape), "float32") for a in args]
    assert len(jax.eval_shape(jax.vmap(lambda *a: function(name)(*a, -1.0)), *empty)) == 0
    text = str(jax.make_jaxpr(function(name))(*args, -1.0))
    assert text.count("dot_general") == text.count("precision=(Precision.HIGHEST")


def test_empty_arrays_run_and_differentiate():
    x = np.zeros((0, 4, 3), "float32")
    assert g.rebase(x, x, x, np.ones(4)).shape == x.shape
    assert g.pairwise_dist(x[:, 0], np.zeros((5, 3)), 1).shape == (0, 5)
    assert jax.grad(lambda k: g.dist(x, x, k).sum())(1.0) == 0


def test_python_and_numpy_inputs():
    assert g.dist([0, 0], np.array([0.5, 0]), -1) == pytest.approx(np.log(3))
    assert g.mobius_add([1, 2], [3, 4], k=0).dtype == jnp.float32
    with jax.enable_x64():
        assert g.expmap0(np.ones(2, "float32"), np.float64(-1)).dtype == jnp.float32


class Variants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_eager_and_jitted(self):
        result = self.variant(lambda v, k: g.expmap0(v, k))(np.array([0.5, 0.0]), -1.0)
        chex.assert_trees_all_close(result, np.array([np.tanh(0.5), 0]), atol=1e-7)

    def test_with_jit_disabled(self):
        with jax.disable_jit():
            assert jax.grad(g.dist0, 1)(jnp.array([0.5, 0]), 0.0) == pytest.approx(-1 / 12)


def test_arrays_whose_types_carry_a_sharding():
    mesh, x = jax.make_mesh((1,), ("rows",)), jnp.linspace(-0.3, 0.4, 12).reshape(4, 3)

    def slope(x):
        return jax.grad(lambda k: g.geodesic(0.3, x, x[:, ::-1], k).sum())(-1.0)

    with jax.set_mesh(mesh):
        sharded = jax.device_put(x, PartitionSpec("rows"))
        explicit = jax.jit(slope)(sharded)
        manual = jax.jit(jax.shard_map(slope, out_specs=PartitionSpec()))(sharded)
    np.testing.assert_allclose([explicit, manual], slope(x), rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: g.dist(np.ones(3), np.ones(4), 1), "`y` has shape"),
        (lambda: g.dist(np.ones(3), np.ones(1), 1), "`y` has shape"),
        (lambda: g.expmap(np.ones((2, 3)), np.ones((5, 3)), 1), "`v` has shape"),
        (lambda: g.logmap0(np.ones((2, 3)), np.ones(3)), "`k` has shape"),
        (lambda: g.expmap0(1.0, 1), "`v` must have shape"),
        (lambda: g.mobius_matvec(np.ones((2, 4)), np.ones(3), 1), "`m` has shape"),
        (lambda: g.weighted_midpoint(np.ones((4, 3)), np.ones(5), 1), "`weights` has shape"),
        (lambda: g.pairwise_dist(np.ones((4, 3)), np.ones((5, 3)), np.ones(5)), "`k` has shape"),
        (lambda: g.wrapped_normal_log_prob(np.ones(3), np.ones(3), np.ones(2), 1), "`scale` has"),
        (lambda: g.dist(np.ones(3), np.ones(3), 1, implementation="cuda"), "implementation must"),
    ],
)
def test_errors_name_the_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_import_is_light():
    code = "import sys, camml_jax.geometry as g; g.dist([0.], [.5], 1); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    heavy = {"flax", "brax", "tensorflow_datasets", "optax", "chex", "jax.experimental.pallas"}
    assert not heavy & {*loaded.stdout.split()}
