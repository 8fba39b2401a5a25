import dataclasses
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from camml_jax import meta, rl
from camml_jax.problems import Reinforcement
from camml_jax.rl import advantages, families
from tests.plans import recipe

KEY = jax.random.key(0)


def wander(observations):
    return rl.Gaussian(0 * observations[:, :2], 0 * observations[:, :2])


def test_dice_gives_the_exact_meta_gradient(float64):
    """Two steps and two actions, where the first action is the second step's state."""
    actions = np.array([*itertools.product((0, 1), repeat=2)]).T
    states = np.stack([np.zeros(4, int), 1 + actions[0]])
    rewards = np.random.default_rng(0).normal(size=(3, 2))[states, actions]

    def log_probs(theta):
        return jax.nn.log_sigmoid(theta[states] * (2 * actions - 1))

    def expected_return(theta):
        return jnp.exp(log_probs(theta).sum(0)) @ rewards.sum(0)

    def source(theta, key, step):
        # Every trajectory once, weighted by its probability, is an infinite sample.
        weights = jnp.broadcast_to(jnp.exp(log_probs(theta).sum(0)), (2, 4))
        # Any baseline will do.
        credit = advantages.discounted(jnp.asarray(rewards), 1.0) - 0.3 * states
        return rl.Rollouts(None, None, None, rewards, weights, 2 * credit, {})

    def meta_gradient(estimator):
        loop = meta.InnerLoop(lambda p, data: (estimator(log_probs(p), data), {}), meta.sgd(0.7))
        return jax.grad(
            lambda p: expected_return(loop.run(meta.MetaParams(p, (), ()), source, 1).params)
        )(theta)

    theta = jnp.array([0.3, -0.5, 0.8])
    exact = jax.grad(lambda p: expected_return(p + 0.7 * jax.grad(expected_return)(p)))(theta)
    np.testing.assert_allclose(meta_gradient(rl.ESTIMATORS["dice"]), exact, atol=1e-12)
    assert np.abs(meta_gradient(rl.ESTIMATORS["plain"]) - exact).max() > 1e-3


def test_rewards_after_termination_are_masked():
    def straight(observations):
        return rl.Gaussian(jnp.ones_like(observations), jnp.full_like(observations, -30))

    run, _ = rl.simulate(families.navigation(), straight, jnp.array([0.3, 0.3]), KEY, 2, 10)
    assert run.weights[:, 0].tolist() == [1] * 3 + [0] * 7
    assert run.summary()["return"] == pytest.approx(-0.3 * 2**0.5, abs=1e-5)


def test_advantages_by_hand():
    np.testing.assert_allclose(advantages.discounted(jnp.array([1.0, 2, 4]), 0.5), [3, 4, 4])
    run, _ = rl.simulate(families.navigation(), wander, jnp.full(2, 9.0), KEY, 8, 20)
    target = 2 * run.observations[..., 0] - run.observations[..., 1] ** 2 + jnp.arange(20)[:, None]
    np.testing.assert_allclose(advantages.linear_baseline(run, target), target, atol=0.05)
    returns = advantages.discounted(run.rewards, 0.9)
    expected = jax.nn.standardize(
        returns - advantages.linear_baseline(run, returns), axis=(0, 1), epsilon=1e-8
    )
    np.testing.assert_allclose(
        advantages.with_advantages(run, 0.9, 1.0).advantages, expected, atol=2e-3
    )


class Unstable(families.Point):
    """Starts at random, and blows up if that is far to the right."""

    def reset(self, rng):
        return super().reset(rng).replace(obs=jax.random.uniform(rng, (2,)))

    def step(self, state, action):
        return state.replace(obs=jnp.where(state.obs[0] > 0.8, jnp.nan, state.obs + 0.01 * action))


def unstable(backend):
    return families.navigation()._replace(env=Unstable())


def small(**changes):
    settings = {
        "width": 8,
        "depth": 1,
        "factors": 2,
        "horizon": 10,
        "rollouts": 8,
        "epochs": 2,
        "discount": 0.95,
        "inner_rate": 0.1,
        "outer_rate": 2e-3,
    } | changes
    built = recipe(Reinforcement, **settings)
    keys = jax.random.split(KEY, 4)
    return (
        built.learner,
        jax.jit(built.init)(KEY),
        rl.PolicyTask(jax.vmap(built.learner.family.sample)(keys), keys),
    )


