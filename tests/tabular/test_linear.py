"""The linear models and the episodes, against the truth that made their data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special

from camml_jax.tabular import inference, mixed
from camml_jax.tabular.episodes import RowEpisodes
from camml_jax.tasks import Padded

WEIGHTS = np.array([0.3, -0.8, 0.5])
LOADINGS = np.array([[0.8, 0.0], [0.4, 0.5], [0.0, 0.0]])


def linear_tasks(count, rows, observe):
    rng = np.random.default_rng(0)
    for size in rng.integers(1, 2 * rows, count):
        x = np.c_[np.ones(size), rng.normal(size=(size, 2))]
        yield x, observe(rng, x @ (WEIGHTS + LOADINGS @ rng.normal(size=2)))


def test_em_recovers_a_mixed_model_from_unequal_tasks():
    tasks = linear_tasks(500, 8, lambda rng, mean: rng.normal(mean, 0.4)[:, None])
    weights, loadings, noise = mixed.mixed([*tasks], shrinkage=0.1)
    assert noise == pytest.approx(0.4, rel=0.05)
    np.testing.assert_allclose(weights[:, 0] * noise, WEIGHTS, atol=0.08)
    np.testing.assert_allclose(loadings @ loadings.T * noise**2, LOADINGS @ LOADINGS.T, atol=0.08)


def test_em_recovers_a_logistic_mixed_model():
    def labels(rng, logits):
        return np.eye(2)[np.int32(rng.random(len(logits)) < special.expit(logits))]

    weights, loadings, _ = mixed.mixed([*linear_tasks(300, 40, labels)], shrinkage=0.1)
    np.testing.assert_allclose(weights[:, 1] - weights[:, 0], WEIGHTS, atol=0.12)
    np.testing.assert_allclose(2 * loadings @ loadings.T, LOADINGS @ LOADINGS.T, atol=0.15)


@pytest.mark.parametrize(("rows", "outputs"), [(3, 1), (9, 1), (9, 2), (3, 5)])
def test_effects_maximise_the_posterior_and_ignore_padding(rows, outputs):
    rng = np.random.default_rng(1)
    mean, loadings = rng.normal(size=(rows, outputs)), rng.normal(size=(rows, 4))
    labels = np.eye(outputs)[rng.integers(outputs, size=rows)]
    targets = labels if outputs > 1 else rng.normal(size=(rows, 1))

    def energy(flat):
        predicted = mean + loadings @ flat.reshape(4, outputs)
        misfit = (predicted - targets / 0.5) ** 2 / 2
        if outputs > 1:
            misfit = -targets * special.log_softmax(predicted, 1)
        return misfit[:-1].sum() + flat @ flat / 2

    support = Padded(None, jnp.asarray(targets), jnp.ones(rows).at[-1].set(0))
    found = jax.jit(inference.effects)(inference.Prior(mean, loadings), support, 0.5)
    truth = optimize.minimize(energy, np.zeros(4 * outputs)).x
    np.testing.assert_allclose(found.ravel(), truth, atol=2e-3)


def test_an_episode_takes_each_row_of_one_task_at_most_once():
    sizes = 4, 7, 40
    rows = [100 * task + np.arange(size)[:, None] for task, size in enumerate(sizes)]
    episodes = RowEpisodes.of([(own, own) for own in rows], shots=3, queries=6, once=True)
    support, query = jax.device_get(episodes.sample(jax.random.split(jax.random.key(0), 600)))
    assert support.mask.all() and episodes.total == 3
    assert len(np.unique(support.inputs)) == sum(sizes)
    for given, asked, mask in zip(support.inputs, query.inputs, query.mask, strict=True):
        drawn = np.r_[given[:, 0], asked[mask > 0, 0]]
        (task,) = {*drawn // 100}
        assert len({*drawn}) == len(drawn) == min(sizes[task], 9)
