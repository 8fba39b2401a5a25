"""Identities, hard regimes, and faults that other libraries have had."""

import functools
import inspect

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


def segment_mean(xs, weights, k):
    return g.segment_midpoint(xs, weights, k, ids=np.ones(len(xs), int), segments=2)[1]


@pytest.mark.parametrize("mean", [g.weighted_midpoint, g.frechet_mean, segment_mean])
def test_the_mean_of_two_points_on_a_sphere_is_half_way(mean):
    pairs = np.float32(
        [
            [[4, 0], [-4, 0]],  # the mean is the origin's antipode
            [[4, 1e-3], [-4, 0]],
            [[300, 400], [-3e4, 10]],
            [[1, 0], [-1, 0]],  # antipodes, whose mean is not unique
            [[0.3, 0.4], [-1.2, -1.6]],
            [[0, 0], g.antipode([0, 0], 1)],
        ]
    ).swapaxes(0, 1)
    halves = [2 * np.arctan(0.25)] * 2 + [g.dist(*pairs[:, 2], 1) / 2] + [np.pi / 2] * 3
    for k in 1.0, 0.3:
        xs = pairs / np.float32(k**0.5)
        close(g.dist(xs, mean(xs, None, k), k) * k**0.5, [halves] * 2, atol=2e-6)


@pytest.mark.parametrize("dim", [1, 2])
def test_frechet_mean_is_the_best_of_a_spheres_local_minima(dim):
    rng = np.random.default_rng(dim)

    def uniform(*shape):
        rays = rng.normal(size=(*shape, dim + 1))
        return np.array(g.sproj(rays / np.linalg.norm(rays, axis=-1, keepdims=True), 1.0))

    xs, weights, rivals = uniform(6, 40), rng.uniform(0.1, 1, (6, 40)), uniform(3000, 1, 1)
    # Evenly spaced on a great circle through the origin, where descent alone finds a saddle.
    xs[:, 0], weights[:, 0] = np.tan(np.pi / 3 * (np.arange(6) - 1))[:, None] * np.eye(dim)[0], 1
    cost = (weights * g.dist2(g.frechet_mean(xs, weights, 1.0), xs, 1.0)).sum(0)
    assert (cost <= (weights * g.dist2(rivals, xs, 1.0)).sum(1).min(0) * (1 + 1e-5)).all()


def test_exact_antipodes():
    x, y, v = np.float32([[0.5, 0], [-2, 0], [0.3, 0.4]])
    close(g.norm(x, g.logmap(x, y, 1), 1), np.pi, rtol=1e-6)
    close(g.norm(y, g.parallel_transport(x, y, v, 1), 1), g.norm(x, v, 1), rtol=1e-6)
    # Each of these is the origin's antipode.
    for pole in (
        g.antipode([0, 0], 1),
        g.mobius_add([1, 0], [1, 0], 1),
        g.expmap([1, 0], [np.pi / 2, 0], 1),
        g.expmap([0, 0], [np.pi / 2, 0], 1),
        g.sproj([0, 0, -1], 1),
        g.expmap0(np.float16([1, 0]), np.pi**2 / 4),
    ):
        close(g.dist0(pole.astype("float32"), 1), np.pi, atol=1e-4)


def test_rebase_stays_within_half_a_turn_near_the_antipode():
    rng = np.random.default_rng(0)
    x, y = np.float32(rng.uniform(-0.5, 0.5, (2, 500, 3)))
    v = g.logmap(x, g.antipode(y, 1) + rng.normal(size=y.shape) * 1e-4, 1)
    assert g.norm(y, g.rebase(x, y, v, 1), 1).max() < 1.5 * np.pi


@pytest.mark.parametrize("radius", [0.5, 2.5, 3, 9, 12])
def test_logits_keep_their_digits_far_from_the_origin(radius):
    rng = np.random.default_rng(0)
    p, a = g.geodesic_unit(radius, np.zeros(8), rng.normal(size=8), -1), rng.normal(size=8)
    heights = np.linspace(-1, 1, 20)
    logits = g.hyperplane_logits(g.geodesic_unit(heights, p, a, -1), p[None], a[None], -1)
    close(logits[:, 0] / g.norm(p, a, -1), heights, atol=1e-6 + 3e-7 * np.exp(radius))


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


def test_product_methods_take_their_functions_keywords():
    product, rng = g.Product.parse("H2 x S3"), np.random.default_rng(0)
    values = {name: rng.uniform(-0.3, 0.3, (4, 5)) for name in ("x", "y", "u", "v", "xs")}
    values |= {"t": 0.3, "k": product.k, "weights": None}
    for name in {*dir(product)} & {*g.__all__} - {"nearest_neighbours"}:
        names = [n for n in inspect.signature(getattr(g, name)).parameters if n in values]
        method = getattr(product, name)
        assert [*inspect.signature(method).parameters][: len(names)] == names
        assert jax.eval_shape(method, **{n: values[n] for n in names}).shape[-1] in (4, 5)
    x, y, k = values["x"], values["y"], product.k
    close(product.apply(g.dist, x, k=k, y=y), product.apply(g.dist, x, y, k))
    with pytest.raises(ValueError, match="`hyperplane_logits` cannot be split"):
        product.apply(g.hyperplane_logits, x, y, y, k)


def test_a_products_factors_draw_their_own_noise():
    product = g.Product.parse("E2 x E3")
    noise = product.apply(g.wrapped_normal_sample, jax.random.key(0), np.zeros(5), 1.0, product.k)
    assert len(np.unique(noise)) == 5


def test_a_products_half_precision_distance_survives_its_square():
    product, x = g.Product.parse("E1 x E2"), np.float16([[3e-5, 4e-5, 0], [300, 400, 0]])
    distance = product.dist(x, 0 * x, product.k)
    assert distance.dtype == "float16"
    close(distance, [1e-4, 1000], rtol=2e-3)


def test_trace_size_does_not_grow_with_equal_factors():
    def equations(repeats):
        product = g.Product.parse(" x ".join(["H2 x S3"] * repeats))
        return len(jax.make_jaxpr(product.expmap)(*np.zeros((2, product.dim)), product.k).eqns)

    assert equations(2) == equations(50)
