"""Supervised meta-learning: the outer loop around `InnerLoop` (Algorithm 3)."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh

from camml_jax.meta import batches
from camml_jax.meta.inner_loop import InnerLoop, MetaParams, fixed, prepend
from camml_jax.meta.state import State
from camml_jax.meta.trees import PyTree


class Task(NamedTuple):
    support: PyTree
    query: PyTree


@dataclasses.dataclass(frozen=True, kw_only=True)
class Learner(InnerLoop):
    """A meta-learner, as pure functions over the user's own parameters and data.

    Attributes:
        objective: `(params, data) -> (loss, aux)`, with a dict for `aux`.
        rule: How parameters adapt. `sgd(rate)` gives MAML.
        initialisers: What sets the starting parameters of a task, such as `curvature_generator()`.
        optimizer: The outer optimiser.
        inner_steps: Steps of adaptation in meta-training, and by default afterwards.
        multi_step_loss: If set, the query loss after every step counts, and the weight shifts to
            the last step over this many updates.
        query_objective: `(params, task) -> (loss, aux)`, for when queries need the support set.
        chunk: The most tasks that a device holds at once.
        mesh: Devices to share tasks among, from `task_mesh()`.
    """

    optimizer: optax.GradientTransformation
    inner_steps: int = 1
    multi_step_loss: int | None = None
    query_objective: Callable[[PyTree, Task], tuple[Array, Mapping]] | None = None
    chunk: int | None = None
    mesh: Mesh | None = None

    def init(self, key: Array, params: PyTree, support: PyTree) -> State:
        """Starts from a model's parameters. Only the shapes of `support` matter."""
        meta = self.meta_params(key, params, support)
        return State.create(meta, self.optimizer.init(meta))

    def adapt(self, meta: MetaParams, support: PyTree, steps: int | None = None) -> PyTree:
        """Returns the model's parameters after adapting to one support set."""
        return self.run(meta, fixed(support), self.inner_steps if steps is None else steps).params

    def on_query(self, params: PyTree, task: Task) -> tuple[Array, Mapping]:
        if self.query_objective:
            return self.query_objective(params, task)
        return self.objective(params, task.query)

    def meta_loss(self, meta: MetaParams, task: Task, update: Array | int = 0) -> Array:
        """Returns one task's query loss after adapting (equation 24)."""
        steps = self.inner_steps
        if not self.multi_step_loss or steps < 2:
            return self.on_query(self.adapt(meta, task.support), task)[0]
        losses = self.run(
            meta, fixed(task.support), steps, observe=lambda s: self.on_query(s.params, task)[0]
        ).observed
        early = jnp.maximum(1 - update / self.multi_step_loss, 0.03) / steps
        return early * losses[:-1].sum() + (1 - early * (steps - 1)) * losses[-1]

    def meta_step(self, state: State, tasks: Task) -> tuple[State, dict[str, Array]]:
        """Updates on a batch of tasks (equation 31). Returns the state and the mean `loss`.

        An update that is not finite is skipped and counted.
        """
        loss, grads = batches.mean_gradient(
            lambda meta, task: self.meta_loss(meta, task, state.step),
            state.params,
            Task(*tasks),
            self.chunk,
            self.mesh,
        )
        return state.descend(self.optimizer, loss, grads), {"loss": loss}

    def evaluate(
        self, meta: MetaParams, tasks: Task, steps: int | None = None, *, every_step: bool = True
    ) -> dict[str, Array]:
        """Returns the query `loss` and each scalar of `aux`, as `[tasks, steps + 1]`.

        Without `every_step` there is one column, for the last step.
        """

        def scores(params: PyTree, task: Task) -> dict[str, Array]:
            loss, aux = self.on_query(params, task)
            return {"loss": loss} | {
                name: x for name, x in aux.items() if getattr(x, "ndim", 1) == 0
            }

        def curve(meta: MetaParams, task: Task) -> dict[str, Array]:
            if not every_step:
                return jax.tree.map(
                    jnp.atleast_1d, scores(self.adapt(meta, task.support, steps), task)
                )
            count = self.inner_steps if steps is None else steps
            path = self.run(
                meta, fixed(task.support), count, observe=lambda s: scores(s.params, task)
            )
            return prepend(scores(path.start, task), path.observed)

        return batches.map_tasks(curve, meta, Task(*tasks), self.chunk, self.mesh)
