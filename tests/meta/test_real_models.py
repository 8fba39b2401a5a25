"""Dropout, running statistics, integer leaves and padding, in linen and in NNX."""

import chex
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import camml_jax
from camml_jax import meta, nn, tasks
from camml_jax.meta import padding, trees
from camml_jax.nn.nnx import Curved
from tests import plans

KEY = jax.random.key(0)
X = jnp.linspace(-2, 2, 6)[:, None]
DATA = tasks.Examples(X, jnp.sin(X))


class Linen(linen.Module):
    manifold: nn.Manifold | None = None

    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(not train, momentum=0.5, name="norm")(x)
        x = nn.Curved(self.manifold)(linen.relu(linen.Dense(4)(x)))
        return linen.Dense(1)(linen.Dropout(0.3, deterministic=not train)(x))


class NNX(nnx.Module):
    def __init__(self, manifold, rngs):
        self.norm = nnx.BatchNorm(1, momentum=0.5, rngs=rngs)
        self.first, self.curved = nnx.Linear(1, 4, rngs=rngs), Curved(4, manifold, rngs=rngs)
        self.dropout, self.last = nnx.Dropout(0.3, rngs=rngs), nnx.Linear(4, 1, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(self.curved(nnx.relu(self.first(self.norm(x))))))


class InLinen(camml_jax.Supervised):
    def episodes(self, split):
        rng = np.random.default_rng(list(split.encode()))
        inputs = [[rng.normal(size=(n, 1)) for n in rng.integers(3, 9, 2)] for _ in range(12)]
        return tasks.TaskList.of([[(x, np.tanh(x) + 2) for x in pair] for pair in inputs])

    def model(self, method, shape):
        return Linen(method.manifold)


class InNNX(InLinen):
    def model(self, method, shape):
        return lambda rngs: NNX(method.manifold, rngs)


both = pytest.mark.parametrize("problem", [InLinen, InNNX])


def batch(*each):
    return jax.tree.map(lambda *xs: jnp.stack(xs), *(meta.Task(data, data) for data in each))


def running_mean(params):
    (mean,) = trees.pick(params, "norm/mean$").values()
    return float(mean[0])


@both
def test_dropout_draws_a_new_mask_at_each_step_and_none_for_queries(problem):
    built = plans.recipe(problem, plans.ONE_TO_ONE, method="maml", inner_rate=0.0)
    params = jax.jit(built.init)(KEY).params

    @jax.jit
    def losses(key):
        path = built.learner.run(params, meta.fixed(DATA), 4, key=key, observe=lambda s: s.loss)
        return path.observed, built.learner.on_query(path.start, meta.Task(DATA, DATA), key)[0]

    (first, query), (second, same_query) = losses(KEY), losses(jax.random.key(1))
    assert len({*first.tolist(), *second.tolist()}) == 8 and query == same_query


@both
def test_running_statistics_follow_the_data_and_no_gradient(problem):
    built = plans.recipe(problem, plans.ONE_TO_ONE, method="gap_meta_sgd", inner_steps=2)
    shifted = [DATA._replace(inputs=X + shift) for shift in (2, 6)]
    state, _ = jax.jit(lambda: built.learner.meta_step(built.init(KEY), batch(*shifted)))()
    # Two steps at a momentum of a half cover three quarters of the way to each task's mean.
    assert running_mean(state.params.model) == pytest.approx(0.75 * 4)
    assert not trees.pick((state.optimizer, state.params.rule), "/(mean|var)$")


@both
def test_padding_changes_no_prediction(problem):
    built = plans.recipe(problem, plans.ONE_TO_ONE, factors=2, inner_steps=2, inner_rate=0.1)
    params = jax.jit(built.init)(KEY).params
    params = params._replace(initialisers=optax.tree.scale(20, params.initialisers))
    predict = jax.jit(lambda data: built.predict(built.learner.adapt(params, data), data, X))
    junk = jax.tree.map(lambda x: jnp.concatenate([x, jnp.full((3, 1), 9.0)]), DATA)
    padded = predict(tasks.Padded(*junk, jnp.arange(9) < 6))
    np.testing.assert_allclose(padded, predict(DATA), atol=1e-5)
    assert jnp.abs(padded - predict(junk)).max() > 0.01


