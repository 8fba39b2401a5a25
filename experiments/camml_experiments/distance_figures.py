"""Draws each test graph's curvature by inner step, above the embedding of one of its tasks."""

from typing import Any

import jax
import numpy as np
from scipy.sparse import csgraph

from camml_experiments import plots
from camml_jax import Trained, meta
from camml_jax.meta.inner_loop import prepend
from camml_jax.runs.evaluation import first_tasks

_MOST_GRAPHS = 8


def draw(run: Trained, canvas: plots.Canvas) -> None:
    assert run.data
    episodes: Any = run.data.episodes["test"]
    learner: Any = run.recipe.learner
    model, steps = run.recipe.model, run.plan.method.eval_steps

    def adapt(params: meta.MetaParams, task: meta.Task) -> tuple:
        source = meta.fixed(task.support)
        path = learner.run(params, source, steps, observe=lambda at: model.curvatures(at.params))
        return prepend(model.curvatures(path.start), path.observed), path.params["points"]

    names = episodes.names[:_MOST_GRAPHS]
    each = episodes.lookahead
    tasks = first_tasks(episodes.replace(tables=episodes.tables[: len(names)]), len(names) * each)
    adapted = jax.jit(jax.vmap(adapt, (None, 0)))(run.params, tasks)
    tasks, (curvatures, points) = jax.device_get((tasks, adapted))

    with canvas.panels("spaces", 2, len(names), size=(3, 2.7)) as grid:
        for i, (above, below) in enumerate(grid.T):
            own = curvatures[i :: len(names)]
            _curvatures(above, own)
            above.sharey(grid[0, 0])
            reached = ", ".join(f"{k:.3g}" for k in np.median(own[:, -1], axis=0).round(2) + 0)
            above.set_title(f"{names[i]}: k = {reached}", wrap=True)
            _embedding(below, points[i, :, 0], jax.tree.map(lambda x, i=i: x[i], tasks))
        grid[0, 0].set_ylabel("curvature: median and quartiles")
        grid[1, 0].set_ylabel("a task, seen from the origin")


def _curvatures(axes: Any, curvatures: np.ndarray) -> None:
    """Takes `[tasks, steps + 1, factors]`."""
    axes.axhline(0, color="grey", linewidth=0.5)
    for low, median, high in np.percentile(curvatures, [25, 50, 75], axis=0).transpose(2, 0, 1):
        axes.plot(median)
        axes.fill_between(range(len(median)), low, high, alpha=0.25)
    axes.set_yscale("symlog", linthresh=1)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("inner steps")
    plots.count_along_x(axes)


def _embedding(axes: Any, points: np.ndarray, task: meta.Task) -> None:
    """Joins the points by the shortest tree of their true distances, which a good layout keeps."""
    truth = np.zeros((len(points), len(points)))
    for part in task:
        truth[*part.pairs] = part.distances
    ends = points[np.array(csgraph.minimum_spanning_tree(truth).nonzero())]
    axes.plot(ends[..., 0], ends[..., 1], color="grey", linewidth=0.6)
    axes.plot(points[:, 0], points[:, 1], ".", color="tab:red")
    axes.set_aspect("equal", adjustable="datalim")
