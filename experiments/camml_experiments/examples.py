"""Pictures of a few test tasks, before and after adapting, for the problems that have them."""

import functools
from typing import Any

import jax
import numpy as np

from camml_experiments import distance_figures, plots
from camml_jax import Trained, meta, problems
from camml_jax.problems.distances import Distances
from camml_jax.runs.evaluation import first_tasks
from camml_jax.runs.programs import Programs


@functools.singledispatch
def draw(problem: Any, run: Trained, canvas: plots.Canvas) -> None:
    """Draws a run's examples. A problem needs no pictures of its own."""


def _tasks(run: Trained, count: int) -> Any:
    assert run.data
    return first_tasks(run.data.episodes["test"], count)


def _predict(recipe: Any, params: meta.MetaParams, tasks: meta.Task, steps: int) -> tuple:
    def predict(task: meta.Task) -> tuple:
        path = recipe.learner.run(params, meta.fixed(task.support), steps)
        ends = path.start, path.params
        return tuple(recipe.predict(end, task.support, task.query.inputs) for end in ends)

    return jax.vmap(predict)(tasks)


def _predictions(run: Trained, count: int) -> tuple[meta.Task, np.ndarray, np.ndarray]:
    """Returns the first test tasks, and predictions for them before and after adapting."""
    programs, args = Programs(run.plan, run.shape, run.recipe), (run.params, _tasks(run, count))
    before, after = programs.of(_predict, *args, steps=run.plan.method.eval_steps)(*args)
    return jax.device_get((args[1], before, after))


@draw.register
def _fits(problem: problems.Sinusoid, run: Trained, canvas: plots.Canvas) -> None:
    tasks, before, after = _predictions(run, 6)
    with canvas.panels("fits", 2, 3, size=(3.2, 2.4), sharex=True) as grid:
        for i, axes in enumerate(grid.flat):
            x = tasks.query.inputs[i]
            axes.plot(x, tasks.query.targets[i], color="black", linewidth=1, label="truth")
            axes.plot(x, before[i], color="grey", linestyle=":", label="before the steps")
            axes.plot(x, after[i], color="tab:red", label="adapted")
            axes.plot(tasks.support.inputs[i], tasks.support.targets[i], "ko", label="support")
        plots.label_edges(grid, "x", "y")
        plots.key_above(grid)


@draw.register
def _completions(problem: problems.Complete, run: Trained, canvas: plots.Canvas) -> None:
    (tasks, _, after), side = _predictions(run, 8), problem.image_size
    bare: dict = {"xticks": [], "yticks": []}
    with canvas.panels("completions", 3, len(after), size=(1.4, 1.4), subplot_kw=bare) as grid:
        for i, column in enumerate(grid.T):
            given = np.full((side, side, 3), 0.5)
            given[*np.rint(tasks.support.inputs[i] * side).astype(int).T] = tasks.support.targets[i]
            for axes, image in zip(column, (given, after[i], tasks.query.targets[i]), strict=True):
                axes.imshow(np.clip(image, 0, 1).reshape(side, side, 3))
        for axes, label in zip(grid[:, 0], ("support", "completion", "truth"), strict=True):
            axes.set_ylabel(label)


@draw.register
def _spaces(problem: Distances, run: Trained, canvas: plots.Canvas) -> None:
    distance_figures.draw(run, canvas)


@draw.register
def _episodes(problem: problems.Reinforcement, run: Trained, canvas: plots.Canvas) -> None:
    from camml_jax import rl

    learner: Any = run.recipe.learner
    env, steps = learner.family.env, run.plan.method.eval_steps

    def simulate(params: Any, task: rl.PolicyTask, count: int) -> tuple:
        policy = functools.partial(learner.act, params)
        return rl.simulate(learner.family, policy, task.task, task.key, count, problem.horizon)

    def paths(task: rl.PolicyTask) -> tuple:
        ends = run.params.model, learner.adapt(run.params, task, steps)
        return task.task, *(simulate(params, task, 3)[0] for params in ends)

    def physics(task: rl.PolicyTask) -> Any:
        return simulate(learner.adapt(run.params, task, steps), task, 1)[1]

    if isinstance(env, rl.families.Point):
        _paths(canvas, *jax.device_get(jax.jit(jax.vmap(paths))(_tasks(run, 4))))
    elif hasattr(env, "sys"):
        states = jax.device_get(jax.jit(jax.vmap(physics))(_tasks(run, 1)))
        page = rl.families.page(env, jax.tree.map(lambda x: x[0, :, 0], states))
        canvas.write("robot.html", lambda path: path.write_text(page, "utf-8"))


def _paths(canvas: plots.Canvas, goals: np.ndarray, before: Any, after: Any) -> None:
    same_view = {"sharex": True, "sharey": True, "subplot_kw": {"aspect": "equal"}}
    with canvas.panels("paths", 1, len(goals), size=(3, 3.3), **same_view) as grid:
        for i, axes in enumerate(grid.flat):
            for rollouts, colour, label in (
                (before, "grey", "before"),
                (after, "tab:red", "adapted"),
            ):
                is_alive = rollouts.weights[i, ..., None] > 0
                points = np.where(is_alive, rollouts.observations[i], np.nan)
                lines = axes.plot(points[..., 0], points[..., 1], color=colour, linewidth=0.8)
                lines[0].set_label(label)
            axes.plot(*goals[i], "k*", markersize=12, label="goal")
        plots.label_edges(grid, "x", "y")
        plots.key_above(grid)