def test_a_diverged_simulation_is_masked_and_counted_in_a_users_family():
    learner, state, tasks = small(
        env=f"{__name__}:unstable", method="caml_gap", gap_layers="kernel$"
    )
    after, metrics = jax.jit(learner.meta_step)(state, tasks)
    chex.assert_tree_all_finite((after, metrics))
    assert after.skipped == 0 and 0 < metrics["diverged"] < 32
    assert all(
        (a != b).any()
        for a, b in zip(*(jax.tree.leaves(s.params.model) for s in (state, after)), strict=True)
    )


def test_rollouts_before_and_after_adapting_start_afresh():
    learner, state, tasks = small(env=f"{__name__}:unstable", method="maml")
    starts = learner.record(state.params, learner.source(tasks.task[0]), 1, KEY).observations[:, 0]
    assert len(np.unique(starts[starts > 0])) == np.count_nonzero(starts) > 8


def test_a_trpo_step_improves_within_its_trust_region():
    learner, state, tasks = small(method="maml", objective="trpo")
    learner = dataclasses.replace(learner, chunk=None, inner_steps=1)
    after, _ = jax.jit(learner.meta_step)(state, tasks)

    def change(task):
        recorded = learner.record(state.params, learner.source(task.task), 1, task.key)
        policy, last = learner._adapted(after.params, recorded)
        return rl.ESTIMATORS["lvc"](policy.log_prob(last.actions), last), last.mean(
            last.behaviour.kl(policy)
        )

    loss, kl = jax.jit(jax.vmap(change))(tasks)
    assert loss.mean() < -1e-3
    assert 0.002 < kl.mean() <= 0.01


def test_cheetah_rewards_for_both_directions_sum_to_twice_the_control_cost():
    family, action = rl.family("cheetah_direction", "spring"), jnp.linspace(-1, 1, 6)
    state = jax.jit(lambda key: family.env.step(family.env.reset(key), action))(KEY)
    forward, backward = (family.outcome(sign, state, action)[0] for sign in (1, -1))
    assert forward + backward == pytest.approx(-2 * 0.05 * float(action @ action), abs=1e-5)
    assert forward - backward == pytest.approx(2 * float(state.metrics["x_velocity"]), abs=1e-5)


@pytest.mark.parametrize("name", ["cheetah_velocity", "ant_direction"])
def test_robots_fit_the_learner(name):
    built = recipe(Reinforcement, env=name, method="maml")
    tasks = rl.PolicyTask(built.learner.family.sample(KEY)[None], KEY[None])
    scores = jax.eval_shape(lambda: built.learner.evaluate(built.init(KEY).params, tasks))
    assert scores["return"].shape == (1, 2)


def test_loading_a_robot_leaves_no_log(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    rl.family("cheetah_direction", "spring")
    assert not [*tmp_path.iterdir()] and "WARNING" not in "".join(capfd.readouterr())


def test_promps_objective_by_hand():
    """A policy N(μ, 1) with no inner step, on actions that N(0, 1) took."""

    class Constant:
        def apply(self, mean, observations):
            return rl.Gaussian(mean + 0 * observations, 0 * observations), observations

    actions, advantages = jnp.array([2, 0.4, -1, -2]), jnp.array([1.0, 1, 1, -1])
    zeros, shaped = jnp.zeros((1, 4, 1, 1)), actions.reshape(1, 4, 1, 1)
    credit = advantages.reshape(1, 4, 1)
    recorded = rl.Rollouts(zeros, shaped, rl.Gaussian(zeros, zeros), credit, credit**2, credit, {})
    objective = rl.policy_objective(Constant(), rl.ESTIMATORS["lvc"])
    learner = rl.PolicyLearner(
        objective, meta.sgd(0.1), policy=Constant(), family=None, inner_steps=0
    )
    # The ratios are exp(aμ - μ²/2). The first is clipped from above, and the last from below.
    gain = (1.3 + np.exp(0.075) + np.exp(-0.625) - 0.7) / 4
    loss = learner._clipped_loss(meta.MetaParams(jnp.float32(0.5), [], ()), recorded)
    assert loss == pytest.approx(5e-4 * 0.5**2 / 2 - gain, rel=1e-5)
