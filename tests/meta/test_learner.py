import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from camml_jax import meta, nn
from camml_jax.meta import trees
from camml_jax.problems import Sinusoid
from camml_jax.tasks import Sinusoids
from tests import plans
from tests.kernels.lowering import lowered

KEY = jax.random.key(0)


def recipe(**changes):
    settings = {
        "width": 4,
        "depth": 2,
        "factors": 2,
        "inner_steps": 2,
        "inner_rate": 0.01,
    } | changes
    return plans.recipe(Sinusoid, plans.ONE_TO_ONE, **settings)


def sinusoids(count):
    return Sinusoids(3, 4).sample(jax.random.split(KEY, count))


def quadratic(**fields):
    return meta.Learner(
        lambda p, target: (0.5 * (p - target) ** 2, {}),
        meta.sgd(0.1),
        optimizer=optax.sgd(1.0),
        **fields,
    )


class Quadratic(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_meta_gradient_by_hand(self):
        for fields, expected in ({}, 1.71), ({"first_order": True}, 1.9), ({"remat": True}, 1.71):
            learner = quadratic(**fields)
            tasks = meta.Task(jnp.ones(1), jnp.full(1, 2.0))
            state, _ = self.variant(learner.meta_step)(learner.init(KEY, jnp.zeros(()), 1.0), tasks)
            assert state.params.model == pytest.approx(expected)


def test_multi_step_loss_moves_from_the_mean_to_the_last_step():
    learner, task = quadratic(inner_steps=2, multi_step_loss=100), meta.Task(1.0, 2.0)
    params, losses = learner.init(KEY, jnp.zeros(()), 1.0).params, 0.5 * np.array([1.9, 1.81]) ** 2
    assert learner.meta_loss(params, task, 0) == pytest.approx(losses.mean())
    assert learner.meta_loss(params, task, 500) == pytest.approx(losses @ [0.015, 0.985])


def test_a_non_finite_update_is_skipped_and_counted():
    learner = dataclasses.replace(quadratic(), optimizer=optax.adam(0.1))
    start, step = learner.init(KEY, jnp.zeros(()), 1.0), jax.jit(learner.meta_step)
    bad, _ = step(start, meta.Task(jnp.array([1, np.nan]), jnp.ones(2)))
    chex.assert_trees_all_equal(bad[:2], start[:2])
    good, _ = step(bad, meta.Task(jnp.ones(2), jnp.ones(2)))
    assert [*bad[2:], *good[2:]] == [1, 1, 1, 2, 1, 0]


def test_meta_gradients_of_all_four_groups_match_finite_differences(float64):
    built, task = recipe(), jax.tree.map(lambda x: x[0], sinusoids(1))
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda x: x + 0.1 * rng.normal(size=x.shape), jax.jit(built.init)(KEY).params
    )
    loss = jax.jit(jax.value_and_grad(lambda p: built.learner.meta_loss(p, task)))
    groups = (
        "^model/(?!.*curvature$)",
        "^model/.*curvature$",
        "^initialisers/",
        "^rule/.*rates",
        "^rule/.*lstm",
    )
    for group in groups:
        chosen, grads = trees.pick(params, group), trees.pick(loss(params)[1], group)
        direction = {path: rng.normal(size=leaf.shape) for path, leaf in chosen.items()}
        below, above = (
            loss(trees.put(params, optax.tree.add_scale(chosen, h, direction)))[0]
            for h in (-1e-4, 1e-4)
        )
        slope = optax.tree.vdot(grads, direction)
        assert abs(slope) > 1e-7, group
        assert slope == pytest.approx(float(above - below) / 2e-4, rel=1e-4, abs=1e-9), group


