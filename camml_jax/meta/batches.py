"""Averages a function over a batch of tasks, in chunks and across devices."""

from collections.abc import Callable

import chex
import jax
import optax
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from camml_jax.meta.trees import PyTree

_TASKS = "tasks"


def task_mesh() -> Mesh | None:
    """Arranges every device of every host along one axis, for a learner to share tasks among.

    Returns:
        The `mesh` of a learner, or `None` if there is only one device.
    """
    return Mesh(jax.devices(), (_TASKS,)) if jax.device_count() > 1 else None


def count_tasks(tasks: PyTree) -> int:
    count = len(jax.tree.leaves(tasks)[0])
    chex.assert_tree_shape_prefix(tasks, (count,), custom_message="every array needs a task axis")
    return count


def _across(mesh: Mesh | None, function: Callable, shared: PyTree, tasks: PyTree) -> PyTree:
    if mesh is None:
        return function(shared, tasks)
    if count_tasks(tasks) % mesh.size:
        raise ValueError(f"{count_tasks(tasks)} tasks cannot be shared among {mesh.size} devices")
    specs = PartitionSpec(), PartitionSpec(_TASKS)
    mapped = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs[0], check_vma=False)
    return mapped(shared, tasks)


def mean_gradient(
    loss: Callable,
    shared: PyTree,
    tasks: PyTree,
    chunk: int | None,
    mesh: Mesh | None,
    has_aux: bool = False,
) -> PyTree:
    """Returns the mean over tasks of `jax.value_and_grad(loss, has_aux=has_aux)(shared, task)`.

    Each device works on at most `chunk` tasks at a time, so memory does not grow with the batch.
    """

    def chunk_loss(shared: PyTree, part: PyTree) -> PyTree:
        if count_tasks(part) == 1:
            return loss(shared, jax.tree.map(lambda x: x[0], part))
        return jax.tree.map(lambda x: x.mean(0), jax.vmap(loss, (None, 0))(shared, part))

    def on_device(shared: PyTree, own: PyTree) -> PyTree:
        count = count_tasks(own)
        # Jitted, so that finding the result's shapes below does not trace it a second time.
        gradient = jax.jit(jax.value_and_grad(chunk_loss, has_aux=has_aux), inline=True)
        size = max(n for n in range(1, min(chunk or count, count) + 1) if count % n == 0)
        if size == count:
            mean = gradient(shared, own)
        else:

            def add(total: PyTree, part: PyTree) -> tuple[PyTree, None]:
                return optax.tree.add_scale(total, size / count, gradient(shared, part)), None

            parts = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), own)
            shapes = gradient.eval_shape(shared, jax.tree.map(lambda x: x[0], parts))
            mean, _ = lax.scan(add, optax.tree.zeros_like(shapes), parts)
        return mean if mesh is None else lax.pmean(mean, _TASKS)

    return _across(mesh, on_device, shared, tasks)


def map_tasks(
    function: Callable, shared: PyTree, tasks: PyTree, chunk: int | None, mesh: Mesh | None
) -> PyTree:
    """Returns `function(shared, task)` for every task, stacked."""

    def on_device(shared: PyTree, own: PyTree) -> PyTree:
        size = None if chunk == 1 else min(chunk or count_tasks(own), count_tasks(own))
        results = lax.map(lambda task: function(shared, task), own, batch_size=size)
        return results if mesh is None else lax.all_gather(results, _TASKS, tiled=True)

    return _across(mesh, on_device, shared, tasks)
