"""Completion that starts as a Gaussian process."""

import jax
import numpy as np

from benchmarks import steps
from camml_jax import Trained, meta, tasks
from camml_jax.problems import Complete, baselines, smoothing
from camml_jax.runs import options

RNG = np.random.default_rng(0)
SUPPORT, QUERY = (
    tasks.Examples(RNG.random((n, 2), np.float32), RNG.random((n, 3), np.float32)) for n in (9, 20)
)


def test_a_support_pixel_is_described_from_the_others_alone():
    found = smoothing.described(SUPPORT, None)
    for i in 0, 5:
        others = jax.tree.map(lambda x, i=i: np.delete(x, i, 0), SUPPORT)
        as_query = smoothing.described(others, SUPPORT.inputs[[i]])
        np.testing.assert_allclose(found[i], as_query[0], atol=1e-4)


def test_the_untrained_default_is_the_baseline():
    plan = steps.planned(Complete, method="maml", width=8, depth=1)
    shape = {"inputs": "float32[2]", "targets": "float32[3]"}
    recipe = plan.problem.recipe(plan, shape)
    run = Trained(plan, shape, recipe, recipe.init(jax.random.key(0)).params)
    error = np.square(run.adapt(*SUPPORT, steps=0)(QUERY.inputs) - QUERY.targets).mean()
    np.testing.assert_allclose(error, baselines.smooth_picture(meta.Task(SUPPORT, QUERY)), 1e-4)


def test_earlier_runs_and_own_backbones_read_coordinates():
    assert options.as_before(Complete(), {"shots": 10}).smooth is False
    assert not steps.planned(Complete, backbone="mine:network").problem.smooth
