"""The training loop: stretches of updates, with validation and checkpoints between."""

import contextlib
import importlib
import logging
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import tqdm

from camml_jax import meta
from camml_jax.runs import checkpoints, records, runtime
from camml_jax.runs.evaluation import HeldOut
from camml_jax.runs.plan import Plan
from camml_jax.runs.problem import Data, Metric
from camml_jax.runs.programs import Program, Programs
from camml_jax.runs.recipes import Recipe
from camml_jax.runs.stretches import Stretches
from camml_kernels import implementation_of

_log = logging.getLogger(__name__)
_MOST_SKIPS = 20  # in a row
_COPIES = 3  # of the state, in a step: the old, the new, and the gradient with the best


class Progress(NamedTuple):
    """The arrays that a checkpoint holds."""

    state: meta.State
    best: meta.MetaParams
    key: Any  # the bits of the key that draws the training tasks


def fresh(plan: Plan, recipe: Recipe, workdir: Path) -> Progress:
    """Initialises a new run."""
    init_key, task_key = jax.random.split(jax.random.key(plan.schedule.seed))
    init = jax.jit(recipe.init)
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(init.eval_shape(init_key)))
    runtime.require_memory(_COPIES * size, "the model with its optimiser")
    state = jax.device_get(plan.problem.warm_start(plan, init(init_key), workdir))
    return Progress(state, state.params, jax.random.key_data(task_key))


def template(recipe: Recipe) -> meta.State:
    """Returns the shapes of a recipe's state."""
    return jax.eval_shape(recipe.init, jax.random.key(0))


def restored(checkpoint: checkpoints.Checkpoint, recipe: Recipe) -> Progress:
    """Puts a checkpoint's arrays back in their trees."""
    state = template(recipe)
    return Progress(
        checkpoint.fill(state, "state"),
        checkpoint.fill(state.params, "best"),
        checkpoint.arrays["key"],
    )


def metric_of(columns: dict[str, Any], metric: Metric) -> Any:
    if metric.name not in columns:
        raise ValueError(
            f"the problem's metric is {metric.name}, but its learner scores only "
            f"{', '.join(columns)}"
        )
    return columns[metric.name]


def validator(programs: Programs, data: Data, like: meta.MetaParams) -> tuple[Program, Callable]:
    """Returns a program, and by it a function from parameters to their mean validation score."""
    plan = programs.plan
    held_out = HeldOut(plan, data.episodes["val"], "val")
    evaluator = held_out.evaluator(programs, like)

    def validate(params: meta.MetaParams) -> float:
        scores = metric_of(held_out.evaluate(evaluator, params), plan.problem.metric)
        return float(scores[:, -1].mean())

    return evaluator, validate


def train(
    plan: Plan, data: Data, programs: Programs, progress: Progress, notes: dict, workdir: Path
) -> tuple[Progress, dict]:
    """Trains up to the plan's `steps`, and keeps the parameters that validate best."""
    schedule, (state, best, key) = plan.schedule, progress
    step = int(state.step)
    if step:
        _log.info("Resuming %s from step %d.", workdir, step)
    # All compiling comes first: from then on, Ctrl-C waits for a checkpoint.
    _log.info("Compiling the training step and the validation.")
    stretches = Stretches(programs, data.episodes["train"], state, key)
    evaluator, validate = validator(programs, data, state.params)
    importlib.import_module("tensorboardX")  # takes a second, and so overlaps the compiler
    evaluator.pending.result()
    notes = {"compile_seconds": stretches.program.seconds} | notes
    notes["implementation"] = implementation_of(stretches.program.compiled)

    def validated(step: int, params: meta.MetaParams) -> dict[str, float]:
        score = validate(params)
        if not math.isfinite(score):
            return {}
        if "validation" not in notes or plan.problem.metric.beats(score, notes["validation"]):
            notes.update(best_step=step, validation=score)
        return {"validation": score}

    at_start = validated(0, state.params) if schedule.validate_start and not step else {}
    with runtime.deferred_signals() as signals, _outputs(plan, workdir, step) as (write, save):
        if at_start:
            write(0, at_start)
        saved_at = time.monotonic()
        while True:
            pause = min(schedule.steps, (step // schedule.eval_every + 1) * schedule.eval_every)
            state, scalars = stretches.run(state, pause - step)
            step, streak = int(state.step), int(state.streak)
            notes["seconds_per_step"] = stretches.seconds_per_step
            notes["masked"] = notes.get("masked", 0) + scalars.get("masked", 0)
            diverged = streak >= min(_MOST_SKIPS, max(schedule.steps, 1))
            if step == pause and not diverged:
                scalars |= validated(step, state.params)
            if notes.get("best_step", step) == step:
                best = state.params
            write(step, scalars)

            due = time.monotonic() - saved_at >= schedule.save_seconds
            signal, overdue = runtime.agreed(max(signals, default=0), due)
            if step == schedule.steps or diverged or signal or overdue:
                save(step, Progress(state, best, key), notes)
                saved_at = time.monotonic()
            if diverged:
                raise FloatingPointError(
                    f"training diverged: the {streak} updates before step {step} were not finite. "
                    f"The last good state is in {workdir}. Start another run with a lower "
                    "--inner_rate, or with --inner_clip"
                )
            if signal:
                _log.info("Stopping at step %d. Run the same command to resume.", step)
                raise SystemExit(128 + signal)
            if step == schedule.steps:
                return jax.device_get(Progress(state, best, key)), notes


@contextlib.contextmanager
def _outputs(plan: Plan, workdir: Path, step: int) -> Iterator[tuple[Callable, Callable]]:
    """Yields functions that record scalars and checkpoints. On other hosts they do nothing."""
    if not runtime.is_first_host():
        yield lambda *args: None, lambda *args: None
        return
    if not step:
        records.write_settings(workdir, plan.problem.kind, plan.settings)
    shown: dict[str, float] = {}
    with (
        contextlib.closing(checkpoints.Saver(workdir, step)) as saver,
        records.metrics_writer(workdir, step) as record,
        tqdm.tqdm(None, plan.method.method, plan.schedule.steps, initial=step, unit="step") as bar,
    ):

        def write(step: int, scalars: dict[str, float]) -> None:
            record(step, **scalars)
            shown.update(scalars)
            bar.set_postfix(shown, refresh=False)
            bar.update(step - bar.n)

        yield write, saver.save