def test_whole_variables_keep_what_is_not_a_weight():
    def objective(variables, data):
        loss = (variables["params"]["w"] * variables["constants"]["scale"] - data) ** 2
        return loss, {"state": {"counts": {"steps": variables["counts"]["steps"] + 1}}}

    variables = {
        "params": {"w": jnp.ones(())},
        "constants": {"scale": jnp.full((), 2.0), "key": KEY, "flag": jnp.array(True)},
        "counts": {"steps": jnp.array(2**30 + 1)},
    }
    learner = meta.Learner(
        objective, meta.adam(0.1), optimizer=optax.adamw(0.1), inner_steps=3, chunk=1
    )
    tasks = meta.Task(jnp.zeros(2), jnp.zeros(2))
    after = jax.jit(learner.meta_step)(learner.init(KEY, variables, 0.0), tasks)[0].params.model
    chex.assert_trees_all_equal(after["constants"], variables["constants"])
    assert after["counts"]["steps"] == 2**30 + 4 and after["params"]["w"] < 1


def test_a_whole_nnx_state_adapts_only_its_parameters():
    graph, state = nnx.split(NNX(None, nnx.Rngs(0)))

    def objective(state, data):
        model = nnx.merge(graph, state, copy=True)
        model.eval()
        return jnp.square(model(data.inputs) - data.targets).mean(), {}

    learner = meta.Learner(objective, meta.sgd(0.1), optimizer=optax.adam(0.1))
    after = jax.jit(learner.meta_step)(learner.init(KEY, state, DATA), batch(DATA))[0].params.model
    assert running_mean(after) == 0 and (after["last"]["bias"][...] != 0).all()


@pytest.mark.parametrize(
    "data",
    [
        tasks.Padded(X, X, jnp.arange(6) < 4),
        {"x": X, "y": X, "mask": (jnp.arange(6) < 4)[:, None]},
        tasks.Examples(X, jnp.eye(6, 4)),
    ],
)
def test_the_generator_finds_padding_without_weights(data):
    def objective(params, data):
        return params["curvature"].sum(), {"features": X}

    def started(objective):
        loop = meta.InnerLoop(objective, meta.sgd(0.1), [meta.curvature_generator()])
        params = loop.meta_params(KEY, {"curvature": jnp.zeros(2)}, data)
        return loop.run(params, meta.fixed(data), 0).start

    real = started(lambda params, data: (0.0, {"features": X[:4], "weights": jnp.ones(4)}))
    chex.assert_trees_all_close(started(objective), real, rtol=1e-4)


def test_a_mask_under_another_name_is_refused():
    with pytest.raises(ValueError, match=r'return aux\["weights"\]'):
        padding.example_weights((X, X, jnp.ones(6)), 6)
    assert padding.example_weights(tasks.Examples(X, jnp.eye(6, 2) * 0.5), 6).sum() == 6


def test_an_optimiser_that_reads_the_loss_gets_it():
    def stepped(optimizer):
        learner = meta.Learner(
            lambda p, y: (0.5 * (p - y) ** 2, {}), meta.sgd(0.1), optimizer=optimizer
        )
        tasks = meta.Task(jnp.ones(1), jnp.full(1, 2.0))
        return learner.meta_step(learner.init(KEY, jnp.zeros(()), 1.0), tasks)[0].params.model

    # The loss is 1.9² / 2 and its gradient -1.71, and Polyak's step is their ratio.
    assert stepped(optax.polyak_sgd()) == pytest.approx(1.805 / 1.71)
    assert 0 < stepped(optax.lbfgs()) < 2 * 1.9 / 0.9


def test_a_pattern_must_match_something_and_may_match_everything():
    grads = {"head": jnp.ones(2)}
    with pytest.raises(ValueError, match="no parameter matches 'haed'"):
        meta.adapt_only("haed").init(KEY, grads)
    rule = meta.adapt_only("head")
    assert rule.update(rule.init(KEY, grads), grads, (), grads, 0)[0]["head"].sum() == 2


def test_a_named_rule_stores_the_same_wherever_it_stands():
    params, updater = {"curvature": jnp.zeros(2)}, meta.curvature_updater(0.1)
    alone = meta.named_chain(updater=updater).init(KEY, params)
    later = meta.named_chain(clip=meta.clip(1.0), updater=updater).init(KEY, params)
    chex.assert_trees_all_equal(trees.pick(alone), trees.pick(later))


def test_the_conditioned_control_has_a_gain_for_each_curvature():
    layer, features = nn.Curved(nn.Manifold(2, gains=True)), jnp.ones((1, 4))
    variables = layer.init(KEY, features)
    (path,) = trees.pick(variables)
    scaled = layer.apply(trees.put(variables, {path: jnp.array([0.0, 0.5])}), features)
    np.testing.assert_allclose(scaled[0], [1, 1, *[1 + 2 * np.tanh(0.25)] * 2], rtol=1e-6)
    assert trees.matches(meta.CURVATURES, path)
