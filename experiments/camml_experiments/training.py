"""The training loop: stretches of updates, with validation and checkpoints between."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import tqdm
from jax import Array

from camml_experiments import workdir
from camml_experiments.evaluation import evaluator
from camml_experiments.experiment import Experiment
from camml_experiments.request import Request
from camml_experiments.stretches import Stretches
from camml_jax import meta
from camml_jax.runs import checkpoints, runtime
from camml_jax.runs.methods import Recipe

_log = logging.getLogger(__name__)
_MOST_SKIPS = 20  # in a row


class Progress(NamedTuple):
    """The arrays that a checkpoint holds."""

    state: meta.State
    best: meta.MetaParams
    key: Array


def begin(request: Request, experiment: Experiment, recipe: Recipe) -> tuple[Progress, dict]:
    """Restores the newest checkpoint, or starts afresh. Returns its arrays and notes."""
    settings = request.settings
    init_key, task_key = jax.random.split(jax.random.key(settings.seed))
    if checkpoint := checkpoints.restore(request.workdir):
        state = jax.eval_shape(recipe.init, init_key)
        restored = Progress(
            *map(
                checkpoint.fill,
                (state, state.params, jax.random.key_data(task_key)),
                Progress._fields,
            )
        )
        return restored, checkpoint.notes
    if request.eval_only:
        raise FileNotFoundError(f"{request.workdir} holds no checkpoint to test")
    state = jax.device_get(experiment.warm_start(jax.jit(recipe.init)(init_key)))
    notes = {"kind": settings.kind, "settings": vars(settings), "shape": experiment.shape}
    return Progress(state, state.params, jax.random.key_data(task_key)), notes


def train(
    request: Request, experiment: Experiment, recipe: Recipe, progress: Progress, notes: dict
) -> tuple[Progress, dict]:
    """Trains up to `settings.steps`, and keeps the parameters that validate best."""
    settings, episodes, (state, best, key) = request.settings, experiment.episodes, progress
    validate = evaluator(recipe, episodes["val"], "val", settings.val_tasks, settings.eval_steps)
    stretches = Stretches(recipe.learner, episodes["train"], state, key, settings.meta_batch)
    step, notes = int(state.step), {"compile_seconds": stretches.compile_seconds} | notes
    if step:
        _log.info("Resuming %s from step %d.", request.workdir, step)

    with runtime.deferred_signals() as signals, _outputs(request, step) as (write, save):
        saved_at = time.monotonic()
        while True:
            pause = min(settings.steps, (step // settings.eval_every + 1) * settings.eval_every)
            state, scalars = stretches.run(state, pause - step)
            step, streak = int(state.step), int(state.streak)
            notes["seconds_per_step"] = stretches.seconds_per_step
            notes["masked"] = notes.get("masked", 0) + scalars.get("masked", 0)
            diverged = streak >= min(_MOST_SKIPS, max(settings.steps, 1))
            if step == pause and not diverged:
                score = float(validate(state.params)[settings.metric].mean())
                scalars |= {"validation": score} if math.isfinite(score) else {}
                if _improves(score, notes.get("validation"), settings.metric):
                    notes |= {"best_step": step, "validation": score}
            if notes.get("best_step", step) == step:
                best = state.params
            write(step, scalars)

            due = time.monotonic() - saved_at >= request.save_seconds
            signal, overdue = runtime.agreed(max(signals, default=0), due)
            if step == settings.steps or diverged or signal or overdue:
                save(step, Progress(state, best, key), notes)
                saved_at = time.monotonic()
            if diverged:
                raise FloatingPointError(
                    f"training diverged: the {streak} updates before step {step} were not finite. "
                    f"The last good state is in {request.workdir}. Start another run with a lower "
                    "--inner_rate, or with --inner_clip"
                )
            if signal:
                _log.info("Stopping at step %d. Run the same command to resume.", step)
                raise SystemExit(128 + signal)
            if step == settings.steps:
                return jax.device_get(Progress(state, best, key)), notes


def _improves(score: float, best: float | None, metric: str) -> bool:
    return math.isfinite(score) and (
        best is None or (score < best if metric == "mse" else score > best)
    )


@contextlib.contextmanager
def _outputs(request: Request, step: int) -> Iterator[tuple[Callable, Callable]]:
    """Yields functions that record scalars and checkpoints. On other hosts they do nothing."""
    if not runtime.is_first_host():
        yield lambda *args: None, lambda *args: None
        return
    settings, shown = request.settings, dict[str, float]()
    with (
        contextlib.closing(checkpoints.Saver(request.workdir, step)) as saver,
        workdir.metrics_writer(request.workdir, step) as record,
        tqdm.tqdm(None, settings.method, settings.steps, initial=step, unit="step") as bar,
    ):

        def write(step: int, scalars: dict[str, float]) -> None:
            record(step, **scalars)
            shown.update(scalars)
            bar.set_postfix(shown, refresh=False)
            bar.update(step - bar.n)

        yield write, saver.save
