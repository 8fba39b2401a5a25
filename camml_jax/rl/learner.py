"""Meta-reinforcement learning: the shared inner loop, with rollouts as its source of data."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array, lax
from jax.sharding import Mesh

from camml_jax.meta import InnerLoop, MetaParams, State, batches, replay, trees
from camml_jax.meta.inner_loop import Objective, Source, prepend
from camml_jax.meta.trees import PyTree
from camml_jax.rl import estimators, trpo
from camml_jax.rl.advantages import standardised, with_advantages
from camml_jax.rl.policy import Gaussian
from camml_jax.rl.rollouts import Rollouts, simulate
from camml_jax.tasks import Episodes

if TYPE_CHECKING:
    from camml_jax.rl.families import Family

_GENERATOR_STRIDE = 5  # neighbouring time steps tell the generator much the same
_CLIP = 0.3
_KL_PENALTY = 5e-4


class PolicyTask(NamedTuple):
    """One task or, with a leading axis on every array, a batch of them.

    Attributes:
        task: What the family's `sample` drew, such as a goal.
        key: Seeds the task's rollouts.
    """

    task: PyTree
    key: Array


class PolicyTasks(Episodes):
    """A family's tasks, each with a key for its rollouts.

    Attributes:
        sample_task: The family's `sample`.
    """

    sample_task: Callable = struct.field(pytree_node=False)

    def plan(self, key: Array) -> PolicyTask:
        task_key, rollout_key = jax.random.split(key)
        return PolicyTask(self.sample_task(task_key), rollout_key)


def policy_objective(policy: Any, estimator: Callable[[Array, Rollouts], Array]) -> Objective:
    """Makes the inner objective of a policy gradient.

    Args:
        policy: A module that maps observations to a `Gaussian` and features.
        estimator: `(log_probs, rollouts) -> loss`, such as one of `ESTIMATORS`.

    Returns:
        `(params, rollouts) -> (loss, aux)`. For the curvature generator, `aux["features"]` holds
        the policy's features beside their observations, actions, rewards and advantages.
    """

    def objective(params: PyTree, rollouts: Rollouts) -> tuple[Array, dict]:
        distribution, _ = policy.apply(params, rollouts.observations)
        credit = jnp.stack([standardised(rollouts, rollouts.rewards), rollouts.advantages], -1)
        observations, actions, credit, weights = (
            lax.collapse(x[::_GENERATOR_STRIDE], 0, 2)
            for x in (rollouts.observations, rollouts.actions, credit, rollouts.weights)
        )
        features = jnp.hstack(
            [policy.apply(params, observations)[1], observations, actions, credit]
        )
        aux = {"features": features, "weights": weights + 1e-12}
        return estimator(distribution.log_prob(rollouts.actions), rollouts), aux

    return objective


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicyLearner(InnerLoop):
    """A meta-learner of policies, with the methods of `meta.Learner` over `PolicyTask`.

    It has all the attributes of `meta.InnerLoop` as well as these.

    Attributes:
        policy: A module that maps observations to a `Gaussian` and features.
        family: The tasks' environment and rewards.
        optimizer: Takes `epochs` steps on ProMP's clipped objective. Without one, the outer step
            is TRPO's.
        inner_steps: Steps of adaptation in meta-training, and by default afterwards.
        rollouts: Episodes for each task and step.
        horizon: Steps in an episode.
        discount: The discount factor `γ`.
        gae_lambda: The mixing factor `λ` of generalised advantage estimation.
        epochs: ProMP's steps on each batch of rollouts.
        max_kl: TRPO's trust region.
        chunk: The most tasks that a device differentiates at once.
        mesh: Devices to share tasks among, from `meta.task_mesh()`.
    """

    policy: nn.Module
    family: "Family"
    optimizer: optax.GradientTransformation | None = None
    inner_steps: int = 1
    rollouts: int = 20
    horizon: int = 100
    discount: float = 0.99
    gae_lambda: float = 1.0
    epochs: int = 5
    max_kl: float = 0.01
    chunk: int | None = None
    mesh: Mesh | None = None

    def init(self, key: Array) -> State:
        """Returns the state before the first update, with a fresh policy drawn from `key`."""
        observations = jnp.zeros((1, 1, self.family.env.observation_size))
        params, zero = self.policy.init(key, observations), jnp.zeros((1, 1))
        behaviour = self.act(params, observations)
        example = Rollouts(observations, behaviour.mean, behaviour, zero, zero, zero, {})
        meta = self.meta_params(key, params, example)
        return State.create(
            meta, self.optimizer.init(self.trainable(meta)) if self.optimizer else ()
        )

    def act(self, params: PyTree, observations: Array) -> Gaussian:
        """Returns the distribution of actions `[..., actions]` for observations `[..., size]`."""
        return self.policy.apply(params, observations)[0]

    def source(self, task: PyTree) -> Source:
        """Returns a source of fresh rollouts of one task, with their advantages."""

        def collect(params: PyTree, key: Any, step: Array) -> Rollouts:
            policy = functools.partial(self.act, params)
            rollouts, _ = simulate(self.family, policy, task, key, self.rollouts, self.horizon)
            return with_advantages(rollouts, self.discount, self.gae_lambda)

        return collect

    def adapt(self, meta: MetaParams, task: PolicyTask, steps: int | None = None) -> PyTree:
        """Returns the policy's variables after `steps`, or `inner_steps`, on one task."""
        steps = self.inner_steps if steps is None else steps
        return self.run(meta, self.source(task.task), steps, key=task.key).params

    def _adapted(self, meta: MetaParams, recorded: Rollouts) -> tuple[Gaussian, Rollouts]:
        """Replays an adaptation. Returns the adapted policy on the last rollouts, and those."""
        last = jax.tree.map(lambda x: x[-1], recorded)
        return self.act(
            self.run(meta, replay(recorded), self.inner_steps).params, last.observations
        ), last

    def _clipped_loss(self, meta: MetaParams, recorded: Rollouts) -> Array:
        adapted, last = self._adapted(meta, recorded)
        ratio = estimators.ratio(adapted.log_prob(last.actions), last)
        gain = jnp.minimum(
            ratio * last.advantages, ratio.clip(1 - _CLIP, 1 + _CLIP) * last.advantages
        )
        if self.epochs == 1:  # the policy has not drifted yet
            return -last.mean(gain)
        first = jax.tree.map(lambda x: x[0], recorded)
        drift = first.mean(first.behaviour.kl(self.act(meta.model, first.observations)))
        return _KL_PENALTY * drift - last.mean(gain)

    def meta_step(
        self, state: State, tasks: PolicyTask, key: Array | None = None
    ) -> tuple[State, dict[str, Array]]:
        """Takes one outer update.

        Args:
            state: From `init` or the last update.
            tasks: Arrays `[tasks, ...]`.
            key: Not used, because each task has a key of its own.

        Returns:
            The next state, and a dict of the `loss`, which is minus the mean adapted return, and
            the number of episodes that `diverged`.
        """

        def record(meta: MetaParams, task: PolicyTask) -> Rollouts:
            return self.record(meta, self.source(task.task), self.inner_steps, task.key)

        recorded = batches.map_tasks(record, state.params, tasks, None, self.mesh)
        summary = jax.vmap(jax.vmap(Rollouts.summary))(recorded)
        metrics = {
            "loss": -jnp.nanmean(summary["return"][:, -1]),
            "diverged": summary["diverged"].sum(),
        }
        over = {"tasks": recorded, "chunk": self.chunk, "mesh": self.mesh}

        def adapted(weights: MetaParams, recorded: Rollouts) -> tuple[Gaussian, Rollouts]:
            return self._adapted(trees.merge(weights, state.params), recorded)

        def loss(weights: MetaParams, recorded: Rollouts) -> Array:
            return self._clipped_loss(trees.merge(weights, state.params), recorded)

        if (optimizer := self.optimizer) is None:
            weights, good = trpo.step(adapted, self.trainable(state.params), self.max_kl, **over)
            params = trees.merge(weights, state.params)
            return state.advance(params, (), good & jnp.isfinite(metrics["loss"])), metrics

        def epoch(_: int, now: State) -> State:
            value, grads = batches.mean_gradient(loss, self.trainable(now.params), **over)
            return now.descend(
                optimizer, value, grads, lambda at: batches.map_tasks(loss, at, **over).mean()
            )

        after = lax.fori_loop(0, self.epochs, epoch, state)
        good = (after.skipped == state.skipped) & jnp.isfinite(metrics["loss"])
        return state.advance(after.params, after.optimizer, good), metrics

    def evaluate(
        self,
        meta: MetaParams,
        tasks: PolicyTask,
        steps: int | None = None,
        *,
        every_step: bool = True,
        key: Array | None = None,
    ) -> dict[str, Array]:
        """Adapts to each task, and scores the rollouts of each step.

        Args:
            meta: The `params` of a `State`.
            tasks: Arrays `[tasks, ...]`.
            steps: How many steps to take, if not `inner_steps`.
            every_step: Score before the first step and after each one, not only after the last.
            key: Not used, because each task has a key of its own.

        Returns:
            `Rollouts.summary` and `loss`, as `[tasks, steps + 1]` or `[tasks, 1]`.
        """

        def curve(meta: MetaParams, task: PolicyTask) -> dict[str, Array]:
            count = self.inner_steps if steps is None else steps
            path = self.run(
                meta,
                self.source(task.task),
                count,
                key=task.key,
                observe=lambda s: s.data.summary(),
            )
            scores = prepend(path.first_data.summary(), path.observed)
            return {
                name: x[0 if every_step else -1 :]
                for name, x in (scores | {"loss": -scores["return"]}).items()
            }

        return batches.map_tasks(curve, meta, tasks, None, self.mesh)
