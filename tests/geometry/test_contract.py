"""What holds for every operation."""

import inspect
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from camml_jax import geometry as g
from tests.geometry.catalogue import (
    CASES,
    DIM,
    arrange,
    draw,
    function,
    is_hyperboloid,
    with_aliases,
)
from tests.geometry.regimes import draw_hard

every_operation = pytest.mark.parametrize("name", CASES)


def stack(rows, dtype):
    return [jnp.asarray(np.stack(column), dtype) for column in zip(*rows, strict=True)]


def test_the_catalogue_is_complete():
    public = {*g.__all__, *(f"hyperboloid.{name}" for name in g.hyperboloid.__all__)}
    tested_apart = {"Product", "Neighbours", "nearest_neighbours", "hyperboloid"}
    assert public - {*CASES} == tested_apart | {"is_on_manifold", "hyperboloid.is_on_manifold"}


def test_every_argument_is_documented():
    owners = g, g.hyperboloid, g.Product.parse("H2")
    for owner in owners:
        for name in getattr(owner, "__all__", dir(owner)):
            member = getattr(owner, name)
            if callable(member) and not name.startswith("_") and not inspect.isclass(member):
                assert "Returns:" in member.__doc__, name
                for parameter in inspect.signature(member).parameters:
                    assert f"{parameter}: " in member.__doc__, (name, parameter)


def awkward_rows(name):
    """Zero vectors, coincident points, antipodes, the ball's edge and beyond, and long vectors."""
    rng, e = np.random.default_rng(1), np.eye(DIM)[0]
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
        special |= {"r": rng.uniform(0.2, 1.2, ()), "m": rng.normal(size=(2, DIM)) / 2}
        if is_hyperboloid(name):
            k = special["c"] = np.array(-1.0)
        yield *arrange(name, with_aliases(special)), k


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
def test_half_precision_passed_by_name_is_computed_in_float32(name):
    dtype = jnp.bfloat16 if list(CASES).index(name) % 2 else jnp.float16
    args = [jnp.asarray(a, dtype) for a in draw(np.random.default_rng(3), name)]
    f = function(name)

    def by_name(*args):
        names = inspect.signature(f).parameters
        return f(*args) if CASES[name].call else f(**dict([*zip(names, args, strict=False)][::-1]))

    half, full = jax.jit(
        lambda *a: (by_name(*a, -0.5), f(*(x.astype("float32") for x in a), -0.5))
    )(*args)
    assert half.dtype == dtype
    np.testing.assert_allclose(
        half.astype("float32"), full, rtol=jnp.finfo(dtype).eps / 2, atol=1e-6
    )


RETURN_POINTS = """antipode change_curvature expmap expmap0 frechet_mean geodesic geodesic_unit
    mobius_add mobius_fn_apply mobius_matvec mobius_scalar_mul mobius_sub project retr
    segment_midpoint sproj weighted_midpoint wrapped_normal_sample hyperboloid.to_ball"""


@pytest.mark.parametrize("name", RETURN_POINTS.split())
def test_bfloat16_points_are_not_rounded_out_of_the_ball(name):
    rng = np.random.default_rng(5)
    rows = [draw_hard(rng, name, ("cluster", 9)) for _ in range(20)]
    *args, k = stack(rows, jnp.bfloat16)
    points = jax.jit(jax.vmap(function(name)))(*args, k)
    assert jax.vmap(g.is_on_manifold)(points, k).all()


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
