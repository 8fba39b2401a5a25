"""Shows what curvature does in a trained run, as in figures 4 and 9 to 13 of the CAML paper."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import camml_jax
from camml_experiments import plots
from camml_jax import Base, Method, Trained, meta, nn
from camml_jax.meta import trees
from camml_jax.meta.inner_loop import call
from camml_jax.runs import evaluation, runtime
from camml_jax.runs.plan import declared
from camml_jax.runs.trust import problem_class

_SWEEP = np.linspace(-1.8, 1.8, 13, dtype=np.float32)
_BESIDE = {"loc": "upper left", "bbox_to_anchor": (1, 1)}


def reopened(workdir: Path, results: Mapping[str, Any], trust_code: bool) -> Trained | None:
    """Returns a run with the settings and tasks of its test, if it adapts curved layers."""
    flags = results["flags"]
    method = Method(flags["method"], fixed_curvature=flags.get("fixed_curvature"))
    is_caml = method.base is Base.CAML and method.adapts_curvature
    if not (is_caml and flags["eval_inner_steps"] and workdir.is_dir()):
        return None
    if not problem_class(results["kind"], trust_code).curves_layers:
        return None
    runtime.start()
    run = camml_jax.load(workdir, trust_code=trust_code)
    specs = declared(type(run.plan.problem))
    tested = {n: x for n, x in flags.items() if n in specs and specs[n].may_change == "in a test"}
    plan = run.plan.replace(**tested)
    data = plan.problem.read_test(run.plan.problem, run.shape)
    return dataclasses.replace(
        run, plan=plan, recipe=plan.problem.recipe(plan, run.shape), data=data
    )


def _by_layer(tree: Any) -> Array:
    """Returns a tree's curvature leaves as `[layers, factors]`."""
    return jnp.stack([*trees.pick(tree, meta.CURVATURES).values()])


def _measure(run: Trained, task: meta.Task) -> dict[str, Any]:
    """Adapts to one task, with the learned updater and with plain descent on the curvatures."""
    metric, steps = run.plan.problem.metric.name, run.plan.method.eval_steps
    learner: Any = run.recipe.learner
    plain = run.plan.problem.recipe(run.plan.replace(updater="none"), run.shape).learner
    common = trees.pick(run.params.model, meta.CURVATURES)

    def score(params: Any) -> Array:
        loss, aux = learner.on_query(params, task)
        return aux.get(metric, loss)

    def observe(step: meta.InnerStep) -> dict[str, Array]:
        slopes = _by_layer(step.grads)
        rates = step.state["updater"]["rates"].reshape(slopes.shape).mean(1)
        return {"rates": rates, "norms": jnp.linalg.norm(slopes, axis=1), "loss": step.loss}

    path = learner.run(run.params, meta.fixed(task.support), steps, observe=observe)
    descent = plain.run(run.params, meta.fixed(task.support), steps, observe=lambda step: step.loss)

    def loss_at(k: Array) -> Array:
        last = [*common][-1]
        raw = jnp.full_like(common[last], nn.CURVATURE_BOUND * jnp.arctanh(k / nn.CURVATURE_BOUND))
        return learner.on_query(trees.put(path.params, {last: raw}), task)[0]

    def features(params: Any) -> Array:
        aux = call(learner.objective, params, task.query, None, train=False)[1]
        return aux["features"]

    # The same adapted weights, under each stage's curvatures.
    generated = trees.pick(path.start, meta.CURVATURES)
    stages = [trees.put(path.params, curvatures) for curvatures in (common, generated, {})]
    targets = task.query.targets.reshape(len(task.query.targets), -1)
    has_classes = metric == "accuracy" and targets.shape[1] > 1
    return path.observed | {
        "curvatures": nn.bounded(jnp.stack([_by_layer(stage) for stage in stages])),
        "scores": lax.map(score, jax.tree.map(lambda *xs: jnp.stack(xs), *stages)),
        "plain_loss": descent.observed,
        "sweep": lax.map(loss_at, _SWEEP),
        "features": jnp.stack([features(path.start), features(path.params)]),
        "colours": targets.argmax(-1) if has_classes else targets[:, 0],
    }


