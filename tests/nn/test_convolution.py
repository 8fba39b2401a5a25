"""Every form of the convolution, against XLA's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from camml_jax.nn import products
from camml_jax.nn.convolution import convolve
from camml_jax.nn.flat import global_max_pool

# The kernel's side, the images, and the output channels.
FORMS = {
    "few channels": (3, (3, 5, 4, 2), 8),
    "1x1": (1, (3, 5, 4, 8), 8),
    "overlapping blocks": (3, (7, 5, 4, 8), 8),
    "whole blocks": (5, (6, 5, 4, 8), 8),
    "few pixels": (3, (2, 1, 3, 8), 8),
    "many outputs": (3, (3, 5, 4, 8), 24),
    "Winograd down": (3, (7, 5, 3, 9), 10),
    "Winograd both ways": (3, (7, 4, 5, 11), 12),
}


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    for name, value in {"_PIXELS_IN_CACHE": 60, "_NARROW": 9, "_WIDE": 11}.items():
        monkeypatch.setattr(products, name, value)


def stock(images, kernel):
    layout = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(images, kernel, (1, 1), "SAME", dimension_numbers=layout)


def arguments(form):
    (size, images, outputs), rng = FORMS[form], np.random.default_rng(0)
    kernels = rng.normal(size=(2, size, size, images[-1], outputs)) / size**2
    return jnp.asarray(rng.normal(size=(2, *images))), jnp.asarray(kernels)


def gradient(conv):
    return jax.grad(lambda a: jnp.sin(jax.vmap(conv)(*a)).sum())


@pytest.mark.parametrize("form", FORMS)
def test_convolution_matches_lax_to_second_order(form, float64):
    def derivatives(conv):
        first = gradient(conv)
        second = jax.grad(lambda a: sum(jnp.sin(g).sum() for g in first(a)))
        every = jax.jit(lambda a: (first(a), second(a), jax.jvp(first, (a,), (a,))[1]))
        return jax.tree.leaves(every(arguments(form)))

    for ours, truth in zip(derivatives(convolve), derivatives(stock), strict=True):
        np.testing.assert_allclose(ours, truth, atol=1e-10)


@pytest.mark.parametrize("form", ["overlapping blocks", "Winograd down", "Winograd both ways"])
def test_bfloat16_rounds_the_factors_and_no_more(form):
    halved = jax.jit(gradient(lambda x, k: convolve(x, k, jnp.bfloat16)))(arguments(form))
    for ours, truth in zip(halved, gradient(stock)(arguments(form)), strict=True):
        assert 1e-4 < np.linalg.norm(ours - truth) / np.linalg.norm(truth) < 1e-2


def test_global_pooling_sends_the_gradient_to_one_winner():
    images = jnp.array([1.0, 3, 3, 2]).reshape(1, 2, 2, 1)
    value, slope = jax.value_and_grad(lambda x: global_max_pool(x).sum())(images)
    assert value == 3 and slope.ravel().tolist() == [0, 1, 0, 0]
