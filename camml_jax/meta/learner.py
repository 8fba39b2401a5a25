"""Supervised meta-learning: the outer loop around `InnerLoop` (Algorithm 3)."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh

from camml_jax.meta import batches, trees
from camml_jax.meta.inner_loop import InnerLoop, MetaParams, Objective, call, fixed, prepend
from camml_jax.meta.state import State
from camml_jax.meta.trees import PyTree


class Task(NamedTuple):
    """One few-shot task or, with a leading axis on every array, a batch of them.

    Attributes:
        support: The data to adapt to, in whatever form the objective reads.
        query: The data on which the adapted model is scored.
    """

    support: PyTree
    query: PyTree


@dataclasses.dataclass(frozen=True, kw_only=True)
class Learner(InnerLoop):
    """A meta-learner, as pure functions over the user's own variables and data.

    It minimises `E[L(adapt(θ, support), query)]` over tasks (equation 24), and has all the
    attributes of `InnerLoop` as well as these.

    Attributes:
        optimizer: The outer optimiser. It is given the loss too, for those that need it.
        inner_steps: Steps of adaptation in meta-training, and by default afterwards.
        multi_step_loss: If set, the query loss after every step counts, and the weight shifts to
            the last step over this many updates.
        query_objective: `(params, task) -> (loss, aux)`, for when queries need the support set.
        chunk: The most tasks that a device holds at once.
        mesh: Devices to share tasks among, from `task_mesh()`.
    """

    optimizer: optax.GradientTransformation
    inner_steps: int = 1
    multi_step_loss: Array | int | None = None
    query_objective: Objective | None = None
    chunk: int | None = None
    mesh: Mesh | None = None

    def init(self, key: Array, params: PyTree, support: PyTree) -> State:
        """Starts meta-training.

        Args:
            key: Seeds the initialisers' and the rule's own parameters.
            params: The model's variables: linen variables, an NNX state, or any pytree.
            support: One support set, of which only the shapes matter.

        Returns:
            The state before the first update.
        """
        meta = self.meta_params(key, params, support)
        return State.create(meta, self.optimizer.init(self.trainable(meta)))

    def adapt(
        self, meta: MetaParams, support: PyTree, steps: int | None = None, key: Array | None = None
    ) -> PyTree:
        """Adapts to one support set.

        Args:
            meta: The `params` of a `State`.
            support: The data to adapt to.
            steps: How many steps to take, if not `inner_steps`.
            key: Seeds an objective that takes a key.

        Returns:
            The model's variables for this task.
        """
        steps = self.inner_steps if steps is None else steps
        return self.run(meta, fixed(support), steps, key=key).params

    def on_query(
        self, params: PyTree, task: Task, key: Array | None = None
    ) -> tuple[Array, Mapping]:
        """Returns the loss and `aux` of a model's variables on one task's queries."""
        if self.query_objective:
            return call(self.query_objective, params, task, key, train=False)
        return call(self.objective, params, task.query, key, train=False)

    def meta_objective(
        self, meta: MetaParams, task: Task, update: Array | int, key: Array | None
    ) -> tuple[Array, PyTree]:
        """Returns `meta_loss`, and the adapted variables whose state the outer loop keeps."""
        steps, shift = self.inner_steps, self.multi_step_loss
        if shift is None or (isinstance(shift, int) and not shift) or steps < 2:
            adapted = self.adapt(meta, task.support, key=key)
            return self.on_query(adapted, task, key)[0], adapted
        path = self.run(
            meta,
            fixed(task.support),
            steps,
            key=key,
            observe=lambda step: self.on_query(step.params, task, key)[0],
        )
        early = jnp.maximum(1 - update / shift, 0.03) / steps
        loss = early * path.observed[:-1].sum() + (1 - early * (steps - 1)) * path.observed[-1]
        return loss, path.params

    def meta_loss(
        self, meta: MetaParams, task: Task, update: Array | int = 0, key: Array | None = None
    ) -> Array:
        """Returns one task's query loss after adapting (equation 24).

        Args:
            meta: The `params` of a `State`.
            task: One task, without a task axis.
            update: The number of the meta-update, which weighs the multi-step loss.
            key: Seeds an objective that takes a key.
        """
        return self.meta_objective(meta, task, update, key)[0]

    def meta_step(
        self, state: State, tasks: Task, key: Array | None = None
    ) -> tuple[State, dict[str, Array]]:
        """Takes one outer update (equation 31). One that is not finite is skipped and counted.

        Untrained numbers, such as running statistics, move by their mean change over the tasks.

        Args:
            state: From `init` or the last update.
            tasks: Arrays `[tasks, ...]`.
            key: Seeds an objective that takes a key. The step's number is folded into it.

        Returns:
            The next state, and the mean query `loss` in a dict.
        """
        key = jax.random.fold_in(jax.random.key(0) if key is None else key, state.step)
        keyed = Task(*tasks), _task_keys(key, tasks)
        carried = {
            path: leaf
            for path, leaf in trees.untrained(state.params.model, self.untrained).items()
            if jnp.issubdtype(jax.typeof(leaf).dtype, jnp.number)
        }

        def loss(weights: MetaParams, keyed: tuple[Task, Array]) -> tuple[Array, dict]:
            meta = trees.merge(weights, state.params)
            value, adapted = self.meta_objective(meta, keyed[0], state.step, keyed[1])
            after = trees.pick(adapted)
            return value, {path: jnp.float32(after[path] - x) for path, x in carried.items()}

        def mean_loss(weights: MetaParams) -> Array:
            return batches.map_tasks(loss, weights, keyed, self.chunk, self.mesh)[0].mean()

        (value, changes), grads = batches.mean_gradient(
            loss, self.trainable(state.params), keyed, self.chunk, self.mesh, has_aux=True
        )
        moved = {path: _moved(leaf, changes[path]) for path, leaf in carried.items()}
        model = trees.put(state.params.model, moved)
        return state.descend(self.optimizer, value, grads, mean_loss, model), {"loss": value}

    def evaluate(
        self,
        meta: MetaParams,
        tasks: Task,
        steps: int | None = None,
        *,
        every_step: bool = True,
        key: Array | None = None,
    ) -> dict[str, Array]:
        """Adapts to each task, and scores its queries.

        Args:
            meta: The `params` of a `State`.
            tasks: Arrays `[tasks, ...]`.
            steps: How many steps to take, if not `inner_steps`.
            every_step: Score before the first step and after each one, not only after the last.
            key: One key, or one for each task, for an objective that takes a key.

        Returns:
            The query `loss` and each scalar of `aux`, as `[tasks, steps + 1]` or `[tasks, 1]`.
        """
        count = self.inner_steps if steps is None else steps

        def curve(meta: MetaParams, keyed: tuple[Task, Array]) -> dict[str, Array]:
            task, key = keyed

            def scores(params: PyTree) -> dict[str, Array]:
                loss, aux = self.on_query(params, task, key)
                scalars = {name: x for name, x in aux.items() if getattr(x, "ndim", 1) == 0}
                return {"loss": loss} | scalars

            if not every_step:
                last = scores(self.adapt(meta, task.support, count, key))
                return jax.tree.map(jnp.atleast_1d, last)
            source = fixed(task.support)
            path = self.run(meta, source, count, key=key, observe=lambda step: scores(step.params))
            return prepend(scores(path.start), path.observed)

        keyed = Task(*tasks), _task_keys(jax.random.key(0) if key is None else key, tasks)
        return batches.map_tasks(curve, meta, keyed, self.chunk, self.mesh)


def _task_keys(key: Array, tasks: Task) -> Array:
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    return key if key.ndim else jax.random.split(key, batches.count_tasks(tasks))


def _moved(leaf: Array, change: Array) -> Array:
    dtype = jax.typeof(leaf).dtype
    return leaf + (change if jnp.issubdtype(dtype, jnp.inexact) else change.round()).astype(dtype)