def draw(run: Trained, count: int, canvas: plots.Canvas, stem: str) -> None:
    """Draws the figures on `count` test tasks."""
    assert run.data
    episodes, metric = run.data.episodes["test"], run.plan.problem.metric.name

    @jax.jit
    def measure(episodes: Any, staged: Any) -> dict[str, Any]:
        return _measure(run, episodes.draw(jax.tree.map(lambda x: x[0], staged)))

    numbers = range(min(count, episodes.total or count))
    each = [measure(episodes, evaluation.held_out(episodes, "test", i, i + 1)) for i in numbers]
    found = jax.tree.map(lambda *xs: np.stack(xs), *each)
    with canvas.panels(stem, 3, 3) as grid:
        _curvatures(grid[0, 0], grid[0, 1], found, metric)
        _inner_steps(grid[0, 2], grid[1, 0], grid[1, 1], found)
        _sweeps(grid[1, 2], grid[2, 0], found["sweep"])
        _features(grid[2, 1], grid[2, 2], found["features"][0], found["colours"][0], metric)


def _layers(count: int) -> list[str]:
    return [f"layer {i + 1}" for i in range(count)]


def _curvatures(spread: Any, movement: Any, found: Mapping[str, np.ndarray], metric: str) -> None:
    stages = found["curvatures"]  # [tasks, stage, layers, factors]
    adapted = [layer.ravel() for layer in stages[:, -1].swapaxes(0, 1)]
    spread.hist(adapted, 30, histtype="step", label=_layers(len(adapted)))
    spread.set(title="Adapted curvatures", xlabel="curvature", ylabel="factors, over all tasks")
    spread.legend()

    moved = np.linalg.norm((stages - stages[:, :1]).reshape(len(stages), 3, -1), axis=-1).mean(0)
    bars = movement.bar(["common", "generated", "updated"], moved)
    labels = [f"{metric} {score:.3g}" for score in found["scores"].mean(0)]
    movement.bar_label(bars, labels, fontsize="small")
    movement.margins(y=0.1)
    movement.set(
        title="How far curvature moves", xlabel="curvatures", ylabel="distance from the common ones"
    )


def _inner_steps(losses: Any, rates: Any, norms: Any, found: Mapping[str, np.ndarray]) -> None:
    steps = np.arange(1, found["loss"].shape[1] + 1)
    losses.plot(steps, found["loss"].mean(0), ".-", label="learned updater")
    losses.plot(steps, found["plain_loss"].mean(0), ".--", label="plain descent")
    losses.set(title="Support loss before each step", ylabel="loss")
    for axes, values in (rates, found["rates"]), (norms, found["norms"]):
        for label, curve in zip(_layers(values.shape[-1]), values.mean(0).T, strict=True):
            axes.plot(steps, curve, ".-", label=label)
    rates.set(title="Generated rates", ylabel="mean rate")
    norms.set(title="Curvature gradients", ylabel="mean norm")
    for axes in losses, rates, norms:
        axes.set_xlabel("inner step")
        axes.legend()
        plots.count_along_x(axes)


def _sweeps(curves: Any, best: Any, losses: np.ndarray) -> None:
    for number, curve in enumerate(losses[:5], 1):
        curves.plot(_SWEEP, curve, label=f"task {number}")
    curves.set(title="Loss against curvature", xlabel="last layer's curvature", ylabel="query loss")
    curves.legend()
    best.bar(_SWEEP, np.bincount(losses.argmin(1), minlength=len(_SWEEP)), width=0.25)
    best.set(title="Best curvature over tasks", xlabel="last layer's curvature", ylabel="tasks")


def project_together(features: np.ndarray) -> np.ndarray:
    """Maps `[stages, examples, width]` to the two principal components of all stages at once."""
    centred = features - features.mean((0, 1))
    directions = np.linalg.svd(centred.reshape(-1, centred.shape[-1]), full_matrices=False)[2]
    return centred @ directions[:2].T


def _features(before: Any, after: Any, features: np.ndarray, colours: Any, metric: str) -> None:
    after.sharex(before)
    after.sharey(before)
    panels = {"before": before, "after": after}
    for (when, axes), points in zip(panels.items(), project_together(features), strict=True):
        dots = axes.scatter(*points.T, c=colours, s=12)
        axes.set(
            title=f"Query features {when} adapting", xlabel="component 1", ylabel="component 2"
        )
    if metric == "accuracy":
        after.legend(*dots.legend_elements(fmt="{x:g}"), title="class", **_BESIDE)
    else:
        after.figure.colorbar(dots, ax=after, label="target")
