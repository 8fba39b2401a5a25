"""The one run driver: train or resume, select on validation tasks, test, and report."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from camml_experiments import plots, training, workdir
from camml_experiments.evaluation import evaluator
from camml_experiments.experiment import Experiment
from camml_experiments.request import FREE, Request
from camml_experiments.scores import interval
from camml_jax.runs import runtime
from camml_jax.runs.methods import Recipe

_log = logging.getLogger(__name__)
# What a test of a finished run may change as well.
_TEST_TIME = {
    "data",
    "split_seed",
    "ways",
    "shots",
    "queries",
    "eval_inner_steps",
    "extra_step_scale",
    "extra_step_decay",
    "transductive",
    "ordered",
}


@contextlib.contextmanager
def trained(
    request: Request, experiment: Experiment, wait: bool = False
) -> Iterator[tuple[Recipe, training.Progress, dict]]:
    """Holds the workdir, and yields the run once it has taken all its steps.

    With `wait`, another run in the same workdir is waited for, not refused.
    """
    settings = request.settings
    for split in ("test",) if request.eval_only else ("train", "val", "test"):
        if split not in experiment.episodes:
            raise ValueError(
                f"the data has no {split} split, only {', '.join(experiment.episodes)}"
            )
    if not request.eval_only and settings.meta_batch % jax.device_count():
        raise ValueError(
            f"--meta_batch={settings.meta_batch} does not divide among {jax.device_count()} devices"
        )
    with (
        workdir.locked(request.workdir, wait)
        if runtime.is_first_host()
        else contextlib.nullcontext()
    ):
        first = workdir.first_settings(
            request.workdir, settings, FREE | _TEST_TIME if request.eval_only else FREE
        )
        # The schedules keep the length that they had at the first launch.
        recipe = experiment.build(
            dataclasses.replace(settings, steps=first.steps), experiment.shape
        )
        progress, notes = training.begin(request, experiment, recipe)
        runtime.agreed(0)  # every host has read the workdir before the first one writes to it
        step = int(progress.state.step)
        if step > settings.steps and not request.eval_only:
            raise ValueError(
                f"{request.workdir} has taken {step} steps, more than --steps={settings.steps}"
            )
        if not request.eval_only and (step < settings.steps or "compile_seconds" not in notes):
            if runtime.is_first_host():
                workdir.record_settings(request.workdir, settings)
            progress, notes = training.train(request, experiment, recipe, progress, notes)
        yield recipe, progress, notes


def run(request: Request, experiment: Experiment) -> dict[str, Any]:
    """Returns what it writes to `results.json`."""
    settings = request.settings
    with trained(request, experiment) as (recipe, progress, notes):
        test = evaluator(
            recipe, experiment.episodes["test"], "test", settings.eval_tasks, settings.eval_steps
        )
        columns = test(progress.best)
        if broken := np.count_nonzero(~np.isfinite(columns["loss"]).all(1)):
            raise FloatingPointError(
                f"adaptation diverged on {broken} of {settings.eval_tasks} test tasks, so there is "
                "no result: lower --eval_inner_steps or --inner_rate, or set --inner_clip"
            )
        scores = columns.pop(settings.metric)
        (mean, ci95), final = interval(scores[:, -1]), scores[:, -1]
        results = {
            "format": workdir.RESULTS_FORMAT,
            "kind": settings.kind,
            "metric": settings.metric,
            "mean": mean,
            "ci95": ci95,
            "median": float(np.median(final)),
            "p99": float(np.percentile(final, 99)),
            "by_step": scores.mean(0).tolist(),
            "ci95_by_step": [interval(column)[1] for column in scores.T],
            **{
                name: float(np.nanmean(c[:, -1]))
                for name, c in columns.items()
                if np.isfinite(c[:, -1]).any()
            },
            **experiment.notes,
            **{
                key: notes.get(key)
                for key in ("validation", "best_step", "seconds_per_step", "compile_seconds")
            },
            "steps_taken": int(progress.state.step),
            "masked_simulations": notes.get("masked", 0),
            "skipped_updates": int(progress.state.skipped),
            "flags": vars(settings) | {"preset": request.preset},
            "trained_on": notes["settings"].get("data"),
            **runtime.describe(),
            "scores": final.tolist(),
        }
        if runtime.is_first_host():
            workdir.record_results(request.workdir, results)
            plots.learning_curve(request.workdir, settings.metric)
            plots.adaptation_curves(request.workdir / "adaptation.png", {settings.method: results})
            experiment.draw(recipe, progress.best)
            _announce(request, experiment, results)
    return results


def _announce(request: Request, experiment: Experiment, results: dict[str, Any]) -> None:
    settings = request.settings
    about = [
        f"{settings.eval_tasks} test tasks",
        f"{settings.eval_steps} inner steps",
        f"seed {settings.seed}",
    ]
    about += [f"{name} {value}" for name, value in experiment.notes.items()]
    print(
        f"{settings.method}: {settings.metric} {results['mean']:.4g} ± {results['ci95']:.2g}",
        f"({', '.join(about)})",
    )
    if results.get("past_antipode", 0) > 0.01:
        _log.warning(
            "%.1f%% of features pass an antipode: lower --feature_scale.",
            100 * results["past_antipode"],
        )
    pictures = sorted(p.name for p in request.workdir.iterdir() if p.suffix in (".png", ".html"))
    print(f"In {request.workdir}: results.json, {', '.join(pictures)}")
