"""Identities, hard regimes, and faults that other libraries have had."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from camml_jax import geometry as g
from tests.geometry import catalogue
from tests.geometry.catalogue import precise

close = functools.partial(np.testing.assert_allclose, rtol=1e-9, atol=1e-11)


@pytest.fixture(params=range(2))
def space(request, float64):
    """Three sets of points, two of vectors, and curvatures of both signs: `[20, factors, 4]`."""
    rng = np.random.default_rng(request.param)
    return *rng.uniform(-0.25, 0.25, (5, 20, 5, 4)), np.array([-2, -1e-3, 0, 1e-7, 2])


def test_gyrogroup(space):
    x, y, z, u, _, k = space
    add = functools.partial(g.mobius_add, k=k)
    close(add(-x, add(x, y)), y)
    close(add(x, add(y, z)), add(add(x, y), g.gyration(x, y, z, k)))
    close(add(x, y), g.gyration(x, y, add(y, x), k))
    close(g.mobius_sub(x, x, k), 0)
    close(g.mobius_scalar_mul(2, x, k), add(x, x))
    close(g.mobius_matvec(2 * np.eye(4), x, k), add(x, x))
    close(g.mobius_fn_apply(lambda v: 2 * v, x, k), add(x, x))
    close(g.dist(add(u, x), add(u, y), k), g.dist(x, y, k))


def test_maps_and_metric(space):
    x, y, z, u, v, k = space
    close(g.logmap(x, g.expmap(x, v, k), k), v)
    close(g.logmap0(g.expmap0(v, k), k), v)
    close(g.rebase(x, y, v, k), g.logmap(y, g.expmap(x, v, k), k))
    close(g.rebase(x, x, v, k), v)
    close(g.norm(x, g.logmap(x, y, k), k), g.dist(y, x, k))
    close(g.dist0(x, k) ** 2, g.dist2_0(x, k))
    assert (g.dist(x, z, k) <= g.dist(x, y, k) + g.dist(y, z, k)).all()
    close(g.dist(x, g.geodesic(0.3, x, y, k), k), 0.3 * g.dist(x, y, k))
    close(g.dist(x, g.geodesic_unit(0.7, x, u, k), k), 0.7)
    slope = jax.grad(lambda x: g.dist2(x, y, k).sum())(x)
    close(g.egrad2rgrad(x, slope, k), -2 * g.logmap(x, y, k))
    np.testing.assert_allclose(g.retr(x, 1e-5 * v, k), g.expmap(x, 1e-5 * v, k), atol=1e-10)
    close(g.dist0(g.change_curvature(x, k, k[::-1]), k[::-1]), g.dist0(x, k))


def test_transport_is_an_isometry_along_the_geodesic(space):
    x, y, _, u, v, k = space
    carry = functools.partial(g.parallel_transport, x, y, k=k)
    close(g.inner(y, carry(u), carry(v), k), g.inner(x, u, v, k))
    close(carry(g.logmap(x, y, k)), -g.logmap(y, x, k))
    close(g.parallel_transport0(y, v, k), g.parallel_transport(0 * y, y, v, k))
    close(g.parallel_transport0back(y, g.parallel_transport0(y, v, k), k), v)


def test_means(space):
    x, y, z, u, _, k = space
    weights = np.abs(u[:, 0, 0])
    close(g.weighted_midpoint(np.stack([x, y]), None, k), g.geodesic(0.5, x, y, k))
    close((weights[:, None, None] * g.logmap(g.frechet_mean(x, weights, k), x, k)).sum(0), 0)
    for mean in g.weighted_midpoint, g.frechet_mean:
        close(
            mean(g.mobius_add(z[0], x, k), weights, k), g.mobius_add(z[0], mean(x, weights, k), k)
        )
    close(
        g.segment_midpoint(x, weights, k, ids=np.ones(20, int), segments=2)[1],
        g.weighted_midpoint(x, weights, k),
    )


def test_frechet_mean_of_far_flung_points(float64):
    ends = g.expmap0(np.array([[3.0, 0.1], [-1.0, 2.5]]), -1)
    close(g.frechet_mean(ends, np.array([1, 3]), -1), g.geodesic(0.75, *ends, -1), atol=1e-8)


def test_planes_sphere_and_hyperboloid(space):
    x, y, _, u, v, k = space
    foot = g.expmap(x, v - u * (u * v).sum(-1, keepdims=True) / (u * u).sum(-1, keepdims=True), k)
    close(g.dist2plane(foot, x, u, k), 0)
    close(g.dist2plane(g.geodesic_unit(-0.4, x, u, k), x, u, k, signed=True), -0.4)
    close(g.sproj(g.inv_sproj(y, k), k), y)
    sphere, hyperboloid = g.inv_sproj(y, 2.0), g.inv_sproj(y, -2.0)
    close((sphere**2).sum(-1), 0.5)
    close(hyperboloid**2 @ np.array([1, 1, 1, 1, -1]), -0.5)
    close(g.inv_sproj(g.antipode(y, 2.0), 2.0), -sphere)


@pytest.mark.parametrize(("k", "scale"), [(-1.0, 0.5), (0.0, 0.5), (1.0, 0.5), (1.0, 2.5)])
def test_wrapped_normal_integrates_to_one_and_matches_its_samples(k, scale, float64):
    mean, reach = np.array([0.3, -0.1]), np.pi if k > 0 else 5
    r = (np.arange(2000) + 0.5) * reach / 2000
    points = g.geodesic_unit(r, mean, np.array([1.0, 2.0]), k)
    circumference = 2 * np.pi * {-1: np.sinh(r), 0: r, 1: np.sin(r)}[k]
    mass = np.exp(g.wrapped_normal_log_prob(points, mean, scale, k)) * circumference * reach / 2000
    samples = g.wrapped_normal_sample(jax.random.key(0), mean, scale, k, shape=(20_000,))
    assert mass.sum() == pytest.approx(1, abs=1e-4)
    assert g.dist(samples, mean, k).mean() == pytest.approx(mass @ r, rel=0.015)


def test_curvature_derivatives_near_zero():
    slope = jax.grad(lambda k: g.dist(jnp.zeros(2), jnp.array([0.5, 0]), k))
    for k in 0.0, 5e-9, -5e-9, 1e-7, -1e-7, 1e-5, -1e-5:
        assert slope(k) == pytest.approx(-1 / 12, rel=1e-5)
    assert jax.grad(slope)(0.0) == pytest.approx(0.025, rel=1e-5)


def test_known_values():
    close(g.dist([0, 0], [0.5, 0], np.array([-1, 0, 1])), [1.098612, 1, 0.927295], rtol=1e-6)
    close(g.logmap0(g.expmap0([4, 0], -1), -1), [4, 0], atol=1e-3)
    assert g.dist([0.9999, 0], [-0.9999, 0], -1) == pytest.approx(19.807, abs=2e-3)
    close(g.dist2plane([0.5, 0], [0.2, 0], [1, 0], np.array([-1, 0])), [np.log(2), 0.6], rtol=1e-6)


@pytest.mark.parametrize("length", [3.0, 10.0, 40.0, 1e3, 1e6])
def test_rebase_does_not_saturate(length):
    x, y, v = np.float32([[0.3, 0.1], [-0.2, 0.4], [0.6 * length, -0.8 * length]])
    close(g.rebase(x, x, v, -1), v, rtol=2e-6)
    if length < 50:
        with catalogue.mp.workdps(200):
            truth = catalogue.CASES["rebase"].exact(*map(precise, (x, y, v)), -1)
        close(g.rebase(x, y, v, -1), truth.astype(float), rtol=2e-6)


@pytest.mark.parametrize("name", ["dist", "logmap", "mobius_add"])
def test_points_far_out_on_a_sphere(name):
    near, far = np.float32([[0.01, 0.02, 0], [300, -400, 100]])
    for pair in (near, far), (far, near):
        truth = np.array(catalogue.CASES[name].exact(*map(precise, pair), 1), float)
        assert np.linalg.norm(getattr(g, name)(*pair, 1) - truth) < 2e-6 * np.linalg.norm(truth)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_projection_and_membership(dtype):
    x = jnp.asarray(np.random.default_rng(0).normal(size=(500, 7)) * 3, dtype)
    assert not g.is_on_manifold(x, -2).any()
    assert g.is_on_manifold(x, 2).all()
    assert g.is_on_manifold(g.project(x, -2), -2).all()
    assert not g.is_on_manifold([np.nan, 0], 1)
    assert (g.project(x, 2) == x).all()


def test_long_steps_stay_inside_the_ball():
    x, v = np.random.default_rng(0).normal(size=(2, 500, 7)) * np.array([0.05, 30])[:, None, None]
    for point in g.expmap0(v, -2), g.expmap(x, v, -2), g.mobius_scalar_mul(1e3, x, -2):
        assert g.is_on_manifold(point, -2).all()


def test_nan_is_not_swallowed():
    x = np.array([np.nan, 0.1])
    assert np.isnan(
        [g.dist0(x, -1), g.lambda_x(x, -1), g.dist(x, 0 * x, 1), g.logmap0(x, -1)[1]]
    ).all()


def test_pairwise_distances_keep_near_neighbours_and_store_no_differences():
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(300, 64)) * 0.08)
    y = np.float32(x + rng.normal(size=x.shape) * 1e-6)
    truth = [
        float(catalogue.dist(precise(a), precise(b), -1))
        for a, b in zip(x[-9:], y[-9:], strict=True)
    ]
    close(np.diag(g.pairwise_dist(x, y, -1))[-9:], truth, rtol=2e-6)

    big = jax.ShapeDtypeStruct((1000, 256), "float32")
    gradient = jax.jit(jax.grad(lambda x, y: g.pairwise_dist(x, y, -1).sum(), (0, 1)))
    stored = gradient.lower(big, big).compile().memory_analysis().temp_size_in_bytes
    assert stored < 1000 * 1000 * 256 * 4 / 20


def test_product_agrees_with_its_factors(float64):
    product = g.Product.parse("H3 x s2 x E3 × H1^2")
    x, y = np.random.default_rng(0).uniform(-0.3, 0.3, (2, 6, 10))
    k, cuts = product.k * 0.7, np.cumsum(product.dims)[:-1]
    parts = list(zip(np.split(x, cuts, -1), np.split(y, cuts, -1), k, strict=True))
    assert product.curvatures == (-1, 1, 0, -1, -1)
    close(product.logmap(x, y, k), np.hstack([g.logmap(*part) for part in parts]))
    close(product.dist(x, y, k), np.sqrt(sum(g.dist(*part) ** 2 for part in parts)))
    close(product.norm(x, product.logmap(x, y, k), k), np.diag(product.pairwise_dist(x, y, k)))
    close(
        product.apply(g.weighted_midpoint, np.stack([x, y]), None, k),
        product.geodesic(0.5, x, y, k),
    )
    assert product.is_on_manifold(x, k).all()
    assert np.isfinite(jax.grad(lambda x: product.dist(x, y, k).sum())(y)).all()
    with pytest.raises(ValueError, match=r"`y` must have shape \[..., 10\]"):
        product.dist(x, y[:, :9], k)
    with pytest.raises(ValueError, match="cannot read 'Q4'"):
        g.Product.parse("H2 x Q4")


def test_trace_size_does_not_grow_with_equal_factors():
    def equations(repeats):
        product = g.Product.parse(" x ".join(["H2 x S3"] * repeats))
        return len(jax.make_jaxpr(product.expmap)(*np.zeros((2, product.dim)), product.k).eqns)

    assert equations(2) == equations(50)
