"""The hyperboloid against the ball, and what is its own. The catalogue covers each operation."""

import jax
import numpy as np
import pytest

from camml_jax import geometry as g
from camml_jax.geometry import hyperboloid as h


def test_conversions_keep_distances_and_midpoints():
    a, k = np.random.default_rng(0).uniform(-0.35, 0.35, (6, 2, 3)), np.array([-2, -0.3])
    x = h.from_ball(a, k)
    assert h.is_on_manifold(x, k).all()
    assert not h.is_on_manifold(x * 1.01, k).any()
    assert not h.is_on_manifold(-x, k).any()
    np.testing.assert_allclose(h.pairwise_dist(x, x, k), g.pairwise_dist(a, a, k), rtol=3e-6)
    midpoint = h.to_ball(h.weighted_midpoint(x, None, k), k)
    np.testing.assert_allclose(midpoint, g.weighted_midpoint(a, None, k), atol=1e-6)


def test_it_reaches_far_past_the_ball():
    lengths = np.float32([1e-3, 20, 39, 1e4])
    x = h.expmap0(lengths[:, None] * np.float32([0, 0.6, 0.8]), -1)
    assert h.is_on_manifold(x, -1).all()
    np.testing.assert_allclose(h.dist0(x, -1), [1e-3, 20, 39, 40.45], rtol=1e-4)
    # Far from the origin, a right angle shortens the way by log 2.
    turned = x[2] * np.float32([1, 4 / 3, -3 / 4])
    assert h.dist(x[1], turned, -1) == pytest.approx(59 - np.log(2), rel=1e-6)


@pytest.mark.parametrize("k", [1.0, 0, np.array([-1, 1])])
def test_a_curvature_that_is_not_negative_is_refused(k):
    x = np.ones((2, 3))
    for call in h.dist0, h.lift, h.from_ball, lambda x, k: h.weighted_midpoint(x[None], None, k):
        with pytest.raises(ValueError, match="needs a negative `k`"):
            call(x, k=k)
    assert np.isnan(jax.jit(h.dist0)(x, k)[-1])


def test_points_need_a_time_coordinate():
    with pytest.raises(ValueError, match=r"`x` must be \[..., 1 \+ dim\]"):
        h.dist0(np.ones((4, 1)), -1)
