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
from camml_experiments import binaries, plots
from camml_experiments.evaluation import held_out_keys
from camml_experiments.request import Request
from camml_jax import meta, nn
from camml_jax.meta import trees
from camml_jax.runs import methods, runtime, trained
from camml_jax.runs.settings import KINDS

_SWEEP = np.linspace(-1.8, 1.8, 13, dtype=np.float32)


def curvatures(params: Any) -> Array:
    """Returns `[layers, factors]`."""
    return nn.bounded(jnp.stack([*trees.pick(params, meta.CURVATURES).values()]))


def _measure(run: trained.Trained, task: meta.Task) -> dict[str, Any]:
    """Adapts to one task, with the learned updater and with plain descent on the curvatures."""
    learner, metric, steps = run.recipe.learner, run.settings.metric, run.settings.eval_steps
    plain = trained.build(dataclasses.replace(run.settings, updater="none"), run.shape).learner
    common = trees.pick(run.params.model, meta.CURVATURES)

    def score(params: Any) -> Array:
        return learner.on_query(params, task)[1][metric]

    def observe(step: meta.InnerStep) -> dict[str, Array]:
        (rates,) = trees.pick(step.state, "rates$").values()
        slopes = jnp.stack([*trees.pick(step.grads, meta.CURVATURES).values()])
        norms = jnp.linalg.norm(slopes, axis=1)
        return {"rates": rates.reshape(slopes.shape).mean(1), "norms": norms, "loss": step.loss}

    path = learner.run(run.params, meta.fixed(task.support), steps, observe=observe)
    descent = plain.run(run.params, meta.fixed(task.support), steps, observe=lambda step: step.loss)

    def loss_at(k: Array) -> Array:
        last = [*common][-1]
        raw = nn.CURVATURE_BOUND * jnp.arctanh(k / nn.CURVATURE_BOUND)
        return learner.on_query(
            trees.put(path.params, {last: jnp.full_like(common[last], raw)}), task
        )[0]

    generated = trees.pick(path.start, meta.CURVATURES)
    # The same adapted weights, under each stage's curvatures.
    stages = [trees.put(path.params, ks) for ks in (common, generated, {})]
    ends = [learner.objective(p, task.query)[1]["features"] for p in (path.start, path.params)]
    return path.observed | {
        "curvatures": jnp.stack([*map(curvatures, stages)]),
        "scores": lax.map(score, jax.tree.map(lambda *xs: jnp.stack(xs), *stages)),
        "plain_loss": descent.observed,
        "sweep": lax.map(loss_at, _SWEEP),
        "features": jnp.stack(ends),
        "colours": task.query.targets.argmax(-1)
        if metric == "accuracy"
        else task.query.targets[:, 0],
    }


def draw(workdir: Path, results: Mapping[str, Any], count: int, path: Path) -> bool:
    """Draws the figures on `count` test tasks. Returns False if the run adapts no curvature."""
    settings = KINDS[results["kind"]](
        **{k: v for k, v in results["flags"].items() if k != "preset"}
    )
    if not (methods.adapts_curvature(settings) and settings.eval_steps):
        return False
    runtime.start()
    run = camml_jax.load(workdir)
    run = dataclasses.replace(run, settings=settings, recipe=trained.build(settings, run.shape))
    episodes = binaries.builder(settings.kind)(Request(settings, workdir, eval_only=True)).episodes[
        "test"
    ]
    measure = jax.jit(lambda task: _measure(run, jax.tree.map(lambda x: x[0], task)))
    each = [measure(episodes.sample(held_out_keys("test", i, i + 1))) for i in range(count)]
    with plots.panels(path, 3, 3) as grid:
        _plot(grid.flat, jax.tree.map(lambda *xs: np.stack(xs), *each), settings.metric)
    return True


def _plot(panels: Any, found: Mapping[str, np.ndarray], metric: str) -> None:
    stages = found["curvatures"]  # [tasks, stage, layers, factors]
    layers = [f"layer {i + 1}" for i in range(stages.shape[2])]
    steps = np.arange(1, found["loss"].shape[1] + 1)

    axes = next(panels)
    axes.hist(
        [stages[:, -1, i].ravel() for i in range(len(layers))], 30, histtype="step", label=layers
    )
    axes.set(title="Adapted curvatures", xlabel="curvature")
    axes.legend(fontsize="small")

    axes = next(panels)
    moved = np.linalg.norm((stages - stages[:, :1]).reshape(len(stages), 3, -1), axis=-1).mean(0)
    bars = axes.bar(["common", "generated", "updated"], moved)
    axes.bar_label(
        bars, [f"{metric} {score:.3g}" for score in found["scores"].mean(0)], fontsize="small"
    )
    axes.set(title="How far curvature moves", ylabel="distance from the common one")

    axes = next(panels)
    axes.plot(steps, found["loss"].mean(0), ".-", label="learned updater")
    axes.plot(steps, found["plain_loss"].mean(0), ".--", label="plain descent")
    axes.set(title="Support loss before each step", xlabel="inner step")
    axes.legend(fontsize="small")

    for name, title in ("rates", "Generated rates"), ("norms", "Curvature gradient norms"):
        axes = next(panels)
        axes.plot(steps, found[name].mean(0), ".-", label=layers)
        axes.set(title=title, xlabel="inner step")

    axes = next(panels)
    axes.plot(_SWEEP, found["sweep"][:5].T)
    axes.set(title="Query loss of five tasks", xlabel="last layer's curvature")

    axes = next(panels)
    axes.bar(_SWEEP, np.bincount(found["sweep"].argmin(1), minlength=len(_SWEEP)), width=0.25)
    axes.set(title="Best curvature over tasks", xlabel="last layer's curvature", ylabel="tasks")

    for features, when in zip(found["features"][0], ("before", "after"), strict=True):
        directions, sizes, _ = np.linalg.svd(features - features.mean(0), full_matrices=False)
        axes = next(panels)
        axes.scatter(*(directions * sizes)[:, :2].T, c=found["colours"][0], s=12)
        axes.set(title=f"Query features {when} adapting", xticks=[], yticks=[])
