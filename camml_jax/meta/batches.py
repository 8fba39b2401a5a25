"""Averages a function over a batch of tasks, in chunks and across devices."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from camml_jax.meta.trees import PyTree

_TASKS = "tasks"


def task_mesh() -> Mesh | None:
    """Returns a mesh of every device of every host, or `None` if there is only one."""
    return Mesh(jax.devices(), (_TASKS,)) if jax.device_count() > 1 else None


def _count(tasks: PyTree) -> int:
    count = len(jax.tree.leaves(tasks)[0])
    chex.assert_tree_shape_prefix(tasks, (count,), custom_message="every array needs a task axis")
    return count


def _across(mesh: Mesh | None, function: Callable, shared: PyTree, tasks: PyTree) -> PyTree:
    if mesh is None:
        return function(shared, tasks)
    if _count(tasks) % mesh.size:
        raise ValueError(f"{_count(tasks)} tasks cannot be shared among {mesh.size} devices")
    specs = PartitionSpec(), PartitionSpec(_TASKS)
    mapped = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs[0], check_vma=False)
    return mapped(shared, tasks)


def mean_gradient(
    loss: Callable, shared: PyTree, tasks: PyTree, chunk: int | None, mesh: Mesh | None
) -> PyTree:
    """Returns the means over tasks of `loss(shared, task)` and of its gradient in `shared`.

    Each device works on at most `chunk` tasks at a time, so memory does not grow with the batch.
    """

    def chunk_loss(shared: PyTree, part: PyTree) -> jax.Array:
        if _count(part) == 1:
            return loss(shared, jax.tree.map(lambda x: x[0], part))
        return jax.vmap(loss, (None, 0))(shared, part).mean()

    def on_device(shared: PyTree, own: PyTree) -> PyTree:
        count, gradient = _count(own), jax.value_and_grad(chunk_loss)
        size = max(n for n in range(1, min(chunk or count, count) + 1) if count % n == 0)
        if size == count:
            mean = gradient(shared, own)
        else:

            def add(total: PyTree, part: PyTree) -> tuple[PyTree, None]:
                return optax.tree.add_scale(total, size / count, gradient(shared, part)), None

            zeros = (
                jnp.zeros((), jnp.result_type(*jax.tree.leaves(shared))),
                optax.tree.zeros_like(shared),
            )
            parts = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), own)
            mean, _ = lax.scan(add, zeros, parts)
        return mean if mesh is None else lax.pmean(mean, _TASKS)

    return _across(mesh, on_device, shared, tasks)


def map_tasks(
    function: Callable, shared: PyTree, tasks: PyTree, chunk: int | None, mesh: Mesh | None
) -> PyTree:
    """Returns `function(shared, task)` for every task, stacked."""

    def on_device(shared: PyTree, own: PyTree) -> PyTree:
        size = None if chunk == 1 else min(chunk or _count(own), _count(own))
        results = lax.map(lambda task: function(shared, task), own, batch_size=size)
        return results if mesh is None else lax.all_gather(results, _TASKS, tiled=True)

    return _across(mesh, on_device, shared, tasks)