def test_at_zero_curvature_with_a_plain_rule_it_is_maml(float64):
    """Against MAML written out by hand, with the fused map really running at k = 0."""
    model, task = (
        nn.Regressor(nn.MLP((4, 4), nn.Manifold(2, spread=0))),
        jax.tree.map(lambda x: x[0], sinusoids(1)),
    )
    params = jax.tree.map(jnp.float64, model.init(KEY, task.support.inputs))
    params["geometry"] = optax.tree.zeros_like(params["geometry"])

    def by_hand(p, data):
        x = data.inputs
        for layer in p["backbone"].values():
            x = jax.nn.relu(x @ layer["kernel"] + layer["bias"])
        return jnp.mean((x @ p["head"]["kernel"] + p["head"]["bias"] - data.targets) ** 2)

    def maml(p):
        for _ in range(3):
            p = jax.tree.map(lambda w, g: w - 0.02 * g, p, jax.grad(by_hand)(p, task.support))
        return by_hand(p, task.query)

    learner = meta.Learner(
        lambda p, data: (jnp.mean((model.apply(p, data.inputs)[0] - data.targets) ** 2), {}),
        meta.chain(meta.adapt_only("^params/"), meta.sgd(0.02)),
        optimizer=optax.sgd(1.0),
        inner_steps=3,
    )
    grads = jax.jit(jax.grad(learner.meta_loss))(
        learner.init(KEY, params, task.support).params, task
    )
    chex.assert_trees_all_close(
        grads.model["params"], jax.jit(jax.grad(maml))(params["params"]), atol=1e-12
    )


def test_a_whole_meta_step_lowers_for_cuda_with_the_kernel():
    built = recipe(implementation="pallas", width=40, factors=8)
    assert "mosaic_gpu" in lowered(
        built.learner.meta_step, jax.eval_shape(built.init, KEY), sinusoids(5)
    )


def test_chunks_and_rematerialisation_change_nothing():
    def step(**changes):
        built = recipe(method="maml", **changes)
        return jax.jit(lambda tasks: built.learner.meta_step(built.init(KEY), tasks))(sinusoids(6))

    whole = step()
    for changes in {"chunk": 4}, {"chunk": 1, "remat": True}:
        chex.assert_trees_all_close(step(**changes), whole, rtol=1e-4, atol=1e-6)


def test_memory_against_inner_steps():
    def temporaries(steps, training, **changes):
        built = recipe(method="maml", width=32, inner_steps=steps, multi_step_loss=False, **changes)
        state, tasks = jax.eval_shape(built.init, KEY), Sinusoids(200, 4).sample(KEY[None])
        call = (
            (built.learner.meta_step, state) if training else (built.learner.evaluate, state.params)
        )
        carry = sum(4 * x.size for x in jax.tree.leaves((state.params.model, tasks.support)))
        return (
            jax.jit(call[0]).lower(call[1], tasks).compile().memory_analysis().temp_size_in_bytes
            / carry
        )

    assert temporaries(50, False) - temporaries(5, False) < 0.2
    assert temporaries(50, True, remat=True) - temporaries(5, True, remat=True) < 45 * 1.05
    assert temporaries(50, True) - temporaries(5, True) > 45 * 5


def test_a_source_is_gradient_stopped_and_replayable():
    loop = meta.InnerLoop(lambda p, target: (0.5 * (p - target) ** 2, {}), meta.sgd(0.1))
    params = loop.meta_params(KEY, jnp.ones(()), 0.0)

    def source(p, key, step):
        return 3 * p + jax.random.normal(key)

    recorded = loop.record(params, source, 2, KEY)
    live = jax.value_and_grad(lambda m: loop.run(m, source, 2, key=KEY).params)(params)
    assert recorded.shape == (3,)
    assert live[1].model == pytest.approx(0.81)
    assert loop.run(params, meta.replay(recorded), 2).params == pytest.approx(float(live[0]))


def test_the_generator_ignores_order_and_padding():
    generator, params = meta.curvature_generator(), {"curvature": jnp.zeros(3)}
    features = jax.random.normal(KEY, (5, 4))
    learned = jax.tree.map(lambda x: 30 * x, generator.init(KEY, params, {"features": features}))
    plain = generator.apply(learned, params, {"features": features[:3]})["curvature"]
    padded = generator.apply(
        learned, params, {"features": features[::-1], "weights": jnp.array([0.0, 0, 1, 1, 1])}
    )
    np.testing.assert_allclose(padded["curvature"], plain, atol=1e-5)
    assert 0 < jnp.abs(plain).max() <= 1
