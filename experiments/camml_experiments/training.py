"""The training loop: compiled stretches of updates, with validation and checkpoints between."""

import contextlib
import logging
import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tqdm
from jax import Array, lax

from camml_experiments import runtime, workdir
from camml_experiments.cli import Request
from camml_experiments.experiment import Experiment, evaluator, task_keys
from camml_jax import meta
from camml_jax.runs import checkpoints
from camml_jax.runs.methods import Recipe
from camml_jax.tasks import Episodes

_log = logging.getLogger(__name__)
_MOST_SKIPS = 20  # in a row
_STRETCH_SECONDS = 1.0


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
        restored = Progress(*map(checkpoint.fill, (state, state.params, jax.random.key_data(task_key)), Progress._fields))
        return restored, checkpoint.notes
    if request.eval_only:
        raise FileNotFoundError(f"{request.workdir} holds no checkpoint to test")
    state = jax.device_get(experiment.warm_start(jax.jit(recipe.init)(init_key)))
    notes = {"kind": settings.kind, "settings": vars(settings), "shape": experiment.shape}
    return Progress(state, state.params, jax.random.key_data(task_key)), notes


def _stretches(recipe: Recipe, episodes: Episodes, progress: Progress, batch: int) -> tuple:
    """Compiles a run of up to `capacity` updates. The result does not depend on their grouping."""
    capacity = max(episodes.lookahead // batch, 1)
    key = jax.random.wrap_key_data(progress.key)

    def stage(step: int) -> Any:
        return episodes.stage(task_keys(key, step * batch + np.arange(capacity * batch, dtype=np.uint32)))

    def advance(state: meta.State, episodes: Episodes, staged: Any, count: Array) -> tuple:
        def update(i: Array, carry: tuple) -> tuple:
            own = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, i * batch, batch), staged)
            state, metrics = recipe.learner.meta_step(carry[0], jax.vmap(episodes.draw)(own))
            loss = jnp.where(state.streak == 0, metrics["loss"], 0)
            return state, carry[1] + loss, carry[2] + metrics.get("diverged", 0)

        return lax.fori_loop(0, count, update, (state, jnp.zeros(()), jnp.zeros(())))

    return capacity, stage, *runtime.compiled(advance, progress.state, episodes, stage(0), 0)


def train(request: Request, experiment: Experiment, recipe: Recipe, progress: Progress, notes: dict) -> tuple[Progress, dict]:
    """Trains up to `settings.steps`, and keeps the parameters that validate best."""
    settings, episodes = request.settings, experiment.episodes["train"]
    step, notes = int(progress.state.step), dict(notes)
    validate = evaluator(recipe, experiment.episodes["val"], "val", settings.val_tasks, settings.eval_steps)
    capacity, stage, advance, seconds = _stretches(recipe, episodes, progress, settings.meta_batch)
    notes.setdefault("compile_seconds", seconds)
    if step:
        _log.info("Resuming %s from step %d.", request.workdir, step)

    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(runtime.deferred_signals())
        write, save = _outputs(stack, request, step)
        bar = stack.enter_context(tqdm.tqdm(
            desc=settings.method, total=settings.steps, initial=step, unit="step", smoothing=0.1,
            mininterval=0.5, disable=not runtime.is_first_host(),
        ))  # fmt: skip
        count, staged, timings, saved_at, shown = 1, stage(step), [], time.monotonic(), {}
        while True:
            count = min(count, capacity, settings.steps - step, settings.eval_every - step % settings.eval_every)
            began, skipped = time.perf_counter(), int(progress.state.skipped)
            state, total, lost = advance(progress.state, episodes, staged, count)
            step += count
            staged = stage(step)  # overlaps the updates
            applied = count - (int(state.skipped) - skipped)
            timings.append((time.perf_counter() - began) / max(count, 1))
            notes["seconds_per_step"] = statistics.median(timings[1:][-100:] or timings)
            progress = progress._replace(state=state)
            scalars = {"loss": float(total) / applied} if applied else {}
            if applied < count:
                _log.warning("Skipped %d non-finite updates before step %d.", count - applied, step)
                scalars["skipped"] = int(state.skipped)
            if lost:
                _log.warning("Masked %d diverged simulations before step %d.", lost, step)
                scalars["masked"] = notes["masked"] = notes.get("masked", 0) + int(lost)

            finished = step == settings.steps
            diverged = int(state.streak) >= min(_MOST_SKIPS, max(settings.steps, 1))
            if (finished or step % settings.eval_every == 0) and not diverged:
                score = float(validate(state.params)[settings.metric].mean())
                scalars |= {"validation": score} if math.isfinite(score) else {}
                if _improves(score, notes.get("validation"), settings.metric):
                    notes |= {"best_step": step, "validation": score}
            if notes.get("best_step", step) == step:
                progress = progress._replace(best=state.params)
            write(step, **scalars)
            shown |= scalars
            bar.set_postfix(shown, refresh=False)
            bar.update(count)

            due = time.monotonic() - saved_at >= request.save_seconds
            count, stop, due = runtime.agreed(
                int(max(_STRETCH_SECONDS / max(timings[-1], 1e-6), 1)), max(signals, default=0), due
            )
            if finished or diverged or stop or due:
                save(step, progress, notes)
                saved_at = time.monotonic()
            if diverged:
                raise FloatingPointError(
                    f"training diverged: the {int(state.streak)} updates before step {step} were not finite. "
                    f"The last good state is in {request.workdir}; lower --inner_rate or set --inner_clip"
                )
            if stop:
                _log.info("Stopping at step %d. Run the same command to resume.", step)
                raise SystemExit(128 + stop)
            if finished:
                return jax.device_get(progress), notes


def _improves(score: float, best: float | None, metric: str) -> bool:
    return math.isfinite(score) and (best is None or (score < best if metric == "mse" else score > best))


def _outputs(stack: contextlib.ExitStack, request: Request, step: int) -> tuple[Callable, Callable]:
    """Returns functions that write metrics and checkpoints, and do nothing on other hosts."""
    if not runtime.is_first_host():
        return (lambda *args, **kwargs: None,) * 2  # type: ignore[return-value]
    saver = stack.enter_context(contextlib.closing(checkpoints.Saver(request.workdir, step)))
    return stack.enter_context(workdir.metrics_writer(request.workdir, step)), saver.save
